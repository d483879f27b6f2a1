"""From fragment order in shared memory to the left operand in registers, with no data movement between threads."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def times_ptx(is_bf16: bool, uses_wgmma: bool, value: str, factor: str) -> str:
    """Multiply a pair in place. Before Hopper, bf16 has only the fused multiply-add: adding -0 changes nothing."""
    if is_bf16 and not uses_wgmma:
        return f"{{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 {value}, {value}, {factor}, zero; }}"
    return f"mul.rn.{'bf16x2' if is_bf16 else 'f16x2'} {value}, {value}, {factor};"


@gluon.jit
def e8m0_twice(words: gl.tensor, byte: gl.tensor) -> gl.tensor:
    """One of a word's canonical scales as a pair of bf16. 0 is a subnormal; 255 reads as inf, which times 0 is NaN."""
    PTX: gl.constexpr = """{
        .reg .b32 t, c; prmt.b32 t, $1, 0, $2; shl.b32 t, t, 7; mov.b32 c, 0x00400040; max.bf16x2 t, t, c;
        mov.b32 c, 0; fma.rn.bf16x2 $0, t, c, t;
    }"""
    return gl.inline_asm_elementwise(PTX, "=r,r,r", [words, 0x4040 + 0x0101 * byte], gl.int32, True, 1)


@gluon.constexpr_function
def _decode_ptx(is_bf16: bool, uses_wgmma: bool) -> str:
    """Eight codes ($8) times the scales of their two rows ($9).

    A code's bits, placed in a 16-bit float's sign and lowest exponent bits, read as its value
    times 2^-126 (bf16) or 2^-14 (fp16), subnormal included. The scale makes up for that.
    """
    to_fp16 = "".join(f"mul.lo.u32 {r}, {r}, 9; and.b32 {r}, {r}, 0x8E008E00;" for r in "abcd")
    scaling = [times_ptx(is_bf16, uses_wgmma, "abcd"[at], "lower" if at % 2 else "upper") for at in range(4)]
    return f"""{{
        .reg .b32 a, b, c, d, upper, lower; .reg .b16 low, high;
        and.b32 a, $8, 0x81C081C0;
        shl.b32 b, $8, 3; and.b32 b, b, 0x81C081C0;
        shl.b32 c, $8, 6; and.b32 c, c, 0x81C081C0;
        shr.u32 d, $8, 7; and.b32 d, d, 0x00D800D8; mul.lo.u32 d, d, 0x821; and.b32 d, d, 0x81C081C0;
        {"" if is_bf16 else to_fp16}
        mov.b32 {{low, high}}, $9; mov.b32 upper, {{low, low}}; mov.b32 lower, {{high, high}};
        {" ".join(scaling)}
        mov.b32 {{$0, $1}}, a; mov.b32 {{$2, $3}}, b; mov.b32 {{$4, $5}}, c; mov.b32 {{$6, $7}}, d;
    }}"""


@gluon.constexpr_function
def _decode_e4m3_ptx(uses_wgmma: bool) -> str:
    """Four codes ($4) times the scales of their two rows ($5), in bf16. In place they read as 2^-120 of their value."""
    return f"""{{
        .reg .b32 a, b, t, upper, lower; .reg .b16 low, high;
        and.b32 a, $4, 0x87F087F0;
        shl.b32 b, $4, 4; and.b32 b, b, 0x80F080F0; shr.u32 t, $4, 4; lop3.b32 b, t, 0x07000700, b, 0xEA;
        mov.b32 {{low, high}}, $5; mov.b32 upper, {{low, low}}; mov.b32 lower, {{high, high}};
        {times_ptx(True, uses_wgmma, "a", "upper")} {times_ptx(True, uses_wgmma, "b", "lower")}
        mov.b32 {{$0, $1}}, a; mov.b32 {{$2, $3}}, b;
    }}"""


