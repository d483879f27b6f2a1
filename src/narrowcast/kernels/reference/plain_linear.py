import torch.nn.functional as F

from narrowcast.kernels.contract.specs.routing import RouterCall


def run(call: RouterCall) -> None:
    call.out.copy_(F.linear(call.x, call.weight, call.bias))
