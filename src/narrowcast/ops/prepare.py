"""narrowcast.prepare"""

from narrowcast.errors import ArgumentError, ArgumentTypeError
from narrowcast.formats.catalog import PLAIN_FORMATS, get_format
from narrowcast.formats.layouts import in_layout
from narrowcast.runtime.selection import serving_entries
from narrowcast.targets import target_of
from narrowcast.tensor import QTensor, stored_parts, wrap


def prepare(w: QTensor, activations: str | None = None) -> QTensor:
    """The same weight, stored in the order that the fastest `linear` kernel on its device reads.

    The result has the same codes, scales and size. It is `w` itself where the order is already
    right; otherwise drop `w` to keep one copy. Layers do this themselves. It waits for the device.
    """
    if not isinstance(w, QTensor):
        raise ArgumentTypeError(f"w must be a QTensor, not {type(w).__name__}")
    if w.ndim not in (2, 3):
        raise ArgumentError(f"w must be a matrix or a stack of experts, but its shape is {tuple(w.shape)}")
    x_format = PLAIN_FORMATS.get(w.dtype, "fp32") if activations is None else get_format(activations).name
    parts = ordered = stored_parts(w)
    for entry in serving_entries("linear", (x_format, w.format), target_of(w.device)):
        if entry.min_rows:  # the order counts most where rows are few
            continue
        ordered = in_layout(ordered, entry.layout)
        if ordered.layout == entry.layout:  # else that order cannot hold these scales
            break
    return w if ordered is parts else wrap(ordered, w.block_dim, w.dtype)
