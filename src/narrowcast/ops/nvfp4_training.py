"""The casts of NVIDIA's recipe for training in NVFP4 (arXiv 2509.25149), in plain PyTorch for the compiler to fuse.

Each returns the codes, block scales and global scale of an ordinary NVFP4 tensor with blocks along its last dimension.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.formats import scale_rules
from narrowcast.formats.elements import E2M1, E4M3, decode, encode
from narrowcast.formats.packing import pack, split_blocks
from narrowcast.ops.hadamard import hadamard

Nvfp4 = tuple[Tensor, Tensor, Tensor]

_BLOCK = 16
_LARGEST_SCALE_CODE = 0x7E
_SIGNS = (1, -1, -1, 1, 1, 1, -1, 1, -1, -1, -1, 1, -1, 1, 1, 1)  # drawn once, and the same for both operands


def in_square_blocks(weight: Tensor) -> Nvfp4:
    """One scale for 16 x 16 values, so that the cast of the transposed weight holds the same values."""
    blocks = split_blocks(weight.float(), _BLOCK)
    amax = split_blocks(blocks.abs().amax(-1).mT, _BLOCK).amax(-1).mT
    global_scale = _global_scale(amax)
    scales = scale_rules.nvfp4_block_scale(amax, global_scale).repeat_interleave(_BLOCK, -2)[..., : weight.shape[-2], :]
    return (
        _packed(blocks / (decode(scales, E4M3) * global_scale).unsqueeze(-1), weight),
        scales.contiguous(),
        global_scale,
    )


def stochastically(gradient: Tensor) -> Nvfp4:
    """Each value goes up or down with the chances that keep its mean, drawn from torch's generator."""
    blocks = split_blocks(gradient.float(), _BLOCK)
    amax = blocks.abs().amax(-1)
    global_scale = _global_scale(amax)
    scales = scale_rules.nvfp4_block_scale(amax, global_scale)
    would_clip = (decode(scales, E4M3) * global_scale * E2M1.max < amax) & (scales < _LARGEST_SCALE_CODE)
    scales = scales + would_clip.to(torch.uint8)  # clipping would be a bias
    scaled = blocks / (decode(scales, E4M3) * global_scale).unsqueeze(-1)
    sizes = scaled.abs()
    steps = torch.where(sizes < 2, 0.5, torch.where(sizes < 4, 1.0, 2.0))  # between e2m1's values
    rounded = (sizes / steps + torch.rand_like(sizes)).floor() * steps
    return _packed(rounded.copysign(scaled), gradient), scales.contiguous(), global_scale


def rotated_columns(x: Tensor) -> Tensor:
    """x.T with each 16 tokens mixed, which spreads an outlier out. The product of two such is as it was."""
    columns = F.pad(x.T, (0, -x.shape[0] % _BLOCK))
    signed = columns.unflatten(-1, (-1, _BLOCK)) * columns.new_tensor(_SIGNS)
    return hadamard(signed.flatten(-2), _BLOCK)


def _global_scale(amax: Tensor) -> Tensor:
    """A NaN or an infinity spoils it, and so the whole result, as a gradient scaler needs."""
    return scale_rules.nvfp4_global_scale(amax.amax() if amax.numel() else amax.new_zeros(()))


def _packed(blocks: Tensor, like: Tensor) -> Tensor:
    return pack(encode(blocks.flatten(-2)[..., : like.shape[-1]], E2M1), E2M1.bits).contiguous()
