"""What torch's distributed code gets when it flattens a QTensor, whose values cannot be put in one row."""

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from narrowcast.compat.torch_internals import Op, make_wrapper_subclass, no_torch_function
from narrowcast.errors import UnsupportedError
from narrowcast.tensor import Handler


class Flattened(Tensor):
    """Stands for the values of its `pieces` in a row. It can only be joined, broadcast and taken apart again.

    DistributedDataParallel does that to a model's parameters. FSDP2 flattens every shard, and never reads the result.
    """

    __torch_function__ = no_torch_function  # type: ignore[assignment]
    handlers: ClassVar[dict[str, Handler]] = {}  # by the op's name
    pieces: list[Tensor]

    @staticmethod
    def __new__(cls: type["Flattened"], pieces: list[Tensor]) -> "Flattened":
        first, size = pieces[0], sum(piece.numel() for piece in pieces)
        with torch.inference_mode(first.is_inference()):
            self = make_wrapper_subclass(cls, (size,), dtype=first.dtype, device=first.device)
        self.pieces = pieces
        return self

    def __init__(self, pieces: list[Tensor]) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"a flattened QTensor of {self.numel()} values, which cannot be read"

    @classmethod
    def __torch_dispatch__(cls, func: Op, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func.name() in cls.handlers and (result := cls.handlers[func.name()](*args, **kwargs or {})) is not None:
            return result
        raise UnsupportedError(f"{func} does not take a flattened QTensor; call .dequantize() before flattening")


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Flattened:
    return Flattened([piece for each in tensors for piece in (each.pieces if isinstance(each, Flattened) else [each])])


def _slice(flat: Flattened, dim: int, start: int, end: int, step: int = 1) -> Flattened | None:
    bounds = itertools.pairwise([0, *itertools.accumulate(piece.numel() for piece in flat.pieces)])
    piece = dict(zip(bounds, flat.pieces, strict=True)).get((start, end))
    return None if piece is None or step != 1 else Flattened([piece])


def _view(flat: Flattened, size: Sequence[int]) -> Tensor | None:
    return flat.pieces[0].view(size) if len(flat.pieces) == 1 else None


Flattened.handlers.update({"aten::cat": _cat, "aten::slice.Tensor": _slice, "aten::view": _view})
