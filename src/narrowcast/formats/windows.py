"""Cut a tensor into pieces, so that float32 temporaries stay small however large it is."""

import itertools
from collections.abc import Iterator, Sequence

import torch

from narrowcast.formats.catalog import Format, ceil_div, packed_bytes

# Elements a window. A CPU wants its cache; a GPU wants few launches.
CPU_WINDOW = 1 << 19
GPU_WINDOW = 1 << 22
_COLUMN_MULTIPLE = 128  # every block width and packing group divides it

Window = tuple[slice, ...]


def window_elements(device: torch.device) -> int:
    return CPU_WINDOW if device.type == "cpu" else GPU_WINDOW


def windows(shape: Sequence[int], device: torch.device, block_rows: int = 1) -> Iterator[Window]:
    """Disjoint windows that cover `shape` and never cut a block."""
    if 0 in shape:
        return iter(())
    room = window_elements(device) // block_rows
    multiples = [_COLUMN_MULTIPLE, block_rows, *[1] * len(shape)]
    cuts: list[list[slice]] = []
    for size, multiple in zip(reversed(shape), multiples, strict=False):
        step = min(size, max(multiple, room // multiple * multiple))
        cuts.insert(0, [slice(start, min(start + step, size)) for start in range(0, size, step)])
        room //= step
    return itertools.product(*cuts)


def codes_window(window: Window, format: Format) -> Window:
    bits, cols = format.element.bits, window[-1]
    return (*window[:-1], slice(packed_bytes(cols.start, bits), packed_bytes(cols.stop, bits)))


def scales_window(window: Window, format: Format) -> Window:
    """The block scales that a window uses."""
    rows = [_in_blocks(rows, format.block_rows) for rows in window[-2:-1]]
    return (*window[:-2], *rows, _in_blocks(window[-1], format.block_cols))


def _in_blocks(span: slice, size: int) -> slice:
    return slice(span.start // size, ceil_div(span.stop, size))
