"""Every format, as data: an element type, the reach of one scale, and the scale's type."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch

from narrowcast.errors import ArgumentError, ArgumentTypeError
from narrowcast.formats.elements import E2M1, E2M3, E3M2, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, Element

PLAIN_FORMATS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
PLAIN_DTYPES = {name: dtype for dtype, name in PLAIN_FORMATS.items()}
_SCALE_DTYPES = {"float32": torch.float32, "e8m0": torch.float8_e8m0fnu, "e4m3": torch.float8_e4m3fn}


@dataclass(frozen=True)
class Format:
    name: str
    element: Element
    scale_type: Literal["float32", "e8m0", "e4m3"]
    reach: Literal["tensor", "row", "block"]
    block_rows: int = 1
    block_cols: int = 1

    @property
    def scale_dtype(self) -> torch.dtype:
        return _SCALE_DTYPES[self.scale_type]

    @property
    def stored_scale_dtype(self) -> torch.dtype:
        """One-byte scales are held as uint8, since older chips cannot compile a float8 pointer."""
        return torch.float32 if self.scale_type == "float32" else torch.uint8

    @property
    def has_global_scale(self) -> bool:
        return self.scale_type == "e4m3"

    @property
    def has_row_scale(self) -> bool:
        """Whether it has a float32 factor that is constant along each row: FP8's scale, or the global scale."""
        return self.reach != "block" or self.has_global_scale

    @property
    def scale_spans_rows(self) -> bool:
        """Whether a scale that is not given depends on more than one row."""
        return self.reach == "tensor" or self.has_global_scale or self.block_rows > 1

    @property
    def min_rank(self) -> int:
        return 2 if self.block_rows > 1 else 1

    def codes_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], packed_bytes(shape[-1], self.element.bits))

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.reach == "tensor":
            return ()
        if self.reach == "row":
            return (*shape[:-1], 1)
        rows = [ceil_div(size, self.block_rows) for size in shape[-2:-1]]
        return (*shape[:-2], *rows, ceil_div(shape[-1], self.block_cols))


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def packed_bytes(count: int, bits: int) -> int:
    """Bytes that hold `count` codes. FP6 comes in whole groups of three bytes."""
    return 3 * ceil_div(count, 4) if bits == 6 else ceil_div(count * bits, 8)


def _fp8_formats(element: Element) -> list[Format]:
    stem = f"fp8_{element.name}"
    return [
        Format(f"{stem}:tensor", element, "float32", "tensor"),
        Format(f"{stem}:row", element, "float32", "row"),
        Format(f"{stem}:1x128", element, "float32", "block", 1, 128),
        Format(f"{stem}:128x128", element, "float32", "block", 128, 128),
    ]


FORMATS = {
    format.name: format
    for format in [
        *(format for element in (E4M3, E5M2, E4M3FNUZ, E5M2FNUZ) for format in _fp8_formats(element)),
        Format("mxfp8", E4M3, "e8m0", "block", 1, 32),
        Format("mxfp8_e5m2", E5M2, "e8m0", "block", 1, 32),
        Format("mxfp6_e2m3", E2M3, "e8m0", "block", 1, 32),
        Format("mxfp6_e3m2", E3M2, "e8m0", "block", 1, 32),
        Format("mxfp4", E2M1, "e8m0", "block", 1, 32),
        Format("nvfp4", E2M1, "e4m3", "block", 1, 16),
    ]
}


def get_format(name: str, also: Iterable[str] = ()) -> Format:
    """Look a format up by name, in any letter case. "fp8" is e4m3, and a bare FP8 name has one scale a tensor.

    `also` lists names that the caller has accepted already, for the error to mention.
    """
    if not isinstance(name, str):
        raise ArgumentTypeError(f"a format is a name such as 'nvfp4', not {type(name).__name__}")
    stem, colon, reach = name.lower().partition(":")
    full = ("fp8_e4m3" if stem == "fp8" else stem) + colon + reach
    format = FORMATS.get(full) or FORMATS.get(f"{full}:tensor")
    if format is None:
        stems = ", ".join(dict.fromkeys(known.partition(":")[0] for known in [*FORMATS, *also]))
        raise ArgumentError(
            f"unknown format {name!r}; the formats are {stems}; FP8 names may end in :tensor, :row, :1x128 or :128x128"
        )
    return format
