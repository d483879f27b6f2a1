"""The quantize step as device code: a tile of float32 values to block scales and packed bytes.

It mirrors formats/codec.py rounding for rounding. No product here feeds a plain sum, so FMA fusion changes nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowcast.formats import scale_rules
from narrowcast.formats.catalog import Format
from narrowcast.kernels.common.decode import NAN_BITS, decode_block_scales, named_dtype

MIN_FP8_SCALE = tl.constexpr(scale_rules.MIN_FP8_SCALE)
MIN_NVFP4_BLOCK_SCALE = tl.constexpr(scale_rules.MIN_NVFP4_BLOCK_SCALE)
MIN_NVFP4_GLOBAL_SCALE = tl.constexpr(scale_rules.MIN_NVFP4_GLOBAL_SCALE)
ERROR_UNIT_BITS = tl.constexpr(scale_rules.ERROR_UNIT_BITS)
MAX_SQUARED_ERROR = tl.constexpr(scale_rules.MAX_SQUARED_ERROR)
INF_BITS = tl.constexpr(0x7F800000)


class Rounding(NamedTuple):
    """The compile-time constants that quantizing needs beyond an Encoding."""

    max: float
    max_exponent: int
    carry: int
    convert: str  # "ptx" or "triton" for the chip's instruction; "ramps" (FP4 in PTX) or "" for arithmetic
    first_step: int = 0  # the "mse" rule's search, if it is not empty
    last_step: int = 0
    lowest_code: int = 0
    highest_code: int = 0


def rounding_of(format: Format, rule: str | None, convert: str) -> Rounding:
    element, kind = format.element, format.scale_type
    search = (*scale_rules.SEARCH_STEPS[kind], *scale_rules.SEARCH_CODES[kind]) if rule == "mse" else ()
    carry = scale_rules.mx_carry(rule, element) if kind == "e8m0" else 0
    return Rounding(element.max, element.max_exponent, carry, convert, *search)


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Integers order these as floats do, with NaN on top: so their maximum never hides one."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def widen(x: tl.tensor, ROUNDING: tl.constexpr) -> tl.tensor:
    """To float32. For bf16 pairs, one instruction a value where the compiler spends one and a half."""
    if x.dtype == tl.bfloat16 and (ROUNDING.convert == "ptx" or ROUNDING.convert == "ramps"):
        PTX: tl.constexpr = "{ .reg .b32 t; mul.lo.u32 t, $2, 65536; and.b32 $1, $2, 0xFFFF0000; mov.b32 $0, t; }"
        return tl.inline_asm_elementwise(PTX, "=r,=r,r", [x], tl.int32, True, 2).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def amax_bits(x: tl.tensor, ROUNDING: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    # NVIDIA has this maximum, abs included, in one instruction.
    if ROUNDING.convert == "ptx" or ROUNDING.convert == "ramps":
        return magnitude_bits(tl.reduce(tl.abs(x.to(tl.float32)), AXIS, _larger))
    else:
        return tl.max(magnitude_bits(x.to(tl.float32)), AXIS)


@triton.jit
def row_amax_bits(x: tl.tensor, ROUNDING: tl.constexpr) -> tl.tensor:
    """Halves 16-bit rows while still packed, so that their float32 copies need not stay in registers."""
    if ROUNDING.convert == "ptx" and x.dtype != tl.float32:
        first, second = tl.split(x.reshape(x.shape[0], x.shape[1] // 16, 2, 8).permute(0, 1, 3, 2))
        PTX: tl.constexpr = "max.NaN.xorsign.abs." + ("bf16x2" if x.dtype == tl.bfloat16 else "f16x2") + " $0, $1, $2;"
        x = tl.inline_asm_elementwise(PTX, "=r,r,r", [first, second], x.dtype, True, 2).reshape(
            x.shape[0], x.shape[1] // 2
        )
    largest = amax_bits(x, ROUNDING, 1)
    if x.shape[0] == 1:  # a scalar has no layout, which could otherwise drag the whole row through shared memory
        return tl.full([1, 1], tl.max(largest), tl.int32)
    else:
        return largest[:, None]


@triton.jit
def _at_least(x: tl.tensor, LEAST: tl.constexpr) -> tl.tensor:
    least = tl.full(x.shape, LEAST, tl.float32)
    return tl.where(x < least, least, x)  # keeps NaN


@triton.jit
def scale_of(largest: tl.tensor, FORMAT: tl.constexpr, ROUNDING: tl.constexpr) -> tl.tensor:
    """An FP8 scale, or NVFP4's global scale."""
    amax = largest.to(tl.float32, bitcast=True)
    if FORMAT.block_scale == "e4m3":
        return _at_least(divide(amax, 2688.0), MIN_NVFP4_GLOBAL_SCALE)
    else:
        scale = _at_least(divide(amax, ROUNDING.max), MIN_FP8_SCALE).to(tl.int32, bitcast=True)
        return tl.where(largest > INF_BITS, NAN_BITS, scale).to(tl.float32, bitcast=True)