@gluon.constexpr_function
def _scale_ptx(is_bf16: bool, is_mx: bool, uses_wgmma: bool, byte: int) -> str:
    """Byte `byte` of each half of $1, as a pair of 16-bit floats."""
    by_fma = "{ .reg .b32 minus; mov.b32 minus, 0xBF80BF80; fma.rn.bf16x2 $0, c, minus, t; }"
    subtract = "sub.rn.bf16x2 $0, t, c;" if uses_wgmma else by_fma
    place, finish = {
        (True, True): (7, "and.b32 $0, t, 0x7F807F80;"),
        # An all-zero block may have any scale, which must not come out as inf.
        (False, True): (10, "and.b32 t, t, 0x7C007C00; mov.b32 c, 0x78007800; min.f16x2 $0, t, c;"),
        # (t & mask) | c adds the bias. Subtracting c takes byte 0 to zero and is too small to move the others.
        (True, False): (4, "mov.b32 c, 0x70007000; lop3.b32 t, t, 0x0FF00FF0, c, 0xEA; " + subtract),
        (False, False): (7, "and.b32 $0, t, 0x7F807F80;"),
    }[is_bf16, is_mx]
    left = place - 8 * byte
    shift = f"shl.b32 t, $1, {left};" if left > 0 else f"shr.u32 t, $1, {-left};"
    return f"{{ .reg .b32 t, c; {shift} {finish} }}"


@gluon.constexpr_function
def _strip_bases(strips: int, warps: int) -> tuple[list[list[int]], list[list[int]]]:
    """Strips go to groups of four warps first; any left over repeat in each thread's registers."""
    bases = [[1 << bit, 0, 0] for bit in range(strips.bit_length() - 1)]
    groups = (warps // 4).bit_length() - 1
    return bases[:groups], bases[groups:]


@gluon.constexpr_function
def _codes_layout(strips: int, warps: int, pieces: int) -> gl.DistributedLinearLayout:
    in_warps, in_registers = _strip_bases(strips, warps)
    registers = [[0, 0, 1], [0, 0, 2]] + [[0, 2, 0]] * (pieces == 4) + in_registers
    lanes = [[0, 0, 4 << bit] for bit in range(5)]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 0, 128], [0, 1, 0], *in_warps], [], [strips, pieces, 256])


@gluon.constexpr_function
def _scales_layout(strips: int, warps: int, words: int) -> gl.DistributedLinearLayout:
    in_warps, in_registers = _strip_bases(strips, warps)
    registers = [[0, 0, 1]] * (words - 1) + in_registers
    rows = [[0, 0, words << bit] for bit in range(5)]
    lanes = [[0, 0, 0], [0, 0, 0], *rows[:3]]  # the four lanes of a row share its scales
    return gl.DistributedLinearLayout(registers, lanes, rows[3:] + in_warps, [], [strips, 1, 32 * words])


@gluon.jit
def load_chunk(
    codes: gl.shared_memory_descriptor, scales: gl.shared_memory_descriptor, CHUNK: gl.constexpr
) -> gl.tuple:
    """This thread's code and scale words for one 64-column chunk of a pipeline slot."""
    STRIPS: gl.constexpr = codes.shape[0]
    WORDS: gl.constexpr = scales.shape[2] // 32
    PIECES: gl.constexpr = codes.shape[1] // scales.shape[1]
    return (
        codes.slice(PIECES * CHUNK, PIECES, dim=1).load(_codes_layout(STRIPS, gl.num_warps(), PIECES)),
        scales.slice(CHUNK, 1, dim=1).load(_scales_layout(STRIPS, gl.num_warps(), WORDS)),
    )


