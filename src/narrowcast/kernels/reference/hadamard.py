from narrowcast.formats.hadamard import rotated
from narrowcast.kernels.contract.specs.hadamard import HadamardCall


def run(call: HadamardCall) -> None:
    call.out.copy_(rotated(call.x, call.x.shape[1]))
