"""LoRA on quantized experts. PEFT adds an adapter to their stacked weight, and we keep that sum unevaluated."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from narrowcast.errors import UnsupportedError
from narrowcast.tensor import QTensor, handles


class AdaptedWeight:
    """`base + left @ right`, which only `QuantizedExperts` can multiply by."""

    def __init__(self, base: QTensor, left: Tensor, right: Tensor) -> None:
        self.base, self.left, self.right = base, left, right

    @property
    def shape(self) -> torch.Size:
        return self.base.shape

    def change(self, rows: Tensor, experts: Tensor, is_transposed: bool) -> Tensor:
        """What the adapter adds to each row's product with its expert.

        Every row meets every expert's factors, and a mask keeps its own. At LoRA's ranks that is two plain
        matmuls, with no copy of the factors for each row and no wait for the GPU.
        """
        down, up = (self.left.mT, self.right) if is_transposed else (self.right, self.left.mT)  # [E, rank, K or N]
        owners = torch.arange(len(down), device=rows.device).repeat_interleave(down.shape[1])
        narrow = torch.where(experts[:, None] == owners, rows @ down.flatten(0, 1).T, 0)
        return narrow @ up.flatten(0, 1)


@contextlib.contextmanager
def with_adapters(wrapper: Any, method: str, adapters: list[str]) -> Iterator[None]:
    """Stands in for the method with which PEFT parametrizes a weight for one call.

    That makes a new class and swaps the weight each time, which is slow, and which `torch.compile` cannot follow.
    """
    layer, name = wrapper.get_base_layer(), wrapper.parameter_name
    packed, adapters = layer._parameters.get(name), [each for each in adapters if each in wrapper.lora_A]
    if not (adapters and isinstance(packed, QTensor) and packed.ndim == 3):
        with getattr(type(wrapper), method)(wrapper, adapters):
            yield
        return
    factors = [wrapper.get_delta_factors(each) for each in adapters]
    lefts, rights = [each * scaling for each, _, scaling in factors], [each for _, each, _ in factors]
    joined = (lefts[0], rights[0]) if len(factors) == 1 else (torch.cat(lefts, 2), torch.cat(rights, 1))
    layer.__dict__[name] = AdaptedWeight(packed, *joined)
    try:
        yield
    finally:
        del layer.__dict__[name]


class _AsTensor(Tensor, AdaptedWeight):
    """What PEFT's own method gets, in a model that was pickled without the stand-in."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise UnsupportedError(f"{func} does not take the baddbmm of a QTensor; call .dequantize() on that first")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.base} plus a product of rank {self.left.shape[-1]}"


@handles(torch.baddbmm)
def _baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if not isinstance(input, QTensor) or beta != 1:
        raise UnsupportedError("baddbmm takes a QTensor only as the sum's first term; call .dequantize() first")
    adapted = Tensor._make_wrapper_subclass(_AsTensor, input.shape, dtype=input.dtype, device=input.device)
    AdaptedWeight.__init__(adapted, input, batch1 * alpha, batch2)
    return adapted
