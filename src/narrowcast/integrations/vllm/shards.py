"""Cut one rank's share out of a checkpoint's weights, and join the shares. No value changes."""

from collections.abc import Sequence

import torch

from narrowcast.errors import ArgumentError, UnsupportedError
from narrowcast.formats.parts import Parts
from narrowcast.formats.surgery import cut, has_exact_columns, join, scaled_by_row
from narrowcast.tensor import QTensor, canonical_parts


def share_of(name: str, weight: QTensor, rows: slice, rank: int, ranks: int) -> Parts:
    """These rows of the weight, and of its columns the share of one among `ranks`."""
    if weight.block_dim != -1:
        raise UnsupportedError(f"vLLM transposes the weight of {name}, whose scales then run the wrong way")
    parts = canonical_parts(weight)
    format, columns = parts.format, parts.shape[1] // ranks
    # Every rank asks about all shares, so that all fail alike and none waits for another.
    is_exact = all(has_exact_columns(format, each * columns, (each + 1) * columns) for each in range(ranks))
    if format.reach == "block" and not is_exact:
        raise UnsupportedError(
            f"{name} cannot be split {ranks} ways: each rank would get {columns} of its {parts.shape[1]} columns, "
            f"which cuts the blocks of {format.block_cols} that share a scale in {format.name}. Choose a "
            f"--tensor-parallel-size that leaves a multiple of {format.block_cols}, or pipeline or expert parallelism"
        )
    return cut(cut(parts, 0, rows.start, rows.stop), 1, rank * columns, (rank + 1) * columns)


def joined(name: str, shares: Sequence[Parts], device: torch.device) -> Parts:
    """One copy on the device, along the first dimension."""
    try:
        whole = join([share.map(lambda part: part.to(device)) for share in shares], 0)
    except ArgumentError as error:
        raise UnsupportedError(f"the weights of {name} run as one, but differ in format: {error}") from error
    # Each share keeps its own scale. It gets room for one even if all are equal now, since a reload may change that.
    return scaled_by_row(whole) if len(shares) > 1 and whole.format.has_row_scale else whole
