"""LoRA on quantized experts. PEFT adds an adapter to their stacked weight, and we keep that sum unevaluated."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from narrowcast.errors import UnsupportedError
from narrowcast.tensor import QTensor, handles


class AdaptedWeight(Tensor):
    """`base + alpha * left @ right`, which only `QuantizedExperts` can multiply by."""

    base: QTensor
    left: Tensor
    right: Tensor
    alpha: float

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise UnsupportedError(f"{func} does not take the baddbmm of a QTensor; call .dequantize() on that first")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.base} plus a product of rank {self.left.shape[-1]}"

    def change(self, rows: Tensor, experts: Tensor, is_transposed: bool) -> Tensor:
        """What the adapter adds to each row's product with its expert.

        Every row meets every expert's factors, and a mask keeps its own. At LoRA's ranks that is two plain
        matmuls, with no copy of the factors for each row and no wait for the GPU.
        """
        down, up = (self.left.mT, self.right) if is_transposed else (self.right, self.left.mT)  # [E, rank, K or N]
        owners = torch.arange(len(down), device=rows.device).repeat_interleave(down.shape[1])
        narrow = torch.where(experts[:, None] == owners, rows @ down.flatten(0, 1).T, 0)
        return (narrow * self.alpha) @ up.flatten(0, 1)


@handles(torch.baddbmm)
def _baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if not isinstance(input, QTensor) or beta != 1:
        raise UnsupportedError("baddbmm takes a QTensor only as the sum's first term; call .dequantize() first")
    adapted = Tensor._make_wrapper_subclass(AdaptedWeight, input.shape, dtype=input.dtype, device=input.device)
    adapted.base, adapted.left, adapted.right, adapted.alpha = input, batch1, batch2, alpha
    return adapted
