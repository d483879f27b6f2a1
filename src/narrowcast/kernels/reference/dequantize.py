from narrowcast.formats import codec
from narrowcast.kernels.contract.specs.dequantize import DequantizeCall


def run(call: DequantizeCall) -> None:
    codec.dequantize_into(call.out, call.source)
