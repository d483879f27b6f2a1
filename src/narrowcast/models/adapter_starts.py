"""PiSSA and OLoRA on a packed weight.

Both start an adapter as a part of the weight, which PEFT then subtracts from it. A packed weight would have to be
rounded again. So it stays as it is, and the adapter keeps a frozen copy of its start, whose product is subtracted from
the layer's output. That copy is saved with the adapter.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from narrowcast.errors import UnsupportedError

METHODS = ("pissa_init", "olora_init")  # of PEFT's LoRA layers
_STARTS = {"lora_start_down": "lora_A", "lora_start_up": "lora_B"}


def start_from_packed(wrapper: Any, method: str, adapter: str, *args: object) -> None:
    parameters = wrapper.get_base_layer()._parameters
    packed = parameters["weight"]
    parameters["weight"] = nn.Parameter(packed.dequantize(torch.float32), requires_grad=False)
    try:
        getattr(type(wrapper), method)(wrapper, adapter, *args)
    finally:
        parameters["weight"] = packed
    if not hasattr(wrapper, "lora_start_down"):
        for name in _STARTS:
            wrapper.add_module(name, nn.ParameterDict())
        wrapper.other_param_names = (*wrapper.other_param_names, *_STARTS)
        wrapper.register_forward_hook(subtract_starts, with_kwargs=True)
        wrapper.register_load_state_dict_pre_hook(require_starts)
    for name, factor in _STARTS.items():
        # PEFT is about to round the trained factors to the layer's dtype.
        start = getattr(wrapper, factor)[adapter].weight.detach().to(packed.dtype, copy=True).float()
        getattr(wrapper, name)[adapter] = nn.Parameter(start, requires_grad=False)


def start_of(wrapper: Any, adapter: str) -> tuple[Tensor, Tensor] | None:
    """The factors that the adapter's own are counted from: [rank, inputs] and [outputs, rank]."""
    has_start = adapter in getattr(wrapper, "lora_start_down", ())
    return (wrapper.lora_start_down[adapter], wrapper.lora_start_up[adapter]) if has_start else None


def subtract_starts(wrapper: Any, args: tuple[Tensor, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
    if kwargs.get("adapter_names") is not None:
        raise UnsupportedError("a PiSSA or OLoRA adapter on quantized weights cannot share a batch with others")
    for adapter in () if wrapper.disable_adapters else wrapper.active_adapters:
        if start := start_of(wrapper, adapter):
            down, up = start
            output = (output - F.linear(F.linear(args[0].to(down.dtype), down), up) * wrapper.scaling[adapter]).to(
                output
            )
    return output


def require_starts(wrapper: Any, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for adapter in wrapper.lora_start_down:
        if f"{prefix}lora_A.{adapter}.weight" in state and f"{prefix}lora_start_down.{adapter}" not in state:
            raise started_elsewhere()


def started_elsewhere() -> UnsupportedError:
    return UnsupportedError(
        "this PiSSA or OLoRA adapter started from dense weights, and quantized ones would give it another start; "
        "save it as a plain LoRA, with PEFT's path_initial_model_for_weight_conversion"
    )