@triton.jit
def _rounding_magic(magnitude: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """A float whose last place is one step of the narrow type here, and whose low bits hold the binade's first code."""
    DROPPED: tl.constexpr = 23 - FORMAT.mantissa_bits
    LOWEST: tl.constexpr = 128 - FORMAT.bias
    exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) >> 23, LOWEST)
    bits = exponent * ((1 << 23) + (1 << FORMAT.mantissa_bits)) + ((DROPPED << 23) - (LOWEST << FORMAT.mantissa_bits))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _round_to_codes(x: tl.tensor, FORMAT: tl.constexpr, ROUNDING: tl.constexpr) -> tl.tensor:
    """Int32 with a code in the low byte, and anything above it."""
    SIGN: tl.constexpr = 1 << (FORMAT.bits - 1)
    magnitude = tl.minimum(tl.abs(x), ROUNDING.max)
    codes = (magnitude + _rounding_magic(magnitude, FORMAT)).to(tl.int32, bitcast=True)
    signed = codes | (x.to(tl.int32, bitcast=True) >> (32 - FORMAT.bits) & SIGN)
    if FORMAT.specials == "fnuz":
        return tl.where(x != x, 0x80, tl.where(codes & 0xFF == 0, 0, signed))
    else:
        return tl.where(x != x, 0 if FORMAT.specials == "none" else 0x7F, signed)


@triton.constexpr_function
def _convert_ptx(element: str) -> str:
    """Four bytes from four values, or for FP4 from four low and four high ones."""
    convert = f"cvt.rn.satfinite.{element}x2.f32"
    if element == "e2m1":
        converts = "".join(f"{convert} b{at}, ${at + 5}, ${at + 1}; " for at in range(4))
        return f"{{ .reg .b8 b<4>; {converts}mov.b32 $0, {{b0, b1, b2, b3}}; }}"
    return f"{{ .reg .b16 a, b; {convert} a, $2, $1; {convert} b, $4, $3; mov.b32 $0, {{a, b}}; }}"


@triton.constexpr_function
def _ramps_ptx() -> str:
    """Four bytes of FP4 from four low and four high values, in eight instructions a value, on the fastest pipe.

    The magnitude's code is a sum of three ramps, over 0 to 2, 2 to 4 and 4 to 6, rounded to an integer by
    being added to 2^23. Saturation takes NaN to 0.
    """
    steps, surplus = "", 0
    for value in (8, 4, 7, 3, 6, 2, 5, 1):
        steps += f"abs.f32 a, ${value}; mov.f32 code, 8388608.0;"
        for start, rise in ((0.0, 4.0), (-1.0, 2.0), (-2.0, 1.0)):
            steps += f"fma.rn.sat.f32 ramp, a, 0.5, {start}; fma.rn.f32 code, ramp, {rise}, code;"
        steps += f"mov.b32 t, ${value}; shf.l.wrap.b32 word, t, word, 1; mov.b32 t, code; mad.lo.u32 word, word, 8, t;"
        surplus = (surplus * 16 + 0x4B000000) % 2**32  # what the bits of 2^23 add up to
    return f"{{ .reg .f32 a, ramp, code; .reg .b32 t, word; mov.b32 word, 0; {steps} sub.u32 $0, word, {surplus}; }}"


@triton.jit
def pairs(x: tl.tensor) -> tl.tuple:
    return tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))


