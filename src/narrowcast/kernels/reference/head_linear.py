"""Each head times its own rows of the dequantized weight, in float32."""

import torch

from narrowcast.formats import codec
from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.specs.head_linear import HeadCall


def run(call: HeadCall) -> None:
    x, variant = call.x, call.variant
    weight = codec.dequantize(call.weight, x.dtype) if isinstance(call.weight, Parts) else call.weight
    keys, values = weight.float().unflatten(0, (variant.heads, -1)).tensor_split([variant.key_rows], 1)
    call.out.copy_(torch.einsum("thi,hio->tho", x.float(), keys if call.role == "keys" else values.mT))
