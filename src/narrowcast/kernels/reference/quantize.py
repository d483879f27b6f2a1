from narrowcast.formats import codec
from narrowcast.kernels.calls import QuantizeCall


def run(call: QuantizeCall) -> None:
    codec.quantize_into(call.out, call.x, call.is_static, call.rule)
