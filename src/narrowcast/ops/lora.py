"""LoRA adapters in a decoding step. Internal, without gradients, and meant for eager code and graphs."""

from torch import Tensor

from narrowcast.kernels.contract.calls import aligned
from narrowcast.kernels.contract.specs.lora import AdaptedLayer, LoraCall
from narrowcast.kernels.reference import training as reference
from narrowcast.runtime import dispatch

_MOST_ROWS = 64  # our kernels take one token after another, where torch's matmuls have tiles of them


def add_adapters(x: Tensor, layers: list[AdaptedLayer], is_gated: bool = False) -> Tensor:
    """As `LoraCall` says, for an x and outputs with any leading dimensions."""
    rows = aligned(x.reshape(-1, x.shape[-1]))
    flat = [AdaptedLayer(_as_rows(y), aligned(a), aligned(b), scaling) for y, a, b, scaling in layers]
    width = len(layers[0].b) if is_gated else sum(len(each.b) for each in layers)
    out = x.new_empty((*x.shape[:-1], width))
    (dispatch.run if 0 < len(rows) <= _MOST_ROWS else reference.lora)(
        LoraCall(rows, flat, is_gated, out.view(-1, width))
    )
    return out


def _as_rows(y: Tensor) -> Tensor:
    return (y if y.stride(-1) == 1 else y.contiguous()).reshape(-1, y.shape[-1])
