"""The kernel table: the one place that says what runs where. Of the entries that fit, the first serves."""

from narrowcast.formats.catalog import FORMATS
from narrowcast.kernels.contract.entry import Entry, any_formats
from narrowcast.kernels.contract.families import RTX_BLACKWELL, TCGEN
from narrowcast.kernels.hopper.entries import HOPPER
from narrowcast.kernels.portable.cast_entries import CASTS
from narrowcast.kernels.portable.entries import INPUT_GRADIENT, LINEAR

# Values have been checked on these chips with these Triton versions. All else is compiled only.
RUN_ON = {"sm_90": ((3, 6),)}

TABLE = (
    *HOPPER,
    *LINEAR,
    *INPUT_GRADIENT,
    *CASTS,
    *(
        Entry("reference", op, f"reference.{op}", any_formats, "plain PyTorch runs it")
        for op in ("linear", "grouped_input_gradient", "quantize", "dequantize")
    ),
)


def _mx_with_fp6(x: str, w: str) -> bool:
    return x.startswith("mx") and w.startswith("mx") and "fp6" in x + w


def why_not_native(op: str, formats: tuple[str, ...], target: str) -> str:
    """The cause, where the table has no native entry at all."""
    if op in ("quantize", "dequantize"):
        element = next(FORMATS[name].element.name for name in formats if name in FORMATS)
        return f"we use no convert instruction for {element} on {target}"
    if _mx_with_fp6(*formats) and target in (*TCGEN, *RTX_BLACKWELL, "gfx950"):
        return f"Triton has no type for {target}'s FP6 instruction"
    return f"{target} has no matrix instruction for {' x '.join(formats)}"
