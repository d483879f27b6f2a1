"""From canonical codes in shared memory to a 16-bit wgmma operand in registers.

A thread loads two neighbouring codes at a time, which is what one register of its operand holds.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowcast.kernels.common.tiled.fragments import e8m0_twice


@gluon.constexpr_function
def _pairs_layout(rows: int) -> gl.DistributedLinearLayout:
    warps = [[16 << bit, 0] for bit in range(rows.bit_length() - 5)]
    lanes = [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([[8, 0], [0, 4], [0, 8], [0, 16]], lanes, warps, [], [rows, 32])


@gluon.constexpr_function
def _widen_ptx(element: str, is_bf16: bool, block_scale: str) -> str:
    """Two codes ($2) times a scale that both halves of $3 hold. Every step is exact."""
    multiply = "mul.rn.bf16x2 v, v, " if is_bf16 else "mul.rn.f16x2 v, v, "
    if element == "e2m1":
        # As in decode.py, a code read in place is its value times 2^-126 (bf16) or 2^-14 (fp16).
        spread, mask = ("0x1040", "0x81C081C0") if is_bf16 else ("0x200", "0x0E000E00")
        steps = f"mul.lo.u32 t, $2, 0x1001; and.b32 t, t, 0x000F000F; mul.lo.u32 v, t, {spread}; and.b32 v, v, {mask};"
        if not is_bf16:
            steps += "shl.b32 t, t, 12; lop3.b32 v, v, t, 0x80008000, 0xF8;"
        if block_scale == "e8m0":  # its range leaves no room to make up for that
            steps += f"mov.b32 t, 0x7E807E80; {multiply} t;"
    else:
        steps = f"cvt.rn.f16x2.{element}x2 v, $2;"
        if is_bf16:
            steps += "mov.b32 {a, b}, v; cvt.f32.f16 v, a; cvt.f32.f16 t, b; prmt.b32 v, v, t, 0x7632;"
    if block_scale != "none":
        steps += f"{multiply} $3;"
    return f"{{ .reg .b32 v, t; .reg .b16 a, b; {steps} mov.b32 {{$0, $1}}, v; }}"


@gluon.jit
def load_pairs(
    codes: gl.shared_memory_descriptor,
    words: gl.shared_memory_descriptor,
    CHUNK: gl.constexpr,
    SPEC: gl.constexpr,
    MMA: gl.constexpr,
) -> gl.tuple:
    """This thread's codes for one 64-column chunk of a slot, and its rows' word of scales."""
    PAIRS: gl.constexpr = _pairs_layout(SPEC.BN)
    pairs = codes.slice(32 * CHUNK, 32, dim=1).load(PAIRS)
    if SPEC.word_cols:
        scales = words.slice(64 * CHUNK // SPEC.word_cols, 1, dim=1).load(MMA).reshape(SPEC.BN)
        return pairs, gl.convert_layout(scales, gl.SliceLayout(1, PAIRS), assert_trivial=True)
    else:
        return pairs, gl.full([SPEC.BN], 0, gl.int32, gl.SliceLayout(1, PAIRS))


@gluon.jit
def _e4m3_twice(words: gl.tensor, byte: gl.tensor, IS_BF16: gl.constexpr) -> gl.tensor:
    """One of a word's scales as a pair of 16-bit floats, which makes up for all but 2^-7 of its codes' factor."""
    scales = (words >> 8 * byte).to(gl.uint8).to(gl.float8e4nv, bitcast=True)
    wide = scales.to(gl.float32) * (2.0**119 if IS_BF16 else 2.0**7)
    PTX: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, $1;" if IS_BF16 else "cvt.rn.f16x2.f32 $0, $1, $1;"
    return gl.inline_asm_elementwise(PTX, "=r,f", [wide], gl.int32, True, 1)


@gluon.jit
def widen_pairs(
    pairs: gl.tensor,
    words: gl.tensor,
    CHUNK: gl.constexpr,
    DTYPE: gl.constexpr,
    WEIGHT: gl.constexpr,
    MMA: gl.constexpr,
) -> gl.tensor:
    """The [rows, 64] operand. CHUNK counts from the start of a step."""
    IS_BF16: gl.constexpr = gl.bfloat16 == DTYPE
    scales = words[:, None]
    if WEIGHT.block_scale != "none":
        block = (64 * CHUNK + 2 * gl.arange(0, 32, gl.SliceLayout(0, pairs.type.layout))) // WEIGHT.block_cols
        byte = (block % 4)[None, :]
        scales = e8m0_twice(scales, byte) if WEIGHT.block_scale == "e8m0" else _e4m3_twice(scales, byte, IS_BF16)
    PTX: gl.constexpr = _widen_ptx(WEIGHT.element, IS_BF16, WEIGHT.block_scale)
    CONSTRAINTS: gl.constexpr = "=h,=h,h,r" if WEIGHT.bits == 8 else "=h,=h,r,r"
    codes = pairs if WEIGHT.bits == 8 else pairs.to(gl.int32)
    low, high = gl.inline_asm_elementwise(PTX, CONSTRAINTS, [codes, scales], (gl.int16, gl.int16), True, 1)
    values = gl.join(low, high).reshape(pairs.shape[0], 64).to(DTYPE, bitcast=True)
    return gl.convert_layout(values, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
