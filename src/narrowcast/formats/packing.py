"""Codes to bytes and back: FP4 low nibble first, FP6 four codes in three little-endian bytes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.formats.elements import Element, decode


def split_blocks(x: Tensor, size: int) -> Tensor:
    """[..., K] to [..., blocks, size], with zeros after a partial last block."""
    if x.shape[-1] % size:
        x = F.pad(x, (0, -x.shape[-1] % size))
    return torch.unflatten(x, -1, (x.shape[-1] // size, size))


def pack(codes: Tensor, bits: int) -> Tensor:
    """Pack along the last dimension. Unused bits of the last group are zero."""
    if bits == 8:
        return codes
    if bits == 4:
        low, high = split_blocks(codes, 2).unbind(-1)
        return low | high << 4
    a, b, c, d = split_blocks(codes, 4).unbind(-1)
    return torch.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], -1).flatten(-2)


def unpack(data: Tensor, bits: int) -> Tensor:
    """One code a byte, the last group's padding included."""
    if bits == 8:
        return data
    if bits == 4:
        return torch.stack([data & 0xF, data >> 4], -1).flatten(-2)
    a, b, c = split_blocks(data, 3).unbind(-1)
    return (torch.stack([a, a >> 6 | b << 2, b >> 4 | c << 4, c >> 2], -1) & 0x3F).flatten(-2)


def unpack_values(data: Tensor, element: Element, count: int) -> Tensor:
    """The float32 values of the first `count` codes in each row of packed bytes."""
    every_byte = torch.arange(256, device=data.device).to(torch.uint8)
    if element.bits == 4:
        # A byte's two values move as one int64: this lookup is most of a CPU's time per token.
        table = decode(unpack(every_byte, 4), element).view(torch.int64)
    else:
        table, data = decode(every_byte, element), unpack(data, element.bits)
    values = table.index_select(0, data.flatten().int()).view(torch.float32)
    return values.view(*data.shape[:-1], -1)[..., :count]
