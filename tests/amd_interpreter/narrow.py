"""Matrix instructions, and converts of FP8 and FP4."""

import functools

import numpy as np
import torch

from amd_interpreter.assembly import decodes
from amd_interpreter.operations import from_bf16, to_bf16, without_subnormals
from amd_interpreter.registers import F32, FIELDS, destination, is_register, lane_bytes, set_words, source

_E2M1 = np.array([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], F32)
_PLAIN_TYPES = {"f16": np.float16, "f32": F32, "i8": np.int8, "u8": np.uint8}
_SELECTED_TYPES = {0: "fp8", 1: "bf8", 4: "fp4"}


def _torch_type(kind, chip):
    if chip == "gfx942":
        return {"fp8": torch.float8_e4m3fnuz, "bf8": torch.float8_e5m2fnuz}[kind]
    return {"fp8": torch.float8_e4m3fn, "bf8": torch.float8_e5m2}[kind]


@functools.cache
def _byte_values(kind, chip):
    return torch.arange(256, dtype=torch.uint8).view(_torch_type(kind, chip)).float().numpy()


def _values(data, kind, chip):
    """Bytes, along the last axis, as float32."""
    if kind == "fp4":
        return _E2M1[np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1)]
    if kind == "bf16":
        return from_bf16(data.view(np.uint16))
    if kind in _PLAIN_TYPES:
        return data.view(_PLAIN_TYPES[kind]).astype(F32)
    return _byte_values(kind, chip)[data]


def _power_of_two(exponent):
    return np.where(exponent == 255, np.nan, np.exp2(exponent - 127.0))


def _scale(texts):
    """A convert uses only the exponent of its float32 scale."""
    read = source(texts[0] if texts else "1.0", "u32")
    return lambda waves: _power_of_two(read(waves) >> 23 & 255)[..., None]


@decodes(r"v_cvt_(?:scalef32_)?(pk_)?(f32|f16|bf16)_(fp8|bf8|fp4)")
def widen(instruction, is_pair, result, kind):
    out, text, *scale = instruction.operands
    read, factor, size = lane_bytes(text), _scale(scale), 2 if is_pair and kind != "fp4" else 1
    low, high, *_ = instruction.bits("op_sel")
    start = FIELDS[instruction.modifiers.pop("src0_sel", "DWORD")][0] // 8 + instruction.number("byte_sel")
    start += 2 * text.endswith(".h") + (2 * low if size == 2 else low + 2 * high)
    rounded = {"f32": lambda x: x.astype(F32), "f16": lambda x: x.astype(np.float16), "bf16": to_bf16}[result]

    def step(waves):
        values = _values(read(waves)[..., start : start + size], kind, instruction.chip) * factor(waves)
        set_words(waves, out, np.ascontiguousarray(rounded(values)))

    return step


@decodes(r"v_cvt_(?:scalef32_)?pk_(fp8|bf8)_f32")
def to_fp8(instruction, kind):
    out, first, second, *scale = instruction.operands
    a, b, factor, dtype = (
        source(first, "f32"),
        source(second, "f32"),
        _scale(scale),
        _torch_type(kind, instruction.chip),
    )
    is_high = instruction.bits("op_sel")[2 + len(scale)] or out.endswith(".h")
    write, largest = destination(out, "u16", "WORD_1" if is_high else "WORD_0", keeps_rest=True), torch.finfo(dtype).max

    def step(waves):
        values = np.stack(np.broadcast_arrays(a(waves), b(waves)), -1) / factor(waves)
        if waves.saturates:
            values = np.where(np.isinf(values), values, np.clip(values, -largest, largest))
        write(waves, torch.from_numpy(values.astype(F32)).to(dtype).view(torch.uint16).numpy()[..., 0])

    return step


def _matrix(instruction, side, kind, size, depth):
    """A reader of one operand as [waves, size, depth]. A lane holds a run of one row; later lanes, later runs."""
    chip, read = instruction.chip, lane_bytes(instruction.operands[1 + side])

    def matrix(waves):
        count = waves.shape[0]
        runs = _values(read(waves), kind, chip).reshape(count, waves.shape[1] // size, size, -1)
        if chip.startswith("gfx11"):
            is_same = (runs[:, 0] == runs[:, 1]) | np.isnan(runs[:, 0])
            assert is_same[waves.running[:, 0]].all(), "both halves of a wave must hold the whole operand"
            runs = runs[:, :1]
        elif "f8f6f4" in instruction.name:  # 32 FP8 values are two runs, half of the depth apart
            runs = runs[..., :32] if kind == "fp4" else np.concatenate([runs[..., :16], runs[..., 16:]], 1)
        elif chip == "gfx90a" and kind != "f32":  # it flushes its 16-bit operands
            runs = without_subnormals(runs, 2.0**-14 if kind == "f16" else 2.0**-126)
        return runs.swapaxes(1, 2).reshape(count, size, depth).astype(np.float64)

    return matrix


def _scaled(matrix, text, byte, size):
    """Each lane gives the scale of one row's 32 values."""
    read = source(text, "u32", f"BYTE_{byte}")

    def scaled(waves):
        exponents = np.broadcast_to(read(waves), waves.shape).reshape(waves.shape[0], -1, size).swapaxes(1, 2)
        return matrix(waves) * _power_of_two(exponents).repeat(32, 2)

    return scaled


@decodes(r"v_(?:mfma|wmma)(_scale)?_[fi]32_(16|32)x\2x(\d+)_?(f16|bf16|f32|fp8|bf8|f8f6f4|i8|iu8)(?:_1k|_(fp8|bf8))?")
def multiply(instruction, is_scaled, size, depth, first, second):
    (out, _, _, start, *scales), size, kinds = instruction.operands, int(size), [first, second or first]
    if first == "f8f6f4":
        kinds = [_SELECTED_TYPES[instruction.number(name)] for name in ("cbsz", "blgp")]
    elif first == "iu8":
        kinds = ["i8" if is_signed else "u8" for is_signed in instruction.bits("neg_lo")[:2]]
    sides = [_matrix(instruction, side, kind, size, int(depth)) for side, kind in enumerate(kinds)]
    if is_scaled:
        low, high = instruction.bits("op_sel"), instruction.bits("op_sel_hi")
        sides = [_scaled(sides[at], scales[at], low[at] + 2 * high[at], size) for at in (0, 1)]
    read_sums, dtype = (
        lane_bytes(start) if is_register(start) else None,
        np.int32 if "_i32" in instruction.name else F32,
    )

    def step(waves):
        # A lane holds one column of the result. This is the row in each of its registers.
        groups = waves.shape[1] // size
        group, register = waves.lane[:, None] // size, np.arange(size // groups)
        if "mfma" in instruction.name:
            row = (register // 4 * groups + group) * 4 + register % 4
        else:
            row = 2 * register + group if instruction.chip.startswith("gfx11") else 8 * group + register
        product = (sides[0](waves) @ sides[1](waves).swapaxes(1, 2))[:, row, waves.lane[:, None] % size]
        set_words(waves, out, (product + (read_sums(waves).view(dtype) if read_sums else float(start))).astype(dtype))

    return step
