"""The block Hadamard transform, which spreads a block's largest values over all of it before they are rounded.

Each block is multiplied by Sylvester's matrix over the root of its size. That is orthogonal and its own inverse, so a
product of two operands that were both rotated is unchanged.
"""

import torch
from torch import Tensor

from narrowcast.errors import ArgumentError, ArgumentTypeError


def check_size(size: int, length: int) -> None:
    if not isinstance(size, int) or isinstance(size, bool):
        raise ArgumentTypeError(f"hadamard is the size of a block, such as 16, not {type(size).__name__}")
    if size < 2 or size & (size - 1) or length % size:
        raise ArgumentError(f"hadamard must be a power of two from 2 on that divides the length {length}, not {size}")


def butterflies(x: Tensor, size: int) -> Tensor:
    """Blocks along the last dimension times the matrix of ones. Kernels add in this order, nearest pairs first."""
    for stage in range(size.bit_length() - 1):
        low, high = x.unflatten(-1, (-1, 2, 1 << stage)).unbind(-2)
        x = torch.stack((low + high, low - high), -2).flatten(-3)
    return x


def rotated(x: Tensor, size: int) -> Tensor:
    """Computed in float32 and rounded once."""
    return butterflies(x.float(), size).mul_(size**-0.5).to(x.dtype)
