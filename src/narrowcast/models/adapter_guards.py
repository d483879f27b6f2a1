"""What PEFT, transformers and diffusers may do with adapters on a quantized model. Only such a model is touched."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from narrowcast.errors import ArgumentError, UnsupportedError
from narrowcast.models import adapter_starts
from narrowcast.models.adapted_experts import with_adapters
from narrowcast.models.aware import dense_rounding
from narrowcast.models.smoothed import fit_adapters_of, is_smoothed
from narrowcast.tensor import QTensor

_ERASING = "formats_that_erase_the_adapter"


class Guard:
    """Stands in for one method of one module, and calls `function(module, method, ...)` in its place."""

    def __init__(self, module: nn.Module, method: str, function: Callable[..., object]) -> None:
        self._module = weakref.ref(module)  # with a cycle, `del model` would not free its memory
        self._method, self._function = method, function

    def __reduce__(self) -> tuple[object, ...]:
        return Guard, (self._module(), self._method, self._function)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._function(self._module(), self._method, *args, **kwargs)


def guard_adapters(module: nn.Module, is_packed: bool) -> None:
    """`is_packed` says whether it has a quantized weight at any depth."""
    fit_adapters_of(module)
    for method in [name for name, each in vars(module).items() if isinstance(each, Guard) and not is_packed]:
        del vars(module)[method]
    if is_packed:
        watch_wrapping()
        _guard(module, ["fuse_lora"], checked_merge)
        _guard(module, ["_activate_lora"], with_adapters)
    if hasattr(type(module), "get_adapter_state_dict") and (is_packed or is_smoothed(module)):  # transformers' mixin
        _guard(module, ["load_adapter"], checked_load)


def _guard(module: nn.Module, methods: Iterable[str], function: Callable[..., object]) -> None:
    vars(module).update({name: Guard(module, name, function) for name in methods if hasattr(type(module), name)})


@functools.cache
def watch_wrapping() -> None:
    """PEFT has no hook of its own, but torch tells us when one of its classes takes a module in."""
    register_module_module_registration_hook(_guard_wrapper)


def _guard_wrapper(wrapper: nn.Module, name: str, module: nn.Module | None) -> None:
    is_wrapping = name in ("model", "base_layer") and type(wrapper).__module__.startswith("peft.")
    if is_wrapping and module is not None and any(map(dense_rounding, module.modules())):
        raise UnsupportedError(
            "adapters on this model would not be rounded with its weights; add them to the quantized model, "
            "and call quantization_aware after that"
        )
    if is_wrapping and module is not None and _is_packed(module):
        _guard(wrapper, ["_check_merge_allowed"], checked_merge)  # the first step of each of PEFT's merges
        _guard(wrapper, adapter_starts.METHODS, adapter_starts.start_from_packed)
        _guard(wrapper, ["_activate_lora"], with_adapters)


def _is_packed(module: nn.Module) -> bool:
    return any(isinstance(each, QTensor) for each in module.parameters())


def checked_merge(model: nn.Module, method: str, *args: object, **kwargs: object) -> object:
    """Those libraries would merge or rescale some layers before they came to one that refuses."""
    for name, wrapper in model.named_modules():
        if (layer := wrapper._modules.get("base_layer")) is not None and _is_packed(layer):
            raise UnsupportedError(
                f"{name} is quantized, and this merge would lose its adapter to rounding; use narrowcast.merge_lora"
            )
    return getattr(type(model), method)(model, *args, **kwargs)


def checked_load(model: Any, method: str, *args: object, **kwargs: object) -> object:
    """transformers puts an adapter's tensors in place without `load_state_dict`, so without its hooks."""
    load = getattr(type(model), method)
    adapter = inspect.signature(load).bind(model, *args, **kwargs).arguments.get("adapter_name") or "default"
    report = load(model, *args, **kwargs)
    try:
        if any("lora_start" in key for key in getattr(report, "missing_keys", ())):
            raise adapter_starts.started_elsewhere()
        if is_smoothed(model):
            own = {key: each.detach() for key, each in model.named_parameters() if adapter in key.split(".")}
            model.load_state_dict(own, strict=False)
    except UnsupportedError:
        model.delete_adapter(adapter)
        raise
    return report


def note_erasing_formats(model: Any, formats: list[str]) -> None:
    """Plain rounding to these would undo a dense merge. The config takes that knowledge into saved files."""
    if formats == _erasing_formats(model):
        return
    if hasattr(model, "register_to_config"):  # diffusers' is frozen
        model.register_to_config(**{_ERASING: formats})
        return
    shared = _holder(model)
    own = shared if shared is model else copy.copy(shared)  # other models may have been built from the same config
    setattr(own, _ERASING, formats)
    if not formats:
        delattr(own, _ERASING)
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = own


def check_keeps_adapter(model: nn.Module, formats: Iterable[str]) -> None:
    """Before a model is plainly rounded to these formats."""
    if erasing := sorted(set(formats) & set(_erasing_formats(model))):
        raise ArgumentError(
            f"this model is an adapter merged into quantized weights, and plain rounding to {erasing[0]} would put "
            "them back as they were without it; use narrowcast.calibrate or convert --calibrate, with the training data"
        )


def _erasing_formats(model: nn.Module) -> list[str]:
    return list(getattr(_holder(model), _ERASING, None) or ())


def _holder(model: nn.Module) -> object:
    config = getattr(model, "config", None)
    return config if hasattr(config, "to_json_string") or hasattr(model, "register_to_config") else model
