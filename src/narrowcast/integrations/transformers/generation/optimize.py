"""narrowcast.optimize"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from torch import Tensor, nn

from narrowcast import extras
from narrowcast.errors import ArgumentError, ArgumentTypeError
from narrowcast.formats.catalog import get_format
from narrowcast.models.fusing import fuse_layers
from narrowcast.models.packed import mix_in

if TYPE_CHECKING:
    from transformers.generation.configuration_utils import GenerationMode

    from narrowcast.integrations.transformers.generation.attention import CausalLM
    from narrowcast.integrations.transformers.generation.fast_path import FastPath

Model = TypeVar("Model", bound=nn.Module)

CACHE_FORMATS = ("fp8_e4m3", "fp8_e5m2", "nvfp4")


def optimize(model: Model, kv_cache: str | None = None, speculate: bool = True) -> Model:
    """Make `model.generate`, and so transformers' pipelines, take the fast path. In place; returns the model.

    `kv_cache` stores keys and values as "fp8_e4m3", "fp8_e5m2" or "nvfp4", with the checkpoint's scales if it has
    any. `speculate=False` turns off the drafts that are taken from the text itself.

    A model or an option that the fast path cannot serve takes the ordinary one, with one warning.
    The model's `forward` stays as it is.
    """
    transformers = extras.require("transformers", "transformers")
    format = cache_format(kv_cache)
    if not isinstance(speculate, bool):
        raise ArgumentTypeError(f"speculate must be True or False, not {speculate!r}")
    modules = model.modules() if isinstance(model, nn.Module) else ()  # PEFT and torch.compile wrap the model
    generators: list[Any] = [each for each in modules if isinstance(each, transformers.GenerationMixin)]
    if not generators:
        raise ArgumentTypeError(f"model must be a transformers model that can generate, not {type(model).__name__}")
    outer = generators[0]
    if not any(hasattr(each, "_hf_hook") for each in outer.modules()):  # accelerate moves those layers' inputs
        fuse_layers(outer)
    may_delegate = type(outer).generate is not transformers.GenerationMixin.generate  # BLIP-2 does, to its text model
    for generator in generators if may_delegate else [outer]:
        module_name = type(generator).__module__
        mix_in(generator, Optimized)
        type(generator).__module__ = module_name  # by which transformers knows its own models, and finds their source
        generator._kv_cache_format, generator._speculates, generator._fast_path = format, speculate, None
    return model


def cache_format(name: str | None) -> str | None:
    if name is None:
        return None
    stem, _, reach = get_format(name).name.partition(":")
    if stem not in CACHE_FORMATS or reach not in ("", "tensor", "row"):
        raise ArgumentError(f"the cache's format must be one of {', '.join(CACHE_FORMATS)}, not {name!r}")
    return stem


class Optimized(nn.Module):
    """Mixed into a transformers model. Pickles name this class."""

    _kv_cache_format: str | None
    _speculates = True
    _fast_path: Any = None  # a FastPath; transformers evaluates this annotation

    # transformers' loops for greedy search and sampling, without drafts and with them. Its public hook,
    # `custom_generate`, is given neither the streamer nor the tokenizer that `stop_strings` needs.

    def _sample(self, *args: object, **kwargs: object) -> object:
        result = fast_path_of(self).generate(cast("CausalLM", self), *args, **kwargs)
        return super()._sample(*args, **kwargs) if result is None else result  # type: ignore[misc]

    def _assisted_decoding(self, *args: object, inputs_tensor: Tensor | None = None, **kwargs: object) -> object:
        result = fast_path_of(self).generate(cast("CausalLM", self), *args, **kwargs)
        ordinary = super()._assisted_decoding  # type: ignore[misc]
        return ordinary(*args, inputs_tensor=inputs_tensor, **kwargs) if result is None else result

    def _validate_generation_mode(self, mode: "GenerationMode", *args: object, **kwargs: object) -> None:
        super()._validate_generation_mode(mode, *args, **kwargs)  # type: ignore[misc]
        if mode not in ("greedy_search", "sample", "assisted_generation"):
            fast_path_of(self).warn_of_ordinary_path(self, f"the call asks for {mode.value.replace('_', ' ')}")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._fast_path = None  # so that model.cpu() frees the GPU
        return super()._apply(fn, recurse)  # type: ignore[no-any-return]

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_fast_path": None}  # type: ignore[no-any-return]

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        type(self).__module__ = type(self).__bases__[-1].__module__


def fast_path_of(model: nn.Module) -> "FastPath":
    """Of a model that has been optimized."""
    from narrowcast.integrations.transformers.generation.fast_path import FastPath  # it imports transformers

    model = next(each for each in model.modules() if isinstance(each, Optimized))  # PEFT and torch.compile wrap it
    if model._fast_path is None:
        model._fast_path = FastPath(model._kv_cache_format, model._speculates)
    return model._fast_path  # type: ignore[no-any-return]
