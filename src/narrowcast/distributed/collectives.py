"""The collectives that DTensor places and gathers tensors with, on a QTensor. Every row travels with its own scales."""

from collections.abc import Sequence
from operator import itemgetter
from typing import cast

import torch
from torch import Tensor

from narrowcast.compat.torch_internals import functional_collectives
from narrowcast.errors import UnsupportedError
from narrowcast.formats import surgery
from narrowcast.formats.layouts import in_layout
from narrowcast.formats.parts import Parts
from narrowcast.overrides.column_shard import ColumnShard, become_shard, from_block_start
from narrowcast.overrides.flattened import Flattened
from narrowcast.tensor import QTensor, canonical_parts, replace_storage, stored_parts, wrap

c10d, functional = torch.ops.c10d, functional_collectives


def _scatter(
    outputs: Sequence[QTensor], inputs: Sequence[Sequence[QTensor]], *options: object, **named: object
) -> object:
    """`inputs` is empty except on the sending rank. It returns when the values have arrived."""

    def scatter(output: Tensor, pieces: Sequence[Tensor]) -> torch.ScriptObject:
        _, work = c10d.scatter_.default([output], [list(pieces)] if inputs else [], *options, **named)
        _wait(work)
        return cast(torch.ScriptObject, work)

    (output,) = outputs
    pieces = [from_block_start(piece) for group in inputs for piece in group]
    sent = [canonical_parts(whole) for whole, _ in pieces]
    # Pieces that start inside a block are wider than the others, and only the sender knows by how much.
    widest = max((parts.shape[-1] for parts in sent), default=0)
    header = torch.zeros(2, dtype=torch.int64, device=output.device)
    scatter(header, [header.new_tensor([skip, widest]) for _, skip in pieces])
    skip, widest = header.tolist()

    like = stored_parts(output)
    last = len(like.shape) - 1
    sent = [surgery.padded(parts, last, widest - parts.shape[-1]) for parts in sent]
    parts = surgery.zeros(like.format, (*like.shape[:-1], widest), output.device)
    for at, part in enumerate(parts.tensors):
        work = scatter(part, [each.tensors[at] for each in sent])
    parts = _as_compact_as(surgery.cut(parts, last, 0, skip + like.shape[-1]).map(Tensor.contiguous), like)
    if skip:
        become_shard(output, wrap(parts, -1, output.dtype), skip)
    else:
        replace_storage(output, parts)
    return list(outputs), work


def _broadcast(tensors: Sequence[QTensor], *options: object, **named: object) -> object:
    (q,) = tensors
    whole, _ = from_block_start(q)
    like = stored_parts(whole)
    parts = surgery.scaled_by_row(canonical_parts(whole)).map(lambda part: part.contiguous().clone())
    for part in parts.tensors:
        _, work = c10d.broadcast_.default([part], *options, **named)
        _wait(work)
    replace_storage(whole, in_layout(_as_compact_as(parts, like), like.layout))
    return list(tensors), work


def _broadcast_flattened(tensors: Sequence[Flattened], *options: object, **named: object) -> object:
    """Into copies, since a piece may be a view of a parameter, and `_broadcast` replaces a view's storage."""
    (flat,) = tensors
    flat.pieces = [piece.clone(memory_format=torch.contiguous_format) for piece in flat.pieces]
    for piece in flat.pieces:
        _, work = c10d.broadcast_.default([piece], *options, **named)
        _wait(work)
    return list(tensors), work


def _all_gather(q: QTensor, ranks: int, group: object) -> QTensor:
    def gather(part: Tensor) -> Tensor:
        gathered = functional.all_gather_into_tensor.default(part.contiguous(), ranks, group)
        return cast(Tensor, functional.wait_tensor.default(gathered))

    # Every rank must raise, or the others would wait for ever.
    if gather(torch.tensor([from_block_start(q)[1]], device=q.device)).any():
        raise UnsupportedError(f"the shards of {q} were cut inside a block of columns, and cannot be gathered again")
    parts = surgery.scaled_by_row(canonical_parts(q))
    if q._block_dim == -q.ndim:  # dim 0 is the last of the parts
        stacked = parts.map(lambda part: gather(part.unsqueeze(0)))
        pieces = [stacked.map(itemgetter(rank)) for rank in range(ranks)]
        return wrap(surgery.join(pieces, q.ndim - 1), q._block_dim, q.dtype)
    whole = parts.map(gather)._replace(shape=(ranks * parts.shape[0], *parts.shape[1:]))
    return wrap(whole, q._block_dim, q.dtype)


def _already_there(q: QTensor) -> QTensor:
    """`_all_gather` has waited, so there is no need to wait or to wrap the result for waiting."""
    return q


def _wait(work: torch.ScriptObject) -> None:
    if (handle := torch.distributed.Work.unbox(work)) is not None:  # a synchronous NCCL call has none
        handle.wait()


def _as_compact_as(parts: Parts, like: Parts) -> Parts:
    return surgery.scaled_like(parts, like) or parts


# By name: not every build of torch has these ops, and one exists only once DTensor is imported.
Flattened.handlers["c10d::broadcast_"] = _broadcast_flattened
for kind in (QTensor, ColumnShard):
    kind._handlers.update(
        {
            "c10d::scatter_": _scatter,
            "c10d::broadcast_": _broadcast,
            "_c10d_functional::all_gather_into_tensor": _all_gather,
            "_c10d_functional::wait_tensor": _already_there,
            "_c10d_functional::_wrap_tensor_autograd": _already_there,
        }
    )
