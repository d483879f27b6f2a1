"""Requests that together reach every table entry, defect, element type, kind of scale, input type and epilogue."""

from functools import partial

import torch

from narrowcast.kernels.contract.calls import MAX_ROW_IN_REGISTERS, Norm, Variant

_grouped = partial(Variant, "grouped_linear", experts=8)

COVERING = (
    Variant("linear", ("bf16", "nvfp4"), out_dtype=torch.float32),
    _grouped(("fp16", "mxfp4"), epilogue="silu_mul"),
    Variant("linear", ("bf16", "mxfp8"), epilogue="gelu", out_format="mxfp4"),
    Variant("linear", ("fp32", "mxfp6_e2m3")),
    Variant("linear", ("fp16", "fp8_e4m3:row"), epilogue="silu"),
    Variant("linear", ("bf16", "fp8_e5m2fnuz:128x128")),
    _grouped(("fp8_e4m3:1x128", "fp8_e4m3:128x128")),
    Variant("linear", ("fp8_e4m3:tensor", "fp8_e5m2:tensor"), k=4100, fast_accumulation=True),
    Variant("linear", ("fp8_e5m2:row", "fp8_e4m3:row"), epilogue="relu", out_format="fp8_e4m3:tensor"),
    _grouped(("fp8_e4m3fnuz:row", "fp8_e4m3fnuz:row")),
    Variant("linear", ("fp8_e5m2fnuz:tensor", "fp8_e4m3fnuz:tensor")),
    Variant("linear", ("fp8_e4m3:row", "mxfp4")),
    _grouped(("fp8_e4m3:row", "mxfp4"), epilogue="silu_mul"),
    Variant("linear", ("mxfp8_e5m2", "mxfp8"), out_dtype=torch.float32, out_format="mxfp8"),
    _grouped(("mxfp4", "mxfp4")),
    Variant("linear", ("mxfp8", "mxfp4")),
    Variant("linear", ("mxfp6_e3m2", "mxfp6_e3m2")),
    _grouped(("nvfp4", "nvfp4"), epilogue="silu_mul", out_format="nvfp4"),
    Variant("grouped_input_gradient", ("bf16", "nvfp4"), experts=8),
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
