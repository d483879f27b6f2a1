"""Exact conversion of OCP FP8 to the FNUZ types of AMD's gfx942."""

import torch

from narrowcast.errors import UnsupportedError
from narrowcast.formats.catalog import FORMATS, Format
from narrowcast.formats.parts import Parts
from narrowcast.formats.windows import windows

_FIRST_NON_FINITE = {"fn": 0x7F, "ieee": 0x7C}


def fnuz_twin(format: Format) -> Format | None:
    """The FNUZ format that holds an OCP FP8 format's values, if there is one."""
    return FORMATS.get(format.name.replace(":", "fnuz:")) if ":" in format.name else None


def to_fnuz(parts: Parts) -> Parts:
    """A byte read as FNUZ is half its OCP value, so the bytes stay and the scales double.

    -0 becomes 0. FNUZ has no inf, so e5m2's becomes NaN.
    """
    if parts.format.element.specials == "fnuz":
        return parts
    twin = fnuz_twin(parts.format)
    if twin is None:
        raise UnsupportedError(f"{parts.format.name} has no FNUZ counterpart; only the fp8_ formats do")
    codes = torch.empty_like(parts.codes)
    for window in windows(codes.shape, codes.device):
        source = parts.codes[window]
        non_finite = source & 0x7F >= _FIRST_NON_FINITE[parts.format.element.specials]
        codes[window] = source.masked_fill(source == 0x80, 0).masked_fill_(non_finite, twin.element.nan_code)
    return parts._replace(format=twin, codes=codes, scales=parts.scales * 2)
