"""What torch's own functions do with a QTensor. Any other raises, rather than expand it unasked."""

import warnings
from typing import NoReturn

import torch
from torch import Tensor

from narrowcast.compat.torch_internals import is_called_by_a_stager, without_torch_function
from narrowcast.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from narrowcast.formats.catalog import PLAIN_FORMATS
from narrowcast.formats.layouts import in_layout
from narrowcast.formats.surgery import by_row_format, rows_share_scales, scaled_like
from narrowcast.targets import target_of
from narrowcast.tensor import QTensor, canonical_parts, handles, replace_storage, stored_parts, view_of, wrap

aten = torch.ops.aten


@handles(aten.detach.default, aten.alias.default)
def _alias(q: QTensor) -> QTensor:
    return view_of(q)


@handles(aten.clone.default)
def _clone(q: QTensor, memory_format: object = None) -> QTensor:
    return wrap(stored_parts(q).map(Tensor.clone), q._block_dim, q.dtype)


@handles(aten.empty_like.default)
def _empty_like(
    q: QTensor, *, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: object
) -> QTensor:
    parts = canonical_parts(q).map(lambda part: torch.empty_like(part, device=device))
    return wrap(parts, q._block_dim, dtype or q.dtype)


@handles(aten.zeros_like.default)
def _zeros_like(
    q: QTensor, *, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: object
) -> Tensor:
    if dtype not in (None, q.dtype):
        return torch.zeros(q.shape, dtype=dtype, device=device or q.device)
    parts = canonical_parts(q).map(lambda part: torch.ones_like(part, device=device))
    return wrap(parts._replace(codes=parts.codes.zero_()), q._block_dim, q.dtype)


@handles(aten._to_copy.default)
def _to_copy(
    q: QTensor,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    non_blocking: bool = False,
    **_: object,
) -> QTensor:
    """A new dtype changes only what the tensor says it stands for."""
    if dtype is not None and dtype not in PLAIN_FORMATS:
        raise UnsupportedError(f"a QTensor stands for bfloat16, float16 or float32; for {dtype}, dequantize it first")
    device = q.device if device is None else torch.device(device)
    same_chip = target_of(device).name == target_of(q.device).name
    parts = stored_parts(q) if same_chip else canonical_parts(q)
    moved = parts.map(lambda part: part.to(device, non_blocking=non_blocking, copy=True))
    return wrap(moved, q._block_dim, dtype or q.dtype)


@handles(aten.copy_.default)
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Writes in place, so that a captured CUDA graph sees the new values."""
    if not isinstance(target, QTensor):
        assert isinstance(source, QTensor)
        return target.copy_(source.dequantize(torch.float32), non_blocking)
    if not isinstance(source, QTensor):
        raise UnsupportedError(f"copying plain values into {target} would round them; quantize them first")
    if target._read_only and (target._is_view() or target.is_inference()):
        raise UnsupportedError(
            f"{target} is a slice that cannot be written without changing its neighbours or missing its source; "
            "clone() it, or build the whole with torch.cat"
        )
    old, new = stored_parts(target), stored_parts(source)
    is_alike = (by_row_format(old.format), target.shape, target.block_dim) == (
        by_row_format(new.format),
        source.shape,
        source.block_dim,
    )
    if is_alike and (old.format, rows_share_scales(old)) != (new.format, rows_share_scales(new)):
        new = scaled_like(canonical_parts(source), old) or new
    if not is_alike or old.format != new.format:
        raise ArgumentError(f"cannot copy {source} into {target}")
    new = in_layout(new.map(lambda part: part.to(target.device)), old.layout)
    pairs = list(zip(old.tensors, new.tensors, strict=False))
    fits = new.layout == old.layout and all(a.squeeze().shape == b.squeeze().shape for a, b in pairs)
    if fits and not target._read_only:
        for part, values in pairs:
            part.copy_(values if values.shape == part.shape else values.reshape(part.shape))
    else:
        warnings.warn(f"the new values of {target} need other storage: capture CUDA graphs again", stacklevel=2)
        replace_storage(target, new.map(Tensor.clone))
    return target


@handles(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(q: QTensor, value: Tensor) -> None:
    """torch's own would take the new shape and type, and keep the old parts."""
    if type(value) is not QTensor:
        raise UnsupportedError(f"the data of {q} can only be another QTensor; assign a new Parameter instead")
    with without_torch_function():
        q.data = value
    replace_storage(q, stored_parts(value))
    q._block_dim, q._read_only = value._block_dim, value._read_only


@handles(aten.add_.Tensor, aten.sub_.Tensor)
def _add_in_place(target: Tensor, other: Tensor, alpha: float = 1) -> NoReturn:
    """PEFT's own merge ends up here."""
    raise UnsupportedError(
        "adding in place does not take a QTensor, whose rounding could lose the change unseen; "
        "call .dequantize() first, or narrowcast.merge_lora to merge an adapter"
    )


@handles(aten._pin_memory.default)
def _pin_memory(q: QTensor, device: torch.device | None = None) -> QTensor:
    return wrap(stored_parts(q).map(Tensor.pin_memory), q._block_dim, q.dtype)


@handles(aten.is_pinned.default)
def _is_pinned(q: QTensor, device: torch.device | None = None) -> bool:
    return q._codes.is_pinned()


@handles(Tensor.data_ptr)
def _data_ptr(q: QTensor) -> int:
    """accelerate tells tied weights by their address, so it must not get torch's own answer, which is always 0.

    By that very 0, `async_save` knows a tensor that is made of others. It would crash, or save dense values.
    """
    return 0 if is_called_by_a_stager() else q._codes.data_ptr()


@handles(Tensor.share_memory_)
def _share_memory(q: QTensor) -> QTensor:
    stored_parts(q).map(Tensor.share_memory_)
    return q


@handles(Tensor.storage)
def _storage(q: QTensor) -> NoReturn:
    """safetensors, and so save_pretrained, end up here. They would swallow a NotImplementedError."""
    raise ArgumentTypeError(
        f"{q} has no single storage for safetensors or save_pretrained to write; "
        "save it with torch.save, or its model with narrowcast.save(model, path)"
    )


@handles(aten.t.default)
def _t(q: QTensor) -> QTensor:
    return _transpose(q, 0, -1)


@handles(aten.transpose.int)
def _transpose(q: QTensor, first: int, second: int) -> QTensor:
    """Free where the parts stay as they are: when the block dimension swaps with a neighbour."""
    pair = {first % q.ndim - q.ndim, second % q.ndim - q.ndim}
    if len(pair) == 1:
        return view_of(q)
    if q._block_dim not in pair or max(pair) - min(pair) != 1:
        raise UnsupportedError(f"only the block dimension of {q} and a neighbour can be swapped")
    return view_of(q, block_dim=sum(pair) - q._block_dim)


@handles(aten.permute.default)
def _permute(q: QTensor, order: list[int]) -> QTensor:
    moved = [at for at, dim in enumerate(order) if dim % q.ndim != at] or [0, 0]
    if len(moved) != 2:
        raise UnsupportedError(f"only the block dimension of {q} and a neighbour can be swapped")
    return _transpose(q, *moved)
