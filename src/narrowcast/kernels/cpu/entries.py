"""The table's entries for CPUs. Each is named for its instruction set."""

from collections.abc import Callable
from functools import partial
from typing import Any

from narrowcast.formats.catalog import FORMATS
from narrowcast.kernels.contract.entry import Entry, Tile, any_formats
from narrowcast.kernels.contract.specs.hadamard import has_kernels
from narrowcast.kernels.cpu.backend import LLVM
from narrowcast.targets import Feature, Target, having

# Rows of x at a time: one, as many as the kernel for few rows takes, and a panel of the kernel for many.
ONE_ROW, FEW_ROWS, MANY_ROWS = Tile(1, 4, 128), Tile(8, 2, 128), Tile(32, 12, 256)
_ROW_SEGMENT = Tile(16, 1, 1024)
_TOKENS = Tile(1, 16, 16)

# For each plain set: its name in prose, and the registers that the proof must find it working on.
_SETS: dict[Feature, tuple[str, str]] = {
    "avx512": ("AVX-512", "zmm"),
    "avx2": ("AVX2", "ymm"),
    "neon": ("NEON", r"\.4s"),
}


def _exact_in_bf16(x: str, w: str) -> bool:
    return x == "bf16" and (FORMATS[w].reach != "block" or FORMATS[w].scale_type != "float32")


def _multiplies_pairs(x: str, w: str) -> bool:
    return _exact_in_bf16(x, w) or (x == "bf16" and FORMATS[w].element.specials != "fnuz")


def _entry(
    op: str,
    module: str,
    tiles: tuple[Tile, ...],
    feature: Feature,
    how: str,
    uses: str,
    accepts: Callable[..., bool] = any_formats,
    without: tuple[Feature, ...] = (),
    **limits: Any,
) -> Entry:
    name, chips = feature.replace(" ", "_"), having(feature, without=without)
    return Entry(name, op, f"cpu.{module}", accepts, how, LLVM, chips, tiles, uses=uses, method=name, **limits)


def _plain(feature: Feature, how: str, uses: str) -> Entry:
    """Past 8 rows, multiplying takes longer than reading the weight, and torch is as fast.

    But not with AVX2 alone, where its bf16 product takes four times as long as ours (Zen 3).
    """
    limits: dict[str, Any] = {"without": ("avx512",)} if feature == "avx2" else {"max_rows": 8}
    return _entry("plain_linear", "plain_linear", (FEW_ROWS,), feature, how, uses, lambda x: x == "bf16", **limits)


def _int8(name: str, how: str, chips: Callable[[Target], bool], instruction: str) -> Entry:
    listed = (name, "int8_linear", "cpu.int8_linear", any_formats, how, LLVM, chips, (MANY_ROWS,))
    return Entry(*listed, instruction=instruction, method=name)


_linear = partial(_entry, "linear", "linear", (ONE_ROW, FEW_ROWS, MANY_ROWS))
_gradient = partial(_entry, "grouped_input_gradient", "input_gradient", (MANY_ROWS,))
_quantize = partial(_entry, "quantize", "quantize", (_ROW_SEGMENT,))
_dequantize = partial(_entry, "dequantize", "dequantize", (_ROW_SEGMENT,))
_recast = partial(_entry, "recast", "recast", (_ROW_SEGMENT,), accepts=lambda source, to: to == "int8")
_hadamard = partial(_entry, "hadamard", "hadamard", (_ROW_SEGMENT,), fits=has_kernels)
_norm = partial(_entry, "add_rms_norm", "norm", (_ROW_SEGMENT,))
# A longer prompt is left to the twin, which calls torch's own kernel.
_attention = partial(_entry, "attention", "attention", (_TOKENS,), max_rows=16)
_conv, _recurrence, _gated_norm, _head_linear = (
    partial(_entry, op, op, (_TOKENS,)) for op in ("short_conv", "recurrence", "gated_norm", "head_linear")
)
_OF_EVERY_SET: list[tuple[Callable[..., Entry], str, str]] = [
    (_linear, "decodes the weight and multiplies in float32", "(vfmadd|fmla)"),
    (_gradient, "decodes the weight and multiplies in float32", "(vfmadd|fmla)"),
    (_plain, "multiplies in float32", "(vfmadd|fmla)"),
    (_attention, "attends in float32", "(vfmadd|fmla)"),
    (_head_linear, "decodes the weight and multiplies in float32", "(vfmadd|fmla)"),
    (_norm, "sums, adds and norms in float32", "(vfmadd|fmla)"),
    (_conv, "convolves in float32", "(vfmadd|fmla)"),
    (_recurrence, "updates the state in float32", "(vfmadd|fmla)"),
    (_gated_norm, "gates and norms in float32", "(vfmadd|fmla)"),
    (_quantize, "rounds in float32", "(vaddps|fadd)"),
    (_dequantize, "decodes in float32", "(vmulps|fmul)"),
    (_recast, "rounds in float32", "(vaddps|fadd)"),
    (_hadamard, "adds in float32", "(vmulps|fmul)"),
]

CPU = (
    _linear("amx", "AVX-512 code decodes the weight, and AMX multiplies many rows", "tdpbf16ps", _exact_in_bf16),
    _linear(
        "avx512 bf16", "AVX-512 code decodes the weight and multiplies in bf16", "vdpbf16ps zmm", _multiplies_pairs
    ),
    _gradient("amx", "AVX-512 code decodes the weight, and AMX multiplies", "tdpbf16ps", _exact_in_bf16),
    _gradient("avx512 bf16", "AVX-512 code decodes the weight and multiplies in bf16", "vdpbf16ps zmm", _exact_in_bf16),
    _int8("amx_int8", how="AMX multiplies them as integers", chips=having("amx"), instruction="tdpbusd"),
    _int8("vnni", how="VNNI multiplies them as integers", chips=having("vnni"), instruction="vpdpbusd zmm"),
    _plain("avx512 bf16", "AVX-512 code multiplies in bf16", "vdpbf16ps zmm"),
    *(
        make(feature, f"{title} code {does}", rf"{instruction}\S* ?{registers}")
        for feature, (title, registers) in _SETS.items()
        for make, does, instruction in _OF_EVERY_SET
    ),
)
