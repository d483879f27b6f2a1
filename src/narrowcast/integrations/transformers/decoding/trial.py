"""Run one token through a model, to learn what its attention asks for and whether a CUDA graph could hold it."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from narrowcast.compat.torch_internals import TorchDispatchMode
from narrowcast.formats.catalog import PLAIN_FORMATS
from narrowcast.integrations.transformers.decoding import OrdinaryPath
from narrowcast.integrations.transformers.decoding.attention import Mask, Pass, attention_options
from narrowcast.integrations.transformers.decoding.states import identities
from narrowcast.targets import target_of

# The mask decides the window, as it does for transformers' sdpa and eager attention.
_KNOWN_OPTIONS = {"scaling", "s_aux", "softcap", "sliding_window", "position_ids", "use_cache", "logits_to_keep"}
MASK_LENGTH = 1 << 20  # the longest text for which a mask is examined
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = ("aten::index", "aten::index_put", "aten::index_put_")


class Attended(NamedTuple):
    """One call of the attention function."""

    module: Any
    layer: int
    keys: Tensor
    values: Tensor
    mask: Mask
    options: dict[str, Any]  # as our ops name them


class Trial(Pass):
    """Its attention only takes notes."""

    def __init__(self, states: list[Any], device: torch.device) -> None:
        super().__init__(states)
        self.calls: list[Attended] = []
        self.latents: dict[int, tuple[Any, tuple[Tensor, ...]]] = {}  # by layer, with the function that expands them
        self.why_no_graph: str | None = None
        self._length = torch.zeros((), dtype=torch.long, device=device)

    def try_on(self, model: Any, **inputs: Any) -> None:
        states = identities(self.layers)
        try:
            with _no_state_in_modules(model), _Watcher(self):
                self.run(model, **inputs)
        except (AttributeError, TypeError, IndexError, KeyError, ValueError) as error:
            # Nothing declares that a model reads its mask or its cache itself. It fails on ours.
            raise OrdinaryPath(f"it needs more than transformers' attention interface ({error})") from error
        if not self.calls or sorted({call.layer for call in self.calls}) != sorted(each[0] for each in self.updates):
            raise OrdinaryPath("it does not use transformers' attention interface and cache once in each layer")
        if identities(self.layers) != states:
            self.why_no_graph = "it does not update its state in place"

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._length  # the watcher sees if Python reads it

    def store_latents(self, index: int, expand: Any, latents: tuple[Tensor, ...]) -> None:
        self.latents[index] = expand, latents

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return MASK_LENGTH, 0  # Gemma 4's mask looks positions up in a table of this length

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: dict[str, Any]) -> Tensor:
        layer = self.layer_of(k, v)
        if layer is None:
            raise OrdinaryPath("its attention does not read keys and values as they are cached")
        if not isinstance(mask, Mask) or mask.allows is None or not getattr(module, "is_causal", True):
            raise OrdinaryPath("its attention mask is not simply causal")
        if q.dtype not in PLAIN_FORMATS or {k.dtype, v.dtype} != {q.dtype}:
            raise OrdinaryPath(f"its attention takes {q.dtype}, {k.dtype} and {v.dtype}")
        if k.shape[1] != v.shape[1] or (q.shape[0], q.shape[2], k.shape[2]) != (1, 1, 1):
            raise OrdinaryPath("its attention does not take one key and one value for each token")
        for name, value in options.items():
            is_default = value is None or (not isinstance(value, Tensor) and value == (name == "is_causal"))
            if name not in _KNOWN_OPTIONS and not is_default:
                raise OrdinaryPath(f"its attention takes `{name}`")
        self.calls.append(Attended(module, layer, k, v, mask, attention_options(mask, options)))
        return q.new_zeros((1, 1, q.shape[1], v.shape[-1]))


@contextlib.contextmanager
def _no_state_in_modules(model: nn.Module) -> Iterator[None]:
    """RecurrentGemma keeps one there. It is put back, since a conversation may be going on from it."""
    before = [(vars(module), dict(vars(module))) for module in model.modules()]
    yield
    changed = [
        (now, old)
        for now, old in before
        if any(isinstance(value, Tensor) and value is not old.get(name) for name, value in now.items())
    ]
    for now, old in changed:
        now.update(old)
    if changed:
        raise OrdinaryPath("it keeps a state in its modules")


class _Watcher(TorchDispatchMode):
    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self.trial = trial

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise OrdinaryPath("it draws random numbers, as dropout does; call model.eval()")
        result = func(*args, **(kwargs or {}))
        if _waits_for_the_gpu(func, [each for each in tree_leaves((args, result)) if isinstance(each, Tensor)]):
            self.trial.why_no_graph = f"it calls {func.name()}, which may wait for the GPU"
        return result


def _waits_for_the_gpu(func: Any, tensors: list[Tensor]) -> bool:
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
