"""Static scales for the keys and values that attention caches."""

import inspect
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from narrowcast.calibration.moments import real_tokens
from narrowcast.errors import ArgumentError, UnsupportedError
from narrowcast.models.aware import static_scale

PADDING: ContextVar[Tensor | None] = ContextVar("padding", default=None)  # the mask of the pass that is running


class _RicherCacheError(UnsupportedError, AttributeError):
    """An AttributeError too, for attention that only asks whether the cache has something."""


class _Recorder:
    """Stands in for transformers' cache, which is handed the keys after their norm and rotation. It keeps none."""

    def __init__(self) -> None:
        self.amax: dict[str, Tensor] = {}

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        for name, states in (("k_scale", keys), ("v_scale", values)):
            by_token, mask = states.abs().amax(-1).amax(1), PADDING.get()  # states are [batch, heads, tokens, size]
            amax = by_token.where(real_tokens(by_token.unsqueeze(-1), mask), 0).amax().float()
            self.amax[name] = torch.maximum(self.amax.get(name, amax), amax)
        return keys, values

    def get_seq_length(self, *args: Any) -> int:
        return 0

    def __getattr__(self, name: str) -> Any:
        raise _RicherCacheError(f"kv_cache needs a cache of plain keys and values, but this model's also has {name}")

    def lend(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        return args, kwargs | {_cache_argument(module): self}


def _cache_argument(module: nn.Module) -> str | None:
    """Its name depends on the version of transformers."""
    parameters = inspect.signature(module.forward).parameters
    return next((name for name in ("cache", "past_key_values", "layer_past") if name in parameters), None)


def attention_names(model: nn.Module) -> list[str]:
    names = [
        name
        for name, module in model.named_modules()
        if type(module).__name__.endswith(("Attention", "MLA"))
        and getattr(module, "layer_idx", None) is not None
        and _cache_argument(module)
    ]
    if not names:
        raise UnsupportedError(
            f"kv_cache needs attention that uses transformers' cache; {type(model).__name__} has none"
        )
    return names


class KVWatcher:
    def __init__(self, hollow: nn.Module) -> None:
        self._recorders = {name: _Recorder() for name in attention_names(hollow)}
        for name, recorder in self._recorders.items():
            hollow.get_submodule(name).register_forward_pre_hook(recorder.lend, with_kwargs=True)

    def scales(self, format: str) -> dict[str, Tensor]:
        """As <attention>.k_scale and <attention>.v_scale."""
        scales = {}
        for name, recorder in self._recorders.items():
            for part, amax in recorder.amax.items():
                if not amax.isfinite():
                    raise ArgumentError(f"the keys or values of {name} hold a NaN or an infinity on these samples")
                if (scale := static_scale(format, amax)) is not None:
                    scales[f"{name}.{part}"] = scale.cpu()
        return scales
