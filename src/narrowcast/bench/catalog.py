"""Every case, in the order of the report. A new suite is a function that yields cells, and its entries here."""

from narrowcast.bench import adapters, attention, cpu, drafts, experts, host, images, linear, llama_cpp, prompts, whole
from narrowcast.bench.case import Case
from narrowcast.bench.humming import HUMMING
from narrowcast.bench.model import RUNS
from narrowcast.bench.scaled_mm import SCALED_MM
from narrowcast.bench.training import BF16, TORCHAO, TORCHAO_ROWWISE, measure_experts
from narrowcast.errors import ArgumentError
from narrowcast.formats.catalog import get_format

_TENSOR, _ROW = "fp8_e4m3:tensor", "fp8_e4m3:row"


def weight_only(format: str) -> Case:
    """Plain activations times a weight in any format. The case bears the format's name."""
    name = get_format(format).name
    return Case(name, f"{name if ':' in name else name.upper()} x {{x}}", linear.measure, name, peers=(HUMMING,))


def _model_case(name: str) -> Case:
    return Case(
        name, RUNS[name].title, whole.measure_model, RUNS[name].format, peers=(RUNS[name].peer, *llama_cpp.PEERS)
    )


CASES = {
    case.name: case
    for case in [
        *map(weight_only, ("nvfp4", "mxfp4", "mxfp8")),
        Case("mxfp4-fp8", "MXFP4 x FP8, with the cast", linear.measure, "mxfp4", _ROW, True, (HUMMING,)),
        Case("mxfp4-fp8-fast", "MXFP4 x FP8, fast sums", linear.measure, "mxfp4", _ROW, True, (HUMMING,), True),
        Case("fp8-tensor", "FP8, one scale", linear.measure, _TENSOR, _TENSOR, peers=(SCALED_MM,)),
        Case("fp8-row", "FP8 by rows", linear.measure, _ROW, _ROW, peers=(SCALED_MM,)),
        Case("fp8-mixed", "FP8 e4m3 x e5m2", linear.measure, "fp8_e5m2:tensor", _TENSOR, peers=(SCALED_MM,)),
        Case(
            "fp8-block",
            "FP8 128x128 blocks",
            linear.measure,
            "fp8_e4m3:128x128",
            "fp8_e4m3:1x128",
            peers=(HUMMING, SCALED_MM),
        ),
        Case("nvfp4-nvfp4", "NVFP4 x NVFP4", linear.measure, "nvfp4", "nvfp4"),
        Case("mxfp8-mxfp8", "MXFP8 x MXFP8", linear.measure, "mxfp8", "mxfp8"),
        Case("moe-nvfp4", "Experts, NVFP4 x {x}", experts.measure, "nvfp4", peers=(HUMMING,)),
        Case("moe-mxfp4-fp8", "Experts, MXFP4 x FP8", experts.measure, "mxfp4", _ROW, True, (HUMMING,)),
        Case(
            "moe-mxfp4-fp8-fast", "Experts, the same, fast sums", experts.measure, "mxfp4", _ROW, True, (HUMMING,), True
        ),
        Case("host-layer", "Host time, a layer", host.measure_layer, "nvfp4", peers=(HUMMING,)),
        Case("host-linear", "Host time, nc.linear", host.measure_function, "nvfp4", peers=(HUMMING,)),
    ]
}
# These run only when named.
WHOLE_CASES = {
    case.name: case
    for case in [
        *(_model_case(name) for name, run in RUNS.items() if not run.fits_a_cpu),
        *drafts.LARGE_CASES,
        Case("host-compiled", "Host time, a compiled layer", host.measure_compiled, "nvfp4"),
        Case("host-compiled-fp8", "The same, FP8 on both sides", host.measure_compiled, _ROW, _ROW),
        *prompts.CASES,
        *images.CASES,
        *(
            Case(f"{name}-8bit", f"{name.upper()} x {{x}}, in 8 bits", linear.measure_compute, format, compute="8bit")
            for name, format in (("nvfp4", "nvfp4"), ("mxfp4", "mxfp4"), ("fp8", _ROW))
        ),
        Case("attention", "One token's attention, {x} cache", attention.measure_token, attention.PLAIN),
        Case("attention-fp8", "The same, FP8 cache", attention.measure_token, _TENSOR),
        Case("attention-fp8-row", "The same, FP8 by rows", attention.measure_token, _ROW),
        Case("attention-nvfp4", "The same, NVFP4 cache", attention.measure_token, "nvfp4"),
        Case("attention-prompt", "A prompt's attention", attention.measure_prompt, attention.PLAIN),
        *(
            Case(f"quantize-{name}", f"{{x}} to {name.upper()}", cpu.measure_quantize, name)
            for name in ("nvfp4", "mxfp4", "mxfp8")
        ),
        Case("train-fp8", "Training an MLP, fp8_hybrid", whole.measure_training, "fp8_hybrid", peers=(TORCHAO,)),
        Case("train-fp8-row", "Training an MLP, fp8_row", whole.measure_training, "fp8_row", peers=(TORCHAO_ROWWISE,)),
        Case("train-experts", "Training experts, fp8_hybrid", measure_experts, "fp8_hybrid", peers=(BF16,)),
        Case("train-mxfp8", "Training an MLP, mxfp8", whole.measure_training, "mxfp8"),
        Case("train-frozen", "Gradient through NVFP4", whole.measure_input_gradient, "nvfp4"),
        *adapters.CASES,
    ]
}
# Likewise, and these keep their full size on a CPU.
FULL_SIZE_CASES = {
    case.name: case
    for case in [*(_model_case(name) for name, run in RUNS.items() if run.fits_a_cpu), *drafts.REAL_CASES]
}
DENSE_CASES = [case for case in CASES.values() if case.measure is linear.measure]


def get_case(name: str) -> Case:
    known = CASES | WHOLE_CASES | FULL_SIZE_CASES
    if name.lower() not in known:
        raise ArgumentError(f"unknown case {name!r}; the cases are {', '.join(known)}")
    return known[name.lower()]
