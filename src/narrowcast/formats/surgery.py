"""Cut and join canonical parts. No value ever changes: scales are repeated where needed, never merged.

An `axis` counts from the left of `Parts.shape`, whose last dimension is the one that blocks run along.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from narrowcast.compat.torch_internals import is_fake
from narrowcast.errors import ArgumentError, UnsupportedError
from narrowcast.formats.catalog import FORMATS, Format, ceil_div, packed_bytes
from narrowcast.formats.packing import pack, unpack
from narrowcast.formats.parts import Parts, aligned_shape


def by_row_format(format: Format) -> Format:
    """The nearest format in which no two rows share a scale."""
    if format.scale_type != "float32":
        return format
    return _fp8_variant(format, "1x128" if format.reach == "block" else "row")


def scaled_by_row(parts: Parts) -> Parts:
    """The same values, with every row holding its own scales."""
    by_row = parts._replace(format=by_row_format(parts.format))
    if parts.format.block_rows > 1:
        rows = parts.scales.repeat_interleave(parts.format.block_rows, -2)[..., : parts.shape[-2], :]
        return by_row._replace(scales=rows.contiguous())
    row_scales = parts.row_scales
    return by_row if row_scales is None else by_row.with_row_scales(row_scales.contiguous())


def rows_share_scales(parts: Parts) -> bool:
    if parts.format != by_row_format(parts.format):
        return True
    return parts.format.has_row_scale and parts.tensors[-1].shape != (*parts.shape[:-1], 1)


def scaled_like(parts: Parts, like: Parts) -> Parts | None:
    """`parts` with its scales shared among rows as in `like`, of the same shape; None if that would change a value."""
    by_row = scaled_by_row(parts)
    if not rows_share_scales(like):
        return by_row
    if like.format.block_rows > 1:
        shared = by_row._replace(format=like.format, scales=by_row.scales[..., :: like.format.block_rows, :].clone())
    else:
        first_rows = tuple(slice(size) for size in aligned_shape(like.tensors[-1], len(parts.shape)))
        scale = by_row.tensors[-1][first_rows].reshape(like.tensors[-1].shape).clone()
        shared = by_row._replace(format=like.format).with_row_scales(scale)
    return shared if _known_equal([scaled_by_row(shared).tensors[-1], by_row.tensors[-1]]) else None


def zeros(format: Format, shape: tuple[int, ...], device: torch.device) -> Parts:
    """Zeros scaled by row, so that any rows of `format` can be copied in."""
    format = by_row_format(format)
    codes = torch.zeros(format.codes_shape(shape), dtype=torch.uint8, device=device)
    scales = codes.new_ones(format.scales_shape(shape), dtype=format.stored_scale_dtype)
    global_scale = codes.new_ones((*shape[:-1], 1), dtype=torch.float32) if format.has_global_scale else None
    return Parts(format, shape, codes, scales, global_scale)


def padded(parts: Parts, axis: int, count: int) -> Parts:
    """With `count` zeros at the end of `axis`. They repeat the last scale, so `scaled_like` is not hindered."""
    size = parts.shape[axis]
    out = zeros(parts.format, (*parts.shape[:axis], size + count, *parts.shape[axis + 1 :]), parts.codes.device)
    out.codes.narrow(axis, 0, parts.codes.shape[axis]).copy_(parts.codes)
    for target, scales in zip(out.tensors[1:], scaled_by_row(parts).tensors[1:], strict=True):
        if known := scales.shape[axis]:
            target.copy_(scales.narrow(axis, known - 1, 1)).narrow(axis, 0, known).copy_(scales)
    return out


def cut(parts: Parts, axis: int, start: int, stop: int, step: int = 1) -> Parts:
    """The slice start:stop:step, in bounds. It is made of views of `parts`, or else wholly of copies."""
    if axis == len(parts.shape) - 1:
        return _cut_columns(parts, start, stop, step)
    block_rows = parts.format.block_rows if axis == len(parts.shape) - 2 else 1
    if block_rows > 1 and (start % block_rows or step != 1):
        return cut(scaled_by_row(parts), axis, start, stop, step).map(Tensor.clone)
    before = (slice(None),) * axis
    index = (*before, slice(start, stop, step))
    codes = parts.codes[index]
    piece = parts._replace(shape=(*codes.shape[:-1], parts.shape[-1]), codes=codes)
    if parts.format.reach == "block":
        blocks = slice(start // block_rows, ceil_div(stop, block_rows), step)
        piece = piece._replace(scales=parts.scales[(*before, blocks)])
    if parts.format.has_row_scale and (scale := _aligned_row_scale(parts)).shape[axis] == parts.shape[axis]:
        piece = _with_row_scale(piece, scale[index])
    return piece


def take_rows(parts: Parts, rows: Tensor) -> Parts:
    """A copy of those rows of a matrix, each with its own scales."""
    format, scales, row_scales = parts.format, parts.scales, parts.row_scales
    if format.reach == "block":
        scales = scales.index_select(0, rows // format.block_rows if format.block_rows > 1 else rows)
    taken = Parts(by_row_format(format), (rows.shape[0], parts.shape[1]), parts.codes.index_select(0, rows), scales)
    return taken if row_scales is None else taken.with_row_scales(row_scales.index_select(0, rows))


def regrouped(parts: Parts, leading: Sequence[int]) -> Parts:
    """The same rows under other leading dimensions."""
    by_row = scaled_by_row(parts).map(lambda part: part.reshape(*leading, part.shape[-1]))
    return by_row._replace(shape=(*leading, parts.shape[-1]))


def has_exact_columns(format: Format, start: int, stop: int) -> bool:
    """Whether those columns start a block, or lie within one."""
    size = format.block_cols
    return start % size == 0 or stop <= (start // size + 1) * size


def _cut_columns(parts: Parts, start: int, stop: int, step: int) -> Parts:
    format, bits = parts.format, parts.format.element.bits
    piece = parts._replace(shape=(*parts.shape[:-1], len(range(start, stop, step))))
    if format.reach == "block":
        size = format.block_cols
        first, count = start // size, ceil_div(stop - start, size)
        if step != 1 or not has_exact_columns(format, start, stop):
            raise UnsupportedError(
                f"{format.name} has a scale for every {size} columns, so columns {start}:{stop}:{step} have no exact "
                f"form: take adjacent columns that start at a multiple of {size}, or lie within one block"
            )
        piece = piece._replace(scales=parts.scales[..., first : first + count])
    if bits == 8:
        return piece._replace(codes=parts.codes[..., start:stop:step])
    if _fills_bytes(start, bits) and (_fills_bytes(stop, bits) or stop == parts.shape[-1]):
        return piece._replace(codes=parts.codes[..., packed_bytes(start, bits) : packed_bytes(stop, bits)])
    return piece._replace(codes=pack(unpack(parts.codes, bits)[..., start:stop], bits)).map(Tensor.clone)


def without_axis(parts: Parts, axis: int) -> Parts:
    """Drop a dimension of size one, other than the last."""
    if axis == len(parts.shape) - 2 and parts.format.block_rows > 1:
        parts = parts._replace(format=by_row_format(parts.format))
    return _reshaped(parts, (*parts.shape[:axis], *parts.shape[axis + 1 :]), lambda part: part.squeeze(axis))


def with_axis(parts: Parts, axis: int) -> Parts:
    """Add a dimension of size one, before the last."""
    if axis == len(parts.shape) - 1 and parts.format.block_rows > 1:
        parts = scaled_by_row(parts).map(Tensor.clone)
    return _reshaped(parts, (*parts.shape[:axis], 1, *parts.shape[axis:]), lambda part: part.unsqueeze(axis))


def _reshaped(parts: Parts, shape: tuple[int, ...], reshape: Callable[[Tensor], Tensor]) -> Parts:
    result = parts._replace(shape=shape, codes=reshape(parts.codes))
    if parts.format.reach == "block":
        result = result._replace(scales=reshape(parts.scales))
    return _with_row_scale(result, reshape(_aligned_row_scale(parts))) if parts.format.has_row_scale else result


def join(pieces: Sequence[Parts], axis: int) -> Parts:
    """Concatenate pieces that agree in every other dimension. Comparing their scales waits for the device."""
    pieces = _in_one_format([piece for piece in pieces if piece.shape[axis]] or pieces[:1])
    first = pieces[0]
    shape = (*first.shape[:axis], sum(piece.shape[axis] for piece in pieces), *first.shape[axis + 1 :])
    if axis == len(shape) - 1:
        return _join_columns(pieces, shape)
    if axis == len(shape) - 2 and any(piece.shape[axis] % first.format.block_rows for piece in pieces[:-1]):
        pieces = [scaled_by_row(piece) for piece in pieces]
    joined = pieces[0]._replace(shape=shape, codes=torch.cat([piece.codes for piece in pieces], axis))
    if joined.format.reach == "block":
        joined = joined._replace(scales=torch.cat([piece.scales for piece in pieces], axis))
    if not joined.format.has_row_scale:
        return joined
    scales = [_aligned_row_scale(piece) for piece in pieces]
    if joined.format.reach != "row" and all(scale.shape[axis] == 1 for scale in scales) and _known_equal(scales):
        return _with_row_scale(joined, scales[0].clone())
    extent = torch.broadcast_shapes(*(scale.narrow(axis, 0, min(1, scale.shape[axis])).shape for scale in scales))
    spread = [
        scale.expand(*extent[:axis], piece.shape[axis], *extent[axis + 1 :])
        for scale, piece in zip(scales, pieces, strict=True)
    ]
    joined = _with_row_scale(joined, torch.cat(spread, axis))
    return scaled_by_row(joined) if axis == len(shape) - 2 or joined.format.reach == "row" else joined


def _join_columns(pieces: Sequence[Parts], shape: tuple[int, ...]) -> Parts:
    first, bits = pieces[0], pieces[0].format.element.bits
    if first.format.has_row_scale and not _known_equal([_aligned_row_scale(piece) for piece in pieces]):
        if first.format.has_global_scale:
            raise UnsupportedError(
                "nvfp4 tensors can be joined along their blocks only if their global scales are equal"
            )
        return _join_columns([_scaled_by_block(piece) for piece in pieces], shape)
    if all(_fills_bytes(piece.shape[-1], bits) for piece in pieces[:-1]):
        codes = torch.cat([piece.codes for piece in pieces], -1)
    else:
        codes = pack(torch.cat([unpack(piece.codes, bits)[..., : piece.shape[-1]] for piece in pieces], -1), bits)
    scales = _join_block_scales(pieces) if first.format.reach == "block" else first.scales.clone()
    return Parts(first.format, shape, codes, scales, None if first.global_scale is None else first.global_scale.clone())


def _join_block_scales(pieces: Sequence[Parts]) -> Tensor:
    format = pieces[0].format
    scales, columns = [pieces[0].scales], pieces[0].shape[-1]
    for piece in pieces[1:]:
        room = -columns % format.block_cols
        if room == 0:
            scales.append(piece.scales)
        elif piece.shape[-1] > room or not _known_equal([scales[-1][..., -1:], piece.scales]):
            raise UnsupportedError(
                f"joining at column {columns} would put two scales into one block of {format.name}: every tensor but "
                f"the last needs a multiple of {format.block_cols} columns"
            )
        columns += piece.shape[-1]
    return torch.cat(scales, -1)


def _in_one_format(pieces: Sequence[Parts]) -> Sequence[Parts]:
    formats = dict.fromkeys(piece.format for piece in pieces)
    if len(formats) == 1:
        return pieces
    if len({(format.element, format.scale_type) for format in formats}) > 1:
        names = " and ".join(format.name for format in formats)
        raise ArgumentError(f"cannot join {names}: one of them would have to be rounded again")
    refine = _scaled_by_block if any(format.reach == "block" for format in formats) else scaled_by_row
    return [refine(piece) for piece in pieces]


def _scaled_by_block(parts: Parts) -> Parts:
    """Any FP8 format as 1x128."""
    format = _fp8_variant(parts.format, "1x128")
    return parts._replace(format=format, scales=scaled_by_row(parts).scales.expand(format.scales_shape(parts.shape)))


def _fp8_variant(format: Format, suffix: str) -> Format:
    return FORMATS[f"fp8_{format.element.name}:{suffix}"]


def _aligned_row_scale(parts: Parts) -> Tensor:
    scale = parts.tensors[-1]
    return scale.reshape(aligned_shape(scale, len(parts.shape)))


def _with_row_scale(parts: Parts, aligned: Tensor) -> Parts:
    """Store an aligned scale in its usual shape: [] for a tensor, [E] for experts, [..., N, 1] for rows."""
    if parts.format.reach != "row" and (aligned.ndim < 2 or aligned.shape[-2] == 1):
        while aligned.ndim and aligned.shape[-1] == 1:
            aligned = aligned.squeeze(-1)
    return parts.with_row_scales(aligned)


def _known_equal(scales: Sequence[Tensor]) -> bool:
    """Meta and traced tensors have no values to compare."""
    first = scales[0]
    others = [scale for scale in scales if scale is not first]
    if others and (first.is_meta or is_fake(first)):
        return False
    return all(((scale == first) | (scale.isnan() & first.isnan())).all() for scale in others)


def _fills_bytes(count: int, bits: int) -> bool:
    return count * bits % 8 == 0
