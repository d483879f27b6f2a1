"""Our attention function, mask and cache, as transformers' interfaces for each have them."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache, GenerationMixin, PreTrainedModel
from transformers.generation.utils import GenerateDecoderOnlyOutput

from narrowcast.engine.model import Batch
from narrowcast.integrations.transformers.generation.states import CacheLayer
from narrowcast.ops.latent import Expand

IMPLEMENTATION = "narrowcast"
# transformers renamed this argument between the versions that we support.
CACHE_ARGUMENT = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"


if TYPE_CHECKING:

    class CausalLM(PreTrainedModel, GenerationMixin):
        """A model that can generate. transformers has no class for both."""

else:
    CausalLM = PreTrainedModel


class Mask(NamedTuple):
    """Given to a model in place of a mask's values. The model hands it on to the attention function."""

    window: int | None
    allows: Callable[..., Tensor] | None  # of the batch, head, query and key indices; None if the model added to it


class Pass(Cache):
    """One forward pass. The model takes it for its cache."""

    wanted: Tensor | None = None  # the tokens for which the head has yet to give logits; None for all
    horizon, rows = 0, 1

    def __init__(self, states: list[CacheLayer]) -> None:
        super().__init__(layers=states)
        self.updates: list[tuple[int, Tensor, Tensor]] = []
        self.latents: dict[int, tuple[Expand, tuple[Tensor, ...]]] = {}  # by layer, with the function that expands them
        self.tapped: dict[int, Tensor] = {}  # hidden states for a drafter, by layer

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        outer = current_pass.set(self)
        try:
            yield
        finally:
            current_pass.reset(outer)

    def run(self, model: nn.Module, **inputs: object) -> Tensor:
        """The model's logits."""
        with self.running():
            logits: Tensor = model(**inputs, **{CACHE_ARGUMENT: self}, use_cache=True, return_dict=True).logits
        return logits

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        """Stores nothing: attention does, in the same kernel."""
        self.updates.append((layer_idx, key_states, value_states))
        return key_states, value_states

    def expanded(self, expand: Expand, *latents: Tensor) -> tuple[Tensor, Tensor]:
        """Latent attention has just cached `latents`, and makes keys and values of them. Ours reads the latents."""
        if (index := self.layer_of(*latents)) is None:
            return expand(*latents)
        self.latents[index] = expand, latents
        keys, values = self.stand_ins(index)
        self.updates[-1] = (index, keys, values)
        return keys, values

    def stand_ins(self, index: int) -> tuple[Tensor, Tensor]:
        """With the shapes of that layer's expanded keys and values."""
        raise NotImplementedError

    def operands(self, index: int, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Tensor]:
        """As `LayerCache.attend` takes them."""
        if index not in self.latents:
            return {"q": q, "k": k, "v": v}
        _, (v, k) = self.latents[index]
        plain = q.shape[3] - k.shape[3]
        return {"q": q[..., plain:], "k": k, "v": v, "q_plain": q[..., :plain]}

    def layer_of(self, keys: Tensor, values: Tensor) -> int | None:
        """It need not be the last one updated: in Gemma 3n, late layers read the keys of earlier ones."""
        return next((index for index, k, v in reversed(self.updates) if k is keys and v is values), None)

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: dict[str, object]
    ) -> Tensor:
        raise NotImplementedError

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0  # only masks ask, and ours have no values


class CachedPass(Pass):
    """Over the engine's cache. `length` tells a model that asks how many tokens came before."""

    def __init__(self, batch: Batch, states: list[CacheLayer], length: Callable[[Batch], Tensor | int]) -> None:
        super().__init__(states)
        self.batch, self._length, self.wanted, self.horizon = batch, length, batch.wanted, batch.horizon
        self.rows = batch.rows

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._length(self.batch)

    def stand_ins(self, index: int) -> tuple[Tensor, Tensor]:
        expansion, (_, (like, _)) = self.batch.layers[index].expansion, self.latents[index]
        assert expansion is not None
        keys, values = (
            like[..., :1].expand(-1, expansion.heads, -1, size) for size in (expansion.key_size, expansion.value_size)
        )
        return keys, values

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: dict[str, object]
    ) -> Tensor:
        index = self.layer_of(k, v)
        assert index is not None
        operands = {name: _flat(each) for name, each in self.operands(index, q, k, v).items()}
        out = self.batch.layers[index].attend(**operands, **attention_options(mask, options))
        return out.view(q.shape[0], q.shape[2], *out.shape[2:])


def _flat(x: Tensor) -> Tensor:
    """From [rows, heads, tokens, size] to one row of all tokens."""
    return x if len(x) == 1 else x.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None]


current_pass: ContextVar[Pass] = ContextVar("current_pass")


def attention_options(mask: Mask, options: dict[str, object]) -> dict[str, Any]:
    """transformers' names to ours."""
    scale, sinks, softcap = (options.get(name) for name in ("scaling", "s_aux", "softcap"))
    return {"scale": scale, "window": mask.window, "sinks": sinks, "softcap": softcap}


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Mask, **options: object
) -> tuple[Tensor, None]:
    return current_pass.get().attend(module, query, key, value, attention_mask, options), None


def _mask(
    mask_function: Callable[..., Tensor], local_size: int | None = None, use_vmap: bool = False, **_: object
) -> Mask:
    return Mask(local_size, None if use_vmap else mask_function)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
