"""QTensor: a quantized tensor that torch can move, save and compile like any other."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor

from narrowcast.compat.torch_internals import Op, local_tensor, make_wrapper_subclass, without_torch_function
from narrowcast.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from narrowcast.formats import fnuz, gathering
from narrowcast.formats.catalog import FORMATS, PLAIN_FORMATS, get_format
from narrowcast.formats.layouts import to_canonical
from narrowcast.formats.layouts.word_order import WORD_ORDER
from narrowcast.formats.parts import CANONICAL, SWIZZLED, Parts
from narrowcast.formats.swizzle import swizzle_scales
from narrowcast.formats.validation import checked_parts

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Handler = Callable[..., Any]
HandlerT = TypeVar("HandlerT", bound=Handler)


class QTensor(Tensor):
    """Packed codes and their scales. `shape` and `dtype` are those of the values they stand for.

    Make one with `narrowcast.quantize` or `QTensor.from_parts`. The parts are laid out as for
    `x.movedim(block_dim, -1)`, so blocks always run along their last dimension.
    """

    # What torch functions and ATen ops (or their names) do with a QTensor; narrowcast.overrides fills them.
    _function_handlers: ClassVar[dict[object, Handler]] = {}
    _handlers: ClassVar[dict[object, Handler]] = {}

    _codes: Tensor
    _scales: Tensor
    _global_scale: Tensor | None
    _format: str
    _layout: str
    _block_dim: int
    _summary: str | None = None  # all of it but addresses and values, once `linear` has needed that
    _read_only = False  # a slice whose scales also serve values outside it, or that had to be copied

    @staticmethod
    def __new__(
        cls: type["QTensor"],
        codes: Tensor,
        scales: Tensor,
        global_scale: Tensor | None,
        format: str,
        layout: str,
        block_dim: int,
        shape: Sequence[int],
        dtype: torch.dtype,
    ) -> "QTensor":
        self = make_wrapper_subclass(cls, shape, dtype=dtype, device=codes.device)
        self._codes, self._scales, self._global_scale = codes, scales, global_scale
        self._format, self._layout, self._block_dim = format, layout, block_dim
        return self

    def __init__(self, *args: object) -> None:
        pass

    @staticmethod
    def from_parts(
        format: str,
        codes: Tensor,
        scales: Tensor,
        global_scale: Tensor | float | None = None,
        *,
        shape: Sequence[int] | None = None,
        dim: int = -1,
        dtype: torch.dtype = torch.bfloat16,
    ) -> "QTensor":
        """Wrap canonical parts without copying them. `shape` is needed only if the last byte is part padding."""
        check_plain_dtype("dtype", dtype)
        stored_shape = None if shape is None else move_last(tuple(shape), block_dim_of(dim, len(shape)))
        parts = checked_parts(get_format(format), codes, scales, global_scale, stored_shape)
        return wrap(parts, block_dim_of(dim, len(parts.shape)), dtype)

    @property
    def format(self) -> str:
        return self._format

    @property
    def block_dim(self) -> int:
        """The dimension that blocks run along, counted from the end."""
        return self._block_dim

    @property
    def codes(self) -> Tensor:
        return self._codes if self._layout == SWIZZLED else canonical_parts(self).codes

    @property
    def scales(self) -> Tensor:
        return canonical_parts(self).scales.view(FORMATS[self._format].scale_dtype)

    @property
    def swizzled_scales(self) -> Tensor:
        """`swizzle_scales(self.scales)`; with no copy if this tensor was quantized with `swizzle=True`."""
        if self._layout == SWIZZLED:
            return self._scales.view(FORMATS[self._format].scale_dtype)
        return swizzle_scales(self.scales)

    @property
    def global_scale(self) -> Tensor | None:
        return self._global_scale if FORMATS[self._format].has_global_scale else None

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """Bytes of the canonical codes and scales."""
        parts = stored_parts(self)
        if parts.layout in (CANONICAL, WORD_ORDER):  # the others are padded
            return parts.nbytes
        counts = (
            torch.Size(shape(parts.shape)).numel() for shape in (parts.format.codes_shape, parts.format.scales_shape)
        )
        return sum(counts) + (0 if self.global_scale is None else self.global_scale.nbytes)

    def element_size(self) -> int:
        """Bytes a value, scales included: a fraction. Code that multiplies it by `numel()` finds `nbytes`."""
        return _BytesAValue(self.nbytes / max(1, self.numel()))  # type: ignore[return-value]

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values, computed in float32 and rounded once to `dtype` (by default this tensor's)."""
        if dtype == torch.float64:
            return self.dequantize(torch.float32).double()
        check_plain_dtype("dtype", dtype or self.dtype)
        shape = move_last(tuple(self.shape), self._block_dim)
        values: Tensor = torch.ops.narrowcast.dequantize(
            self._codes, self._scales, self._global_scale, self._format, self._layout, shape, dtype or self.dtype
        )
        return values if self._block_dim == -1 else values.movedim(-1, self._block_dim)

    def to_fnuz(self) -> "QTensor":
        """The same values in the FNUZ type that gfx942 multiplies. For the fp8_ formats."""
        return wrap(fnuz.to_fnuz(canonical_parts(self)), self._block_dim, self.dtype)

    def fsdp_pre_all_gather(
        self, mesh: "DeviceMesh", outer_size: torch.Size, outer_stride: object, module: object, mp_policy: object
    ) -> tuple[tuple[Tensor, ...], bool]:
        """FSDP2 calls this on a shard, for the plain tensors to gather."""
        if self.shape[1:] != outer_size[1:] or self._block_dim == -self.ndim:
            raise UnsupportedError(f"FSDP can shard a QTensor only along dim 0, and not along its blocks as in {self}")
        return gathering.to_send(canonical_parts(self), outer_size[0], mesh.size())

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor, ...], are_parts: bool, param_dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple["QTensor", list[Tensor]] | None:
        """And this for the whole. From the second time on, the whole is `out`, whose memory it has allocated again."""
        parts = gathering.received(gathered, stored_parts(self), are_parts)
        if out is None:
            return wrap(parts, self._block_dim, param_dtype), parts.tensors
        if not are_parts:  # otherwise they were gathered straight into it
            whole = cast(QTensor, local_tensor(out))
            for target, values in zip(stored_parts(whole).tensors, parts.tensors, strict=True):
                target.data.copy_(values.flatten()[: target.numel()].view_as(target))  # without the padding
        return None

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"QTensor({self._format}, shape={tuple(self.shape)}, dim={self._block_dim}, "
            f"dtype={self.dtype}, device={self.device})"
        )

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        parts = canonical_parts(self)
        tensors = (parts.codes, parts.scales, parts.global_scale)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return rebuild_v1, (self._format, *tensors, tuple(self.shape), self._block_dim, self.dtype, is_parameter)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[object, ...]]:
        names = ["_codes", "_scales"] + ([] if self._global_scale is None else ["_global_scale"])
        return names, (self._format, self._layout, self._block_dim, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, size: Sequence[int], stride: object) -> "QTensor":
        format, layout, block_dim, dtype = context
        tensors = (inner["_codes"], inner["_scales"], inner.get("_global_scale"))
        return QTensor(*tensors, format, layout, block_dim, size, dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func in cls._function_handlers:
            return cls._function_handlers[func](*args, **(kwargs or {}))
        with without_torch_function():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if handler := cls._handlers.get(func) or cls._handlers.get(func.name()):
            return handler(*args, **(kwargs or {}))
        # Inference mode hands us composite ops whole.
        result = func.decompose(*args, **(kwargs or {}))
        if result is NotImplemented:
            raise UnsupportedError(
                f"{func} does not take a QTensor; call .dequantize() first, or skip this layer in quantize_model"
            )
        return result


class _BytesAValue(float):
    """Its product with a count of values is a whole number of bytes."""

    def __mul__(self, other: float) -> float:
        product = float(self) * other
        return round(product) if isinstance(other, int) else product

    __rmul__ = __mul__


def rebuild_v1(
    format: str,
    codes: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    shape: tuple[int, ...],
    dim: int,
    dtype: torch.dtype,
    is_parameter: bool,
) -> Tensor:
    """Files written by torch.save name this function: its module, name and arguments must never change."""
    q = QTensor.from_parts(format, codes, scales, global_scale, shape=shape, dim=dim, dtype=dtype)
    return torch.nn.Parameter(q, requires_grad=False) if is_parameter else q


torch.serialization.add_safe_globals([rebuild_v1])


def handles(*functions: object) -> Callable[[HandlerT], HandlerT]:
    """Make the decorated function what these ATen ops or torch functions do with a QTensor."""

    def add(handler: HandlerT) -> HandlerT:
        for function in functions:
            is_aten = isinstance(function, Op)
            (QTensor._handlers if is_aten else QTensor._function_handlers)[function] = handler
        return handler

    return add


def view_of(q: QTensor, parts: Parts | None = None, block_dim: int | None = None, read_only: bool = False) -> QTensor:
    """The result of a view op on `q`; by default with the same parts."""
    # A view of a normal tensor must be normal, and a view of an inference tensor must not be.
    with torch.inference_mode(q.is_inference()):
        view = wrap((parts or stored_parts(q)).map(Tensor.detach), block_dim or q._block_dim, q.dtype)
    if read_only or q._read_only:
        view._read_only = True
    return view


def wrap(parts: Parts, block_dim: int, dtype: torch.dtype) -> QTensor:
    at = len(parts.shape) + block_dim
    shape = (*parts.shape[:at], parts.shape[-1], *parts.shape[at:-1])
    tensors = (parts.codes, parts.scales, parts.global_scale)
    return QTensor(*tensors, parts.format.name, parts.layout, block_dim, shape, dtype)


def stored_parts(q: QTensor) -> Parts:
    shape = move_last(tuple(q.shape), q._block_dim)
    return Parts(FORMATS[q._format], shape, q._codes, q._scales, q._global_scale, q._layout)


def canonical_parts(q: QTensor) -> Parts:
    return to_canonical(stored_parts(q))


def replace_storage(q: QTensor, parts: Parts) -> None:
    """Swap in parts of the same shape, so that everything holding `q` sees them."""
    q._codes, q._scales, q._global_scale, q._layout = parts.codes, parts.scales, parts.global_scale, parts.layout
    q._format, q._read_only, q._summary = parts.format.name, False, None


def move_last(shape: tuple[int, ...], dim: int) -> tuple[int, ...]:
    at = len(shape) + dim
    return (*shape[:at], *shape[at + 1 :], shape[at])


def block_dim_of(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise ArgumentError(f"dim {dim} is out of range for a tensor of {rank} dimensions")
    return dim % rank - rank


def check_plain_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in PLAIN_FORMATS:
        raise ArgumentTypeError(f"{name} must be bfloat16, float16 or float32, not {dtype}")
