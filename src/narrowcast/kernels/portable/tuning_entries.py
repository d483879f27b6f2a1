"""The experts' gradients and LoRA adapters, on any GPU."""

from dataclasses import replace
from functools import partial

from narrowcast.formats.catalog import FORMATS
from narrowcast.kernels.contract.entry import MOST_NARROW_INDEX, NO_SM_110, Entry, Tile, any_formats, both_in
from narrowcast.kernels.contract.specs import gate_gradient, lora, weight_gradient
from narrowcast.kernels.contract.specs.linear import has_narrow_indices
from narrowcast.kernels.portable.entries import NATIVE_LINEAR
from narrowcast.kernels.triton_backend import TRITON
from narrowcast.targets import any_gpu, having

_FNUZ = both_in("fp8_e4m3fnuz", "fp8_e5m2fnuz")

_gradient = partial(Entry, op=weight_gradient.OP, backend=TRITON, max_rows=MOST_NARROW_INDEX)
_widened = partial(
    _gradient,
    "widened_dot",
    module="portable.weight_gradient",
    accepts=any_formats,
    how="our kernel widens the operands to bf16",
    fits=has_narrow_indices,
)


def _as_gradient(linear: Entry) -> Entry | None:
    """With the same instruction and its largest tile, for the kinds of operands that recipes have."""
    takes = _FNUZ if linear.accepts("fp8_e4m3fnuz:row", "fp8_e4m3fnuz:row") else linear.accepts  # it converts no OCP

    def accepts(x: str, gradient: str) -> bool:
        return takes(x, gradient) and FORMATS[x].element.bits == FORMATS[gradient].element.bits

    pairs = [variant.formats for variant in weight_gradient.SPEC.covering if accepts(*variant.formats)]
    defects = tuple(each for each in linear.defects if any(each.formats(*pair) for pair in pairs))
    own = replace(linear, op=weight_gradient.OP, module="portable.weight_gradient", tiles=linear.tiles[-1:])
    return replace(own, accepts=accepts, defects=defects) if pairs else None


WEIGHT_GRADIENT = (
    *filter(None, map(_as_gradient, NATIVE_LINEAR)),
    _widened(chips=having("mma.sync"), tiles=(Tile(128, 128, 64, 8, 3),), defects=(NO_SM_110,)),
    _widened(chips=having("hip"), tiles=(Tile(128, 128, 32, 8, 2),)),
    _widened(chips=having("cuda", without=("mma.sync",)), tiles=(Tile(64, 64, 32, 8, 2),)),
)

GATE_GRADIENT = Entry(
    "gate_gradient",
    gate_gradient.SPEC.name,
    "portable.gate_gradient",
    any_formats,
    "our kernel finds both in one pass",
    TRITON,
    chips=any_gpu,
    tiles=(Tile(1, 1, 1024, warps=4),),
    max_rows=MOST_NARROW_INDEX,
    defects=(NO_SM_110,),
)

LORA = Entry(
    "lora",
    lora.OP,
    "portable.lora",
    any_formats,
    "our kernels multiply by both factors",
    TRITON,
    chips=any_gpu,
    tiles=(Tile(8, 2048, 2048, warps=4),),
    defects=(NO_SM_110,),
)