@gluon.jit
def _scale_pair(words: gl.tensor, PTX: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(PTX, "=r,r", [words], gl.int32, True, 1)


@gluon.jit
def decode_chunk(codes: gl.tensor, scales: gl.tensor, DTYPE: gl.constexpr, MMA: gl.constexpr) -> gl.tensor:
    """The [rows, 64] operand. Its values are exact: NVFP4's times 2^-7; MXFP4's times 2, and MXFP8's times 2^7,
    over the row's top scale.
    """
    STRIPS: gl.constexpr = codes.shape[0]
    BLOCKS: gl.constexpr = scales.shape[2] // 16
    IS_BF16: gl.constexpr = gl.bfloat16 == DTYPE
    IS_MX: gl.constexpr = BLOCKS == 2
    WGMMA: gl.constexpr = MMA.version[0] == 3
    IS_FP8: gl.constexpr = codes.shape[1] == 4
    if IS_FP8:
        codes = codes.reshape(STRIPS, BLOCKS, 128, 4).permute(0, 2, 1, 3)
    # [strip and warp, row, lane, block, word of the block]
    codes = codes.reshape(4 * STRIPS, 8, 4, BLOCKS, (8 if IS_FP8 else 4) // BLOCKS)
    even = _scale_pair(scales, _scale_ptx(IS_BF16, IS_MX, WGMMA, 0))
    pairs = gl.join(even, _scale_pair(scales, _scale_ptx(IS_BF16, IS_MX, WGMMA, 1)))
    shared_by_lanes: gl.constexpr = gl.SliceLayout(2, gl.SliceLayout(4, codes.type.layout))
    pairs = gl.convert_layout(pairs.reshape(4 * STRIPS, 8, BLOCKS), shared_by_lanes, assert_trivial=True)
    pairs, codes = gl.broadcast(gl.expand_dims(gl.expand_dims(pairs, 2), 4), codes)
    # The joins add [column + 1, row + 8], and for FP4 [column + 8].
    if IS_FP8:
        a0, a1, b0, b1 = gl.inline_asm_elementwise(
            _decode_e4m3_ptx(WGMMA), "=h,=h,=h,=h,r,r", [codes, pairs], (gl.int16,) * 4, True, 1
        )
        values = gl.join(gl.join(a0, a1), gl.join(b0, b1)).permute(0, 6, 1, 3, 4, 2, 5)
    else:
        a0, a1, b0, b1, c0, c1, d0, d1 = gl.inline_asm_elementwise(
            _decode_ptx(IS_BF16, WGMMA), "=h,=h,=h,=h,=h,=h,=h,=h,r,r", [codes, pairs], (gl.int16,) * 8, True, 1
        )
        values = gl.join(gl.join(gl.join(a0, a1), gl.join(b0, b1)), gl.join(gl.join(c0, c1), gl.join(d0, d1)))
        values = values.permute(0, 6, 1, 3, 4, 7, 2, 5)
    values = values.reshape(64 * STRIPS, 64).to(DTYPE, bitcast=True)
    return gl.convert_layout(values, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)


@gluon.constexpr_function
def _to_e4m3_ptx() -> str:
    """Eight codes ($2), by a table of the eight magnitudes that is made for their block's scale byte ($3).

    At the top scale, 254, a value v becomes v * 2^6, and each step down takes one from its exponent field.
    """
    low, high = 0x6C686000, 0x7C787470
    return f"""{{
        .reg .b32 low, high, index, sign;
        mad.lo.u32 low, $3, 0x08080800, {(low - 254 * 0x08080800) % 2**32};
        mad.lo.u32 high, $3, 0x08080808, {(high - 254 * 0x08080808) % 2**32};
        and.b32 index, $2, 0x77777777; shl.b32 sign, $2, 4;
        prmt.b32 $0, low, high, index; lop3.b32 $0, $0, $2, 0x80808080, 0xF8;
        shr.u32 index, index, 16;
        prmt.b32 $1, low, high, index; lop3.b32 $1, $1, sign, 0x80808080, 0xF8;
    }}"""


@gluon.jit
def decode_chunk_to_e4m3(codes: gl.tensor, scales: gl.tensor) -> gl.tensor:
    """Words of four e4m3 values: exactly MXFP4's times 2^6 / the row's top scale.

    Bytes that pass from one turn of a loop to the next would each take a register, so these stay words until used.
    """
    STRIPS: gl.constexpr = codes.shape[0]
    # [strip and warp, row, lane, block, row + 8]
    codes = codes.reshape(4 * STRIPS, 8, 4, 2, 2)
    shared_by_lanes: gl.constexpr = gl.SliceLayout(2, codes.type.layout)
    upper, lower = gl.join(scales & 0xFF, scales >> 8 & 0xFF), gl.join(scales >> 16 & 0xFF, scales >> 24 & 0xFF)
    each = gl.convert_layout(gl.join(upper, lower).reshape(4 * STRIPS, 8, 2, 2), shared_by_lanes, assert_trivial=True)
    each, codes = gl.broadcast(gl.expand_dims(each, 2), codes)
    # Not pure, so that it stays where the loop has put it.
    first, second = gl.inline_asm_elementwise(_to_e4m3_ptx(), "=&r,=&r,r,r", [codes, each], (gl.int32,) * 2, False, 1)
    return gl.join(first, second)


@gluon.jit
def as_e4m3_operand(words: gl.tensor, MMA: gl.constexpr) -> gl.tensor:
    """The [rows, 64] operand that decode_chunk_to_e4m3's words hold."""
    twice = gl.join(words, words)  # four copies make one call give a register of four bytes
    values = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [gl.join(twice, twice)], gl.int8, True, 4)
    # The joins have added [column + 16, column + 2, column + 1].
    values = values.permute(0, 4, 1, 3, 5, 2, 6, 7).reshape(16 * words.shape[0], 64)
    return gl.convert_layout(
        values.to(gl.float8e4nv, bitcast=True), gl.DotOperandLayout(0, MMA, 4), assert_trivial=True
    )
