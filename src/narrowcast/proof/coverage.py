"""Requests that between them reach every table entry, defect, element type, kind of scale and input type."""

import torch

from narrowcast.kernels.calls import MAX_ROW_IN_REGISTERS, Norm, Variant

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
    Variant("quantize", ("bf16", "nvfp4"), swizzle=True),
    Variant("quantize", ("fp32", "mxfp6_e3m2"), rule="mse"),
    Variant("quantize", ("fp16", "fp8_e5m2fnuz:128x128"), by_columns=True),
    Variant("quantize_both", ("bf16", "mxfp8"), by_columns=True),
    Variant("silu_mul_quantize", ("bf16", "fp8_e5m2:tensor"), is_static=True),
    Variant("rms_norm_quantize", ("bf16", "fp8_e4m3:row"), k=MAX_ROW_IN_REGISTERS, norm=Norm(torch.bfloat16, True)),
    Variant("dequantize", ("nvfp4", "bf16")),
    Variant("dequantize", ("mxfp8", "fp32")),
    Variant("dequantize", ("fp8_e5m2fnuz:row", "fp16")),
)
