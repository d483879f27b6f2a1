"""Our attention function, mask and cache, as transformers' interfaces for each have them."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, Cache
from transformers.generation.utils import GenerateDecoderOnlyOutput

from narrowcast.integrations.transformers.decoding.kv_cache import KVCache
from narrowcast.ops.step import Norm, attend, write_cache

IMPLEMENTATION = "narrowcast"
# transformers renamed this argument between the versions that we support.
CACHE_ARGUMENT = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"


class Mask(NamedTuple):
    """Given to a model in place of a mask's values. The model hands it on to the attention function."""

    window: int | None
    allows: Callable[..., Tensor] | None  # of the batch, head, query and key indices; None if the model added to it


class Pass(Cache):
    """One forward pass. The model takes it for its cache."""

    def __init__(self, states: list[Any]) -> None:
        super().__init__(layers=states)
        self.updates: list[tuple[int, Tensor, Tensor]] = []

    def run(self, model: Any, **inputs: Any) -> Tensor:
        """The model's logits."""
        outer = current_pass.set(self)
        try:
            logits: Tensor = model(**inputs, **{CACHE_ARGUMENT: self}, use_cache=True, return_dict=True).logits
        finally:
            current_pass.reset(outer)
        return logits

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Stores nothing: attention does, in the same kernel."""
        self.updates.append((layer_idx, key_states, value_states))
        return key_states, value_states

    def expanded(self, expand: Any, *latents: Tensor) -> tuple[Tensor, Tensor]:
        """Latent attention has just cached `latents`, and makes keys and values of them. Those take their place."""
        keys, values = expand(*latents)
        if (index := self.layer_of(*latents)) is not None:
            self.updates[-1] = (index, keys, values)
            self.store_latents(index, expand, latents)
        return keys, values

    def store_latents(self, index: int, expand: Any, latents: tuple[Tensor, ...]) -> None:
        raise NotImplementedError

    def layer_of(self, keys: Tensor, values: Tensor) -> int | None:
        """It need not be the last one updated: in Gemma 3n, late layers read the keys of earlier ones."""
        return next((index for index, k, v in reversed(self.updates) if k is keys and v is values), None)

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: dict[str, Any]) -> Tensor:
        raise NotImplementedError

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0  # only masks ask, and ours have no values


class CachedPass(Pass):
    """Of `count` tokens, which the cache's lengths on the device include. `may_be_replayed` from a graph."""

    def __init__(self, cache: KVCache, count: int, may_be_replayed: bool) -> None:
        super().__init__(cache.states)
        self.cache, self._count, self._may_be_replayed = cache, count, may_be_replayed
        self.normed: tuple[Tensor, Norm, Tensor] | None = None  # a fused layer's output, the next norm, its result

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """A graph follows a tensor, which is also what transformers' static cache gives."""
        return self.cache.lengths[0, 0].long() - self._count if self._may_be_replayed else self.cache.length

    def store_latents(self, index: int, expand: Any, latents: tuple[Tensor, ...]) -> None:
        (first, second), (_, _, firsts, seconds) = latents, self.cache.buffers[index]
        write_cache(first, second, firsts, seconds, self.cache.track(index).lengths)

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: dict[str, Any]) -> Tensor:
        index = self.layer_of(k, v)
        assert index is not None
        q, k, v = (each if each.stride(-1) == 1 else each.contiguous() for each in (q, k, v))
        return self.attend_in_layer(index, q, k, v, **attention_options(mask, options))

    def attend_in_layer(self, index: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        (keys, values, *_), starts = self.cache.buffers[index], self.cache.starts(index, self._count)
        return attend(q, k, v, keys, values, self.cache.track(index).lengths, starts=starts, **options)


current_pass: ContextVar[Any] = ContextVar("current_pass")


def attention_options(mask: Mask, options: dict[str, Any]) -> dict[str, Any]:
    """transformers' names to ours."""
    scale, sinks, softcap = (options.get(name) for name in ("scaling", "s_aux", "softcap"))
    return {"scale": scale, "window": mask.window, "sinks": sinks, "softcap": softcap}


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Mask, **options: Any) -> Any:
    return current_pass.get().attend(module, query, key, value, attention_mask, options), None


def _mask(mask_function: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Mask:
    return Mask(local_size, None if use_vmap else mask_function)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
