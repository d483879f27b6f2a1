"""From canonical codes in shared memory to mma.sync's operands, by integer instructions that every chip has.

The instruction gives a thread columns that lie apart. But a product may take its columns in any order, as long as
both operands agree. So each thread takes a run of 16 adjacent columns of a chunk, from the weight and from x, with
16-byte loads, and the run's quarters go to the chunk's four instructions.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowcast.kernels.common.decode import decode_block_scales
from narrowcast.kernels.common.tiled.fragments import e8m0_twice, times_ptx


@gluon.constexpr_function
def _words_layout(rows: int, warps: int) -> gl.DistributedLinearLayout:
    bands = [[16 << bit, 0] for bit in range(rows.bit_length() - 5)]
    in_warps = warps.bit_length() - 1
    registers = [[0, 1], [0, 2], [8, 0], *bands[in_warps:]]
    lanes = [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, bands[:in_warps], [], [rows, 16])


@gluon.constexpr_function
def _x_layout(rows: int, warps: int) -> gl.DistributedLinearLayout:
    registers = [[0, 1 << bit] for bit in range(4)] + [[8 << bit, 0] for bit in range(rows.bit_length() - 4)]
    lanes = [[0, 16], [0, 32], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 0]] * (warps.bit_length() - 1), [], [rows, 64])


@gluon.constexpr_function
def _widen_ptx(bits: int, mantissa_bits: int, is_bf16: bool, is_scaled: bool) -> str:
    """Four codes ($4), times $5 and perhaps $6, which hold a factor in both halves. Every step is exact.

    A code's bits, placed in a 16-bit float's sign and lowest exponent bits, read as its value over `_power`.
    """
    shift = (7 if is_bf16 else 10) - mantissa_bits
    magnitudes, steps = (((1 << bits - 1) - 1) << shift) * 0x10001, ""
    for pair in range(2):
        v = "ab"[pair]
        if bits == 8:  # a selector from 8 on fills a byte with another's top bit
            steps += f"prmt.b32 {v}, $4, 0, {0x9180 + 0x2222 * pair}; shl.b32 {v}, {v}, {shift};"
            steps += f"and.b32 {v}, {v}, {magnitudes | 0x80008000};"
        else:
            steps += f"bfe.u32 t, $4, {2 * bits * pair}, {2 * bits}; shl.b32 {v}, t, {16 - bits};"
            steps += f"lop3.b32 t, t, {v}, {((1 << bits) - 1) * 0x10001}, 0xA8; shl.b32 {v}, t, {shift};"
            steps += f"and.b32 {v}, {v}, {magnitudes}; shl.b32 t, t, {16 - bits};"
            steps += f"lop3.b32 {v}, t, 0x80008000, {v}, 0xEA;"
        steps += times_ptx(is_bf16, False, v, "$5") + times_ptx(is_bf16, False, v, "$6") * is_scaled
    return f"{{ .reg .b32 a, b, t; {steps} mov.b32 {{$0, $1}}, a; mov.b32 {{$2, $3}}, b; }}"


@gluon.constexpr_function
def _power(bias: int, is_bf16: bool) -> int:
    """Two to the difference of the types' biases, in both halves of a word."""
    mantissa_bits, wide_bias = (7, 127) if is_bf16 else (10, 15)
    return ((2 * wide_bias - bias) << mantissa_bits) * 0x10001


