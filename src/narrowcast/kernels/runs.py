"""Which kernels have passed the tests on which chip, built by which compiler. All others check themselves first."""

from narrowcast.kernels.contract.entry import Entry, Version
from narrowcast.targets import Target

_PRODUCTS = ("linear", "grouped_input_gradient", "plain_linear")
_CPU_OPS = (*_PRODUCTS, "quantize", "dequantize", "attention", "add_rms_norm", "recast", "hadamard")
_AVX2: dict[str, tuple[str, ...]] = dict.fromkeys(_CPU_OPS, ("avx2",))
_AVX512: dict[str, tuple[str, ...]] = {**dict.fromkeys(_CPU_OPS, ("avx512", "avx2")), "plain_linear": ("avx512",)}
_AVX512_BF16 = _AVX512 | {op: ("avx512_bf16", *_AVX512[op]) for op in _PRODUCTS} | {"int8_linear": ("vnni",)}
_AMX = _AVX512 | dict.fromkeys(_PRODUCTS[:2], ("amx", "avx512", "avx2")) | {"int8_linear": ("amx_int8", "vnni")}
_ANY_CPU = {op: (*_AMX[op], *_AVX512_BF16[op], *_AVX2.get(op, ())) for op in _AMX}

_SHARED: dict[str, tuple[str, ...]] = {  # by all GPUs
    "attention": ("flash",),
    **dict.fromkeys(("quantize", "dequantize"), ("cast",)),
    **{op: (op,) for op in ("hadamard", "recast", "write_cache", "add_rms_norm", "plain_linear", "route", "gated")},
    **{op: (op,) for op in ("sample", "short_conv", "recurrence", "gated_norm", "head_linear")},
}
_HOPPER_MATMULS = ("hopper_gemv", "hopper_fp8", "hopper_fp4_fp8", "hopper_fp4", "hopper_mxfp8", "hopper_widened")
_HOPPER: dict[str, tuple[str, ...]] = {
    "linear": (*_HOPPER_MATMULS, "fp8_dot", "widened_dot"),
    "grouped_input_gradient": ("widened_dot",),
    "grouped_weight_gradient": ("hopper_fp8", "fp8_dot", "widened_dot"),
    "int8_linear": ("int8_dot",),
    "unpack": ("unpack_fragments",),
    **_SHARED,
    **{op: (op,) for op in ("deal", "lora", "gate_gradient")},
}

# (chip, back end, its version): the entries' names, by op.
RUNS: dict[tuple[str, str, Version | None], dict[str, tuple[str, ...]]] = {
    **{("sm_90", "Triton", version): _HOPPER for version in [(3, 6), (3, 7), (3, 8), (3, 9)]},
    ("avx2", "llvmlite", (0, 50)): _AVX2,
    ("avx512", "llvmlite", (0, 50)): _AVX512,
    ("avx512_bf16", "llvmlite", (0, 50)): _AVX512_BF16,
    ("amx", "llvmlite", (0, 50)): _AMX,
    ("cpu", "llvmlite", (0, 50)): _ANY_CPU,  # the same machine code on every processor that has the features
    ("sm_90", "torch", (2, 11)): {"linear": ("scaled_mm",), "attention": ("sdpa",)},
}

_AMD: dict[str, tuple[str, ...]] = {
    "linear": ("widened_dot", "widened_mm"),
    "grouped_input_gradient": ("widened_dot",),
    "int8_linear": ("int8_dot",),
    "unpack": ("unpack_words",),
    **_SHARED,
}
_AMD_FP8 = _AMD | {"linear": (*_AMD["linear"], "fp8_dot")}
_AMD_MX = _AMD | {"linear": (*_AMD_FP8["linear"], "scaled_dot"), "unpack": ()}

# Likewise, those whose machine code was right in tests/amd_interpreter, for every covering variant and tile.
INTERPRETED: dict[tuple[str, str, Version | None], dict[str, tuple[str, ...]]] = {
    (chip, "Triton", version): names
    for chip, names in {
        "gfx90a": _AMD,
        "gfx942": _AMD_FP8,
        "gfx950": _AMD_MX,
        "gfx1100": _AMD,
        "gfx1201": _AMD_FP8,
    }.items()
    for version in [(3, 6), (3, 7), (3, 8), (3, 9)]
}


def was_interpreted(entry: Entry, target: Target, version: Version | None) -> bool:
    return entry.name in INTERPRETED.get((target.name, entry.backend.name, version), {}).get(entry.op, ())


def has_run(entry: Entry, target: Target, version: Version | None) -> bool:
    return entry.name in RUNS.get((target.name, entry.backend.name, version), {}).get(entry.op, ())
