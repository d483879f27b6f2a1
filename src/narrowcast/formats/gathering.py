"""A shard of rows as the plain tensors that FSDP2 gathers, and back. Every row travels with its own scales."""

import torch
from torch import Tensor

from narrowcast.formats import surgery
from narrowcast.formats.catalog import ceil_div
from narrowcast.formats.packing import split_blocks
from narrowcast.formats.parts import Parts


def to_send(shard: Parts, total_rows: int, ranks: int) -> tuple[tuple[Tensor, ...], bool]:
    """The tensors, and whether they are the parts themselves rather than each row's bytes run together."""
    is_even = total_rows % ranks == 0
    if is_even and ranks > 1:
        return tuple(part.contiguous() for part in surgery.scaled_by_row(shard).tensors), True
    shard = surgery.padded(shard, 0, ceil_div(total_rows, ranks) - shard.shape[0])
    row_bytes = torch.cat([part.view(torch.uint8) for part in shard.tensors], -1)
    if is_even:  # on one rank, FSDP passes on only the first tensor
        return (row_bytes,), False
    # Of uneven shards, it takes only tensors that have the padded shard's own shape. A row's bytes fill one or two.
    return tuple(plane.contiguous() for plane in split_blocks(row_bytes, shard.shape[-1]).unbind(-2)), False


def received(gathered: tuple[Tensor, ...], shard: Parts, are_parts: bool) -> Parts:
    """All rows, padding included."""
    shape = (len(gathered[0]), *shard.shape[1:])
    like = surgery.zeros(shard.format, shape, torch.device("meta"))
    tensors = list(gathered)
    if not are_parts:
        widths = [part.shape[-1] * part.itemsize for part in like.tensors]
        pieces = torch.cat(tensors, -1)[..., : sum(widths)].split(widths, -1)
        tensors = [torch.empty_like(part, device=gathered[0].device) for part in like.tensors]
        for part, piece in zip(tensors, pieces, strict=True):
            part.view(torch.uint8).copy_(piece)
    return Parts(like.format, shape, tensors[0], tensors[1], tensors[2] if like.format.has_global_scale else None)