@triton.jit
def to_bytes(x: tl.tensor, FORMAT: tl.constexpr, ROUNDING: tl.constexpr) -> tl.tensor:
    """Round scaled values: two FP4 codes a byte, or one of any other type."""
    if ROUNDING.convert == "ramps":
        low, high = pairs(x)
        return tl.inline_asm_elementwise(_ramps_ptx(), "=r,f,f,f,f,f,f,f,f", [low, high], tl.uint8, True, 4)
    elif ROUNDING.convert == "ptx":
        if FORMAT.specials == "none":
            x = tl.where(x != x, 0.0, x)  # the instruction would write the largest code
        if FORMAT.bits == 4:
            low, high = pairs(x)
            return tl.inline_asm_elementwise(
                _convert_ptx(FORMAT.element), "=r,f,f,f,f,f,f,f,f", [low, high], tl.uint8, True, 4
            )
        else:
            return tl.inline_asm_elementwise(_convert_ptx(FORMAT.element), "=r,f,f,f,f", [x], tl.uint8, True, 4)
    elif ROUNDING.convert == "triton":
        codes = (
            tl.clamp(x, -ROUNDING.max, ROUNDING.max).to(named_dtype(FORMAT.hardware_type)).to(tl.uint8, bitcast=True)
        )
        return tl.where(x != x, 0x80 if FORMAT.specials == "fnuz" else 0x7F, codes).to(tl.uint8)
    else:
        codes = _round_to_codes(x, FORMAT, ROUNDING)
        if FORMAT.bits == 4:
            low, high = pairs(codes)
            codes = low + high * 16
        return codes.to(tl.uint8)


@triton.jit
def store_bytes(
    row_starts: tl.tensor,
    first: tl.tensor,
    row_bytes: tl.tensor,
    rows_inside: tl.tensor,
    data: tl.tensor,
    FORMAT: tl.constexpr,
) -> None:
    """Store what `to_bytes` made of the columns from `first` on."""
    if FORMAT.bits == 6:
        low, high = pairs(data.to(tl.int32))
        low, high = pairs(low | high << 6)
        word = low | high << 12
        at = first // 4 * 3 + 3 * tl.arange(0, word.shape[1])[None, :]
        for byte in tl.static_range(3):
            tl.store(row_starts + at + byte, (word >> 8 * byte).to(tl.uint8), mask=rows_inside & (at < row_bytes))
    else:
        BYTES: tl.constexpr = data.shape[1]
        at = first // (BYTES * 8 // FORMAT.bits) * BYTES + tl.arange(0, BYTES)[None, :]
        tl.store(row_starts + at, data, mask=rows_inside & (at < row_bytes))


