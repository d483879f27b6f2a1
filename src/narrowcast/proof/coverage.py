"""Requests that between them reach every table entry, defect, element type, kind of scale and input type."""

from narrowcast.kernels.calls import Variant

_LINEAR = [
    ("bf16", "nvfp4"),
    ("fp16", "mxfp4"),
    ("bf16", "mxfp8"),
    ("fp32", "mxfp6_e2m3"),
    ("fp16", "fp8_e4m3:row"),
    ("bf16", "fp8_e5m2fnuz:128x128"),
    ("fp8_e4m3:1x128", "fp8_e4m3:128x128"),
    ("fp8_e4m3:tensor", "fp8_e5m2:tensor"),
    ("fp8_e4m3fnuz:row", "fp8_e4m3fnuz:row"),
    ("fp8_e5m2fnuz:tensor", "fp8_e4m3fnuz:tensor"),
    ("mxfp8_e5m2", "mxfp8"),
    ("mxfp4", "mxfp4"),
    ("mxfp8", "mxfp4"),
    ("mxfp6_e3m2", "mxfp6_e3m2"),
    ("nvfp4", "nvfp4"),
]

COVERING = (
    *(Variant("linear", pair) for pair in _LINEAR),
    Variant("quantize", ("bf16", "nvfp4")),
    Variant("dequantize", ("nvfp4", "bf16")),
)
