import torch.nn.functional as F

from narrowcast.kernels.contract.specs.plain_linear import PlainCall


def run(call: PlainCall) -> None:
    call.out.copy_(F.linear(call.x.to(call.out.dtype), call.weight.to(call.out.dtype), call.bias))