@triton.jit
def _multipliers(scales: tl.tensor, row_scales: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT.block_scale == "e8m0":
        return decode_block_scales((254 - scales) & 0xFF, FORMAT)  # the exact reciprocal; NaN stays NaN
    else:
        factors = tl.where(scales == 0x7F, NAN_BITS, (scales + (120 << 3)) << 20).to(tl.float32, bitcast=True)
        return divide(divide(1.0, row_scales), factors)


@triton.jit
def _squared_error(
    blocks: tl.tensor,
    scales: tl.tensor,
    default: tl.tensor,
    row_scales: tl.tensor,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> tl.tensor:
    scaled = tl.abs(blocks * _multipliers(scales, row_scales, FORMAT)[:, :, None])
    magnitude = tl.minimum(scaled, ROUNDING.max)
    magic = _rounding_magic(magnitude, FORMAT)
    unit = tl.div_rn(decode_block_scales(scales, FORMAT), decode_block_scales(default, FORMAT))
    errors = (magnitude + magic - magic - scaled) * (unit * 2.0 ** (ERROR_UNIT_BITS - ROUNDING.max_exponent))[
        :, :, None
    ]
    errors *= errors
    return tl.sum(tl.where(errors < MAX_SQUARED_ERROR, errors, MAX_SQUARED_ERROR).to(tl.int32), 2)


@triton.jit
def _nvfp4_scales(largest: tl.tensor, global_scales: tl.tensor) -> tl.tensor:
    # Dividing zero takes a slow path, and this stand-in ends at the same floor.
    amax = tl.where(largest == 0, global_scales * MIN_NVFP4_BLOCK_SCALE, largest.to(tl.float32, bitcast=True))
    wanted = divide(divide(amax, 6.0), global_scales)
    # Never subnormal in e4m3, so rounding is a carry out of the 20 bits that it drops.
    bits = tl.minimum(tl.maximum(wanted, MIN_NVFP4_BLOCK_SCALE), 448.0).to(tl.int32, bitcast=True)
    is_spoilt = (largest >= INF_BITS) | (wanted != wanted)
    return tl.where(is_spoilt, 0x7F, ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3))


@triton.jit
def scale_blocks(values: tl.tensor, row_scales: tl.tensor, FORMAT: tl.constexpr, ROUNDING: tl.constexpr) -> tl.tuple:
    """Values brought into the element's range, and their [rows, blocks] scales. `row_scales` is [rows, 1] or one."""
    ROWS: tl.constexpr = values.shape[0]
    COLS: tl.constexpr = values.shape[1]
    blocks = widen(values, ROUNDING).reshape(ROWS, COLS // FORMAT.block_cols, FORMAT.block_cols)
    largest = amax_bits(blocks, ROUNDING, 2)
    if FORMAT.block_scale == "float32":
        if FORMAT.block_rows > 1:  # the tile is one block high
            largest = tl.broadcast_to(tl.max(largest, 0, keep_dims=True), largest.shape)
        scales = scale_of(largest, FORMAT, ROUNDING)
        return divide_by_shared(blocks, scales[:, :, None], ROUNDING).reshape(ROWS, COLS), scales
    else:
        if FORMAT.block_scale == "e8m0":
            scales = tl.where(
                largest >= INF_BITS, 255, tl.maximum(((largest + ROUNDING.carry) >> 23) - ROUNDING.max_exponent, 0)
            )
        else:
            scales = _nvfp4_scales(largest, row_scales)
        if ROUNDING.first_step < ROUNDING.last_step:
            default = scales + 0
            least = _squared_error(blocks, default, default, row_scales, FORMAT, ROUNDING)
            for step in range(ROUNDING.first_step, ROUNDING.last_step + 1):
                tried = tl.minimum(tl.maximum(default + step, ROUNDING.lowest_code), ROUNDING.highest_code)
                error = _squared_error(blocks, tried, default, row_scales, FORMAT, ROUNDING)
                scales, least = tl.where(error < least, tried, scales), tl.minimum(error, least)
        return (blocks * _multipliers(scales, row_scales, FORMAT)[:, :, None]).reshape(ROWS, COLS), scales.to(tl.uint8)


@triton.jit
def inf_to_nan(x: tl.tensor) -> tl.tensor:
    """Rounding saturates, so under a scale that x did not set an infinity would become an ordinary number."""
    return x * 0.0 + x


@triton.jit
def divide(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Correctly rounded, which Triton's `/` is not."""
    x, divisor = tl.broadcast(tl.cast(x, tl.float32), tl.cast(divisor, tl.float32))
    return tl.div_rn(x, divisor)


@triton.jit
def divide_by_shared(
    x: tl.tensor, scale: tl.tensor, ROUNDING: tl.constexpr, MAY_OVERFLOW: tl.constexpr = True
) -> tl.tensor:
    """`divide` for many values over one scale, which may differ only where FP8 underflows anyway.

    With a convert instruction the division is most of the work, so the values share one reciprocal,
    and one Newton step makes each quotient correctly rounded.
    """
    if ROUNDING.convert == "":
        return divide(x, scale)
    else:
        # A power of two brings the scale near 1, so that the remainder cannot underflow.
        shift = tl.maximum((254 << 23) - (scale.to(tl.int32, bitcast=True) & INF_BITS), 1 << 23).to(
            tl.float32, bitcast=True
        )
        x, scale = x * shift, scale * shift
        reciprocal = divide(1.0, scale)
        estimate = x * reciprocal
        if not MAY_OVERFLOW:  # only an infinite scale could then spoil a remainder, and it needs none
            scale = tl.where(reciprocal == 0, 0.0, scale)
        shortfall = tl.fma(estimate, tl.broadcast(scale, x)[0], x * -1.0)
        quotient = tl.fma(shortfall, tl.broadcast(reciprocal * -1.0, x)[0], estimate)
        # inf has no remainder.
        return tl.where(shortfall == shortfall, quotient, estimate) if MAY_OVERFLOW else quotient