@gluon.jit
def _either(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a | b


@gluon.jit
def _holds_nan(runs: gl.tensor) -> gl.tensor:
    """e4m3's NaN is the one code whose top bit changes when 1 is added. It spoils its row, and so may its whole run."""
    return (gl.reduce((runs + 0x01010101) ^ runs, 2, _either) & (0x80808080 - (1 << 32)) != 0)[:, :, None]


@gluon.jit
def _quarters(runs: gl.tensor, BITS: gl.constexpr) -> gl.tensor:
    """Regroup each run's words, so that the low bits of each hold four codes."""
    even, odd = gl.split(runs.to(gl.uint32, bitcast=True).reshape(runs.shape[0], 4, 2, 2))
    first, third = gl.split(even)
    second, _ = gl.split(odd)
    if BITS == 4:
        each = gl.join(gl.join(first, second), gl.join(first >> 16, second >> 16))
    else:
        each = gl.join(gl.join(first, second >> 16 | third << 16), gl.join(first >> 24 | second << 8, third >> 8))
    return gl.convert_layout(each.reshape(runs.shape), runs.type.layout, assert_trivial=True)


@gluon.jit
def _block_factors(words: gl.tensor, first_col: gl.tensor, IS_BF16: gl.constexpr, WEIGHT: gl.constexpr) -> gl.tensor:
    """Each run's scale, as a pair of 16-bit floats, from its row's word."""
    run = gl.arange(0, 4, gl.SliceLayout(0, words.type.layout))[None, :]
    byte = (first_col + 16 * run) // WEIGHT.block_cols % 4
    if WEIGHT.block_scale == "e8m0":
        return e8m0_twice(words, byte)
    else:
        TWICE: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, $1;" if IS_BF16 else "cvt.rn.f16x2.f32 $0, $1, $1;"
        wide = decode_block_scales(words >> 8 * byte & 0xFF, WEIGHT)
        return gl.inline_asm_elementwise(TWICE, "=r,f", [wide], gl.int32, True, 1)


@gluon.jit
def split_scales(words: gl.tensor, WEIGHT: gl.constexpr) -> gl.tuple:
    """Float32 scales as a power of two, which is exact in the operand, and the rest, which is near 1.

    The first is a pair of bf16 that includes `_power`. Sums can change from one rest to the next without overflow,
    so they need no second set of registers, which cost a quarter of the speed.
    """
    exponent = gl.minimum(gl.maximum(words >> 23 & 0xFF, 1), 127 + WEIGHT.bias)
    rest = words.to(gl.float32, bitcast=True) * ((254 - exponent) << 23).to(gl.float32, bitcast=True)
    return gl.where(rest == 0, 0, (exponent + (127 - WEIGHT.bias)) * 0x00800080), gl.where(rest == 0, 1.0, rest)


@gluon.jit
def weight_operand(
    codes: gl.shared_memory_descriptor,
    scales: gl.shared_memory_descriptor,
    CHUNK: gl.constexpr,
    first_col: gl.tensor,
    DTYPE: gl.constexpr,
    MMA: gl.constexpr,
    SPEC: gl.constexpr,
    WEIGHT: gl.constexpr,
) -> gl.tensor:
    """[rows, 64] values, times their block scales or as much of those as is exact. `first_col` is the chunk's."""
    WORDS: gl.constexpr = _words_layout(SPEC.BN, gl.num_warps())
    IS_BF16: gl.constexpr = gl.bfloat16 == DTYPE
    IS_SCALED: gl.constexpr = WEIGHT.block_scale == "e8m0" or WEIGHT.block_scale == "e4m3"
    runs = codes.slice(16 * CHUNK, 16, dim=1).load(WORDS).reshape(SPEC.BN, 4, 4)
    power = gl.full(runs.shape, _power(WEIGHT.bias, IS_BF16), gl.int32, runs.type.layout)
    factors = power
    if SPEC.word_cols:
        BY_ROW: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(2, runs.type.layout))
        words = scales.slice(64 * CHUNK // SPEC.word_cols, 1).permute((1, 0)).load(WORDS).reshape(SPEC.BN)
        words = gl.convert_layout(words, BY_ROW, assert_trivial=True)[:, None]
        if IS_SCALED:
            factors = _block_factors(words, first_col, IS_BF16, WEIGHT)[:, :, None]
        else:
            power = split_scales(words, WEIGHT)[0][:, :, None]
    if WEIGHT.bits == 8:
        power = gl.where(_holds_nan(runs), -1, power)
    else:
        runs = _quarters(runs, WEIGHT.bits)
    PTX: gl.constexpr = _widen_ptx(WEIGHT.bits, WEIGHT.mantissa_bits, IS_BF16, IS_SCALED)
    a0, a1, b0, b1 = gl.inline_asm_elementwise(
        PTX, "=h,=h,=h,=h,r,r,r", [runs, power, factors], (gl.int16,) * 4, True, 1
    )
    # [row, run, quarter, column + 1, column + 2]
    values = gl.join(gl.join(a0, a1), gl.join(b0, b1)).permute(0, 2, 4, 1, 3).reshape(SPEC.BN, 64)
    return gl.convert_layout(values.to(DTYPE, bitcast=True), gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)


@gluon.jit
def x_operand(x: gl.shared_memory_descriptor, MMA: gl.constexpr) -> gl.tensor:
    """[64, rows], with its columns in the order of `weight_operand`."""
    ROWS: gl.constexpr = x.shape[0]
    # [row, run, quarter, column + 2, column + 1]
    values = x.load(_x_layout(ROWS, gl.num_warps())).reshape(ROWS, 4, 4, 2, 2).permute(2, 3, 1, 4, 0)
    return gl.convert_layout(values.reshape(64, ROWS), gl.DotOperandLayout(1, MMA, 2), assert_trivial=True)
