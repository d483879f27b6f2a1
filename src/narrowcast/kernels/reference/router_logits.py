import torch.nn.functional as F

from narrowcast.kernels.contract.step_calls import RouterCall


def run(call: RouterCall) -> None:
    call.out.copy_(F.linear(call.x, call.weight, call.bias))
