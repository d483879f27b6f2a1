"""Writing to the caches of keys and values in plain PyTorch."""

import torch
from torch import Tensor

from narrowcast.formats import codec, scale_rules
from narrowcast.formats.parts import Parts, empty_parts
from narrowcast.kernels.contract.specs.write_cache import WriteCall
from narrowcast.kernels.contract.step_operands import Norm, Rotary, is_scaled_by_token, token_tensors
from narrowcast.kernels.reference.add_rms_norm import rms_norm


def positioned(x: Tensor, norm: Norm | None, rotary: Rotary | None) -> Tensor:
    """Queries or keys as attention takes them: normed, then rotated."""
    if norm is not None:
        x = rms_norm(x, norm)
    if rotary is None:
        return x
    cos, sin, half = rotary.cos.unsqueeze(1), rotary.sin.unsqueeze(1), rotary.cos.shape[-1]
    first, second, rest = x.split_with_sizes([half, half, x.shape[-1] - 2 * half], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def run(call: WriteCall) -> None:
    new, lengths = call.new, call.lengths.unsqueeze(1)
    batch, _, tokens, _ = new.k.shape
    rows = torch.arange(batch, device=lengths.device).unsqueeze(1)
    # Padding writes its row's first token once more, which needs no look at the lengths.
    positions = (lengths + torch.arange(-tokens, 0, device=lengths.device)).clamp_(min=0)
    taken = None if tokens == 1 else (positions - lengths + tokens).clamp_(max=tokens - 1)
    for cache, x in ((call.keys, positioned(new.k, new.k_norm, new.rotary)), (call.values, new.v)):
        for target, source in [(cache, x)] if isinstance(cache, Tensor) else _packed_pairs(cache, x):
            target[rows, :, positions] = source.transpose(1, 2) if taken is None else source[rows, :, taken]


def _packed_pairs(cache: Parts, x: Tensor) -> list[tuple[Tensor, Tensor]]:
    format, scale = cache.format, None
    if not is_scaled_by_token(cache):
        scale = cache.tensors[-1] if format.has_row_scale else None
    elif format.has_global_scale:
        amax = x.float().abs().nan_to_num_(nan=0.0, posinf=0.0).amax(-1, keepdim=True)
        scale = scale_rules.nvfp4_global_scale(amax)
    packed = empty_parts(format, x, scale)
    codec.quantize_into(packed, x, scale, None)
    return list(zip(token_tensors(cache), packed.tensors, strict=False))
