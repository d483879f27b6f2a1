"""Run one token through a model, to learn what its attention asks for and whether a CUDA graph could hold it."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from narrowcast.compat.torch_internals import Op, tree_leaves
from narrowcast.engine.fusing.capture import BATCH, attend, leaf, leaves_opened
from narrowcast.formats.catalog import PLAIN_FORMATS
from narrowcast.integrations.transformers.generation import OrdinaryPath
from narrowcast.integrations.transformers.generation.attention import Mask, Pass, attention_options
from narrowcast.integrations.transformers.generation.states import CacheLayer
from narrowcast.runtime.trace import TorchOp, tracing
from narrowcast.targets import target_of

# The mask decides the window, as it does for transformers' sdpa and eager attention.
_KNOWN_OPTIONS = {"scaling", "s_aux", "softcap", "sliding_window", "position_ids", "use_cache", "logits_to_keep"}
MASK_LENGTH = 1 << 20  # the longest text for which a mask is examined
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = ("aten::index", "aten::index_put", "aten::index_put_")

Fields = dict[str, object]


class Attended(NamedTuple):
    """One call of the attention function."""

    module: nn.Module
    layer: int
    keys: Tensor
    values: Tensor
    mask: Mask
    options: dict[str, Any]  # as our ops name them


class DryRun(Pass):
    """Its attention only takes notes."""

    def __init__(self, states: list[CacheLayer], device: torch.device) -> None:
        super().__init__(states)
        self.calls: list[Attended] = []
        self.why_no_graph: str | None = None
        # How it uses the number of earlier tokens, if at all: added to a count of its own tokens, or in any other way.
        self.reads_length: Literal["counting", "otherwise"] | None = None
        self.length = torch.zeros((), dtype=torch.long, device=device)
        self._counts: dict[int, object] = {}  # what `arange` made, by id
        self._draws = False

    def try_on(self, model: nn.Module, **inputs: object) -> None:
        try:
            with tracing(read=self._read), leaves_opened(), _HostReads() as host:
                self.run(model, **inputs)
        except (AttributeError, TypeError, IndexError, KeyError, ValueError) as error:
            # Nothing declares that a model reads its mask or its cache itself. It fails on ours.
            raise OrdinaryPath(f"it needs more than transformers' attention interface ({error})") from error
        if not self.calls or sorted({call.layer for call in self.calls}) != sorted(each[0] for each in self.updates):
            raise OrdinaryPath("it does not use transformers' attention interface and cache once in each layer")
        if self._draws:
            raise OrdinaryPath("it draws random numbers, as dropout does; call model.eval()")
        if host.called:
            self.why_no_graph = f"it calls {host.called}, which waits for the GPU"

    def _read(self, op: TorchOp) -> None:
        """As each runs: transformers' Mamba 2 makes gigabytes in every layer, even for a few tokens."""
        func, args, _, result = op
        self._draws |= torch.Tag.nondeterministic_seeded in func.tags
        if func.overloadpacket is torch.ops.aten.arange:
            self._counts[id(result)] = result
        tensors = [each for each in tree_leaves((args, result)) if isinstance(each, Tensor)]
        if _waits_for_the_gpu(func, tensors):
            self.why_no_graph = f"it calls {func.name()}, which may wait for the GPU"
        if any(each is self.length for each in tensors):
            is_counting = func is torch.ops.aten.add.Tensor and any(id(each) in self._counts for each in args)
            self.reads_length = "counting" if is_counting and self.reads_length != "otherwise" else "otherwise"

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.length  # the trace shows what is done with it

    def stand_ins(self, index: int) -> tuple[Tensor, Tensor]:
        expand, latents = self.latents[index]
        return leaf(expand, *latents)  # which a graph drops, since nothing reads it

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return MASK_LENGTH, 0  # Gemma 4's mask looks positions up in a table of this length

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: dict[str, object]
    ) -> Tensor:
        layer = self.layer_of(k, v)
        if layer is None:
            raise OrdinaryPath("its attention does not read keys and values as they are cached")
        if not isinstance(mask, Mask) or mask.allows is None or not getattr(module, "is_causal", True):
            raise OrdinaryPath("its attention mask is not simply causal")
        if q.dtype not in PLAIN_FORMATS or {k.dtype, v.dtype} != {q.dtype}:
            raise OrdinaryPath(f"its attention takes {q.dtype}, {k.dtype} and {v.dtype}")
        if k.shape[1] != v.shape[1] or (q.shape[0], q.shape[2]) != (1, k.shape[2]):
            raise OrdinaryPath("its attention does not take one key and one value for each token")
        for name, value in options.items():
            is_default = value is None or (not isinstance(value, Tensor) and value == (name == "is_causal"))
            if name not in _KNOWN_OPTIONS and not is_default:
                raise OrdinaryPath(f"its attention takes `{name}`")
        self.calls.append(Attended(module, layer, k, v, mask, attention_options(mask, options)))
        shape = (1, q.shape[2], q.shape[1], v.shape[-1])
        named = self.operands(layer, q, k, v) | self.calls[-1].options
        q, k, v = (named.pop(name) for name in "qkv")
        return leaf(attend, BATCH, layer, q, k, v, fake=lambda: q.new_zeros(shape), **named)


class _HostReads(TorchFunctionMode):
    """On a CPU these reach no op, so no trace shows them. Our own kernels' are part of their calls."""

    called: str | None = None

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: tuple[object, ...] = (), kwargs: Fields | None = None
    ) -> object:
        if func in (Tensor.tolist, Tensor.numpy) and not sys._getframe(1).f_globals["__name__"].startswith(
            "narrowcast."
        ):
            self.called = func.__name__
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def no_state_in_modules(*models: nn.Module) -> Iterator[Callable[[], None]]:
    """Yields a function to call between two passes. A tensor that the second replaces in a module is a state.

    RecurrentGemma keeps one there. It is put back, since a conversation may be going on from it.
    """
    fields = [vars(module) for model in models for module in model.modules()]
    before, between = [dict(each) for each in fields], list[dict[str, object]]()
    try:
        yield lambda: between.extend(map(dict, fields))
    except OrdinaryPath:
        _restore(fields, before, before)
        raise
    if _restore(fields, between, before):
        raise OrdinaryPath("it keeps a state in its modules")


def _restore(fields: list[Fields], compared: list[Fields], restored: list[Fields]) -> bool:
    """Whether any had a tensor that differs."""
    changed = [
        (now, old)
        for now, other, old in zip(fields, compared, restored, strict=True)
        if any(isinstance(value, Tensor) and value is not other.get(name) for name, value in now.items())
    ]
    for now, old in changed:
        now.update(old)
    return bool(changed)


def _waits_for_the_gpu(func: Op, tensors: list[Tensor]) -> bool:
    name = func._schema.name
    if name in _INDEXING and not any(each.dtype == torch.bool for each in tensors):
        return len({each.device for each in tensors}) > 1
    if name in _INDEXING or _WAITING_TAGS.intersection(func.tags):
        return True
    if "grouped_mm" in name:  # for unquantized experts; but for this one kernel, it reads its offsets on the host
        x = tensors[0]
        return not (name == "aten::_grouped_mm" and x.dtype == torch.bfloat16 and target_of(x.device).has("wgmma"))
    if name == "aten::lift_fresh":  # torch.tensor(...)
        return not tensors[0].is_cpu
    is_copy = name in ("aten::_to_copy", "aten::copy_")
    return len({each.device for each in tensors if each.ndim or is_copy}) > 1
