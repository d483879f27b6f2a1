"""Word order: FP4 or e4m3 codes with the bits of each 32-bit word moved to where AMD's chips decode them fastest.

    FP4    codes 0 to 3 take a byte each, with the sign in its top bit. So do codes 4 to 7, rotated left by four bits.
    e4m3   codes 0 and 1 lie where fp16 has their bits. So do codes 2 and 3, rotated left by two and then mirrored.

Shapes and scales are the canonical ones. It holds no weight with the rare values that a kernel would have to look for.
"""

from functools import partial

import torch

from narrowcast.formats.catalog import FORMATS, Format
from narrowcast.formats.packing import split_blocks
from narrowcast.formats.parts import CANONICAL, Layout, Parts
from narrowcast.formats.windows import codes_window, scales_window, window_elements, windows

WORD_ORDER = "word order"
FP4_FORMATS = ("nvfp4", "mxfp4")
E4M3_FORMATS = tuple(name for name, format in FORMATS.items() if format.element.name == "e4m3")

_IN_BYTES = [8 * code + bit for code in range(4) for bit in (0, 1, 2, 7)]
_IN_FP16 = [16 * code + bit for code in range(2) for bit in (*range(7, 14), 15)]
# By the element's width, where each bit of a canonical word goes.
PLACES = {
    4: (*_IN_BYTES, *((place + 4) % 32 for place in _IN_BYTES)),
    8: (*_IN_FP16, *(31 - (place + 2) % 32 for place in _IN_FP16)),
}
# The first and last codes of the scales whose products with FP4's magnitudes are all positive, normal bf16 numbers.
_USUAL_SCALES = {"e4m3": (1, 0x7E), "e8m0": (2, 252)}
_E4M3_NAN = 0x7F


def has_whole_rows(format: Format, k: int) -> bool:
    """Of 16 bytes, which a lane loads at once."""
    return k * format.element.bits % 128 == 0


def _holds(parts: Parts) -> bool:
    """No code is NaN, and an FP4 block has a usual scale, or a smaller one and only zeros."""
    format = parts.format
    if (
        format.name not in (*FP4_FORMATS, *E4M3_FORMATS)
        or 0 in parts.shape
        or not has_whole_rows(format, parts.shape[-1])
    ):
        return False
    is_unusual = parts.codes.new_zeros((), dtype=torch.bool)
    for window in windows(parts.shape, parts.codes.device):
        codes = parts.codes[codes_window(window, format)]
        if format.element.bits == 8:
            is_unusual |= (codes & _E4M3_NAN == _E4M3_NAN).any()
        else:
            scales, (least, most) = parts.scales[scales_window(window, format)], _USUAL_SCALES[format.scale_type]
            has_values = split_blocks(codes & 0x77, format.block_cols // 2).amax(-1) > 0
            is_unusual |= ((scales > most) | ((scales < least) & has_values)).any()
    return not is_unusual


def _moved(parts: Parts, layout: str) -> Parts:
    """A copy. If it shared its scales, a write to the original could make them unusual."""
    places = PLACES[parts.format.element.bits]
    if layout == CANONICAL:
        places = tuple(map(places.index, range(32)))
    # For each byte of a word and each of its values, the bits that it sets.
    bits = torch.arange(256, device="cpu")[:, None] >> torch.arange(8, device="cpu") & 1
    table = (bits << torch.tensor(places, device="cpu").view(4, 1, 8)).sum(-1).int().to(parts.codes.device)
    moved = parts.map(lambda part: part.clone(memory_format=torch.contiguous_format))._replace(layout=layout)
    for words in moved.codes.view(-1, 4).split(window_elements(table.device)):
        words.view(torch.int32)[:, 0] = sum(table[at][words[:, at].int()] for at in range(4))
    return moved


LAYOUT = Layout(WORD_ORDER, _holds, partial(_moved, layout=WORD_ORDER), partial(_moved, layout=CANONICAL))
