from narrowcast.formats.layouts import to_canonical
from narrowcast.kernels.contract.specs.unpack import UnpackCall


def run(call: UnpackCall) -> None:
    call.out = to_canonical(call.source)
