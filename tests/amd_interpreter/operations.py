"""What arithmetic instructions compute, whether on scalars, vectors or packed pairs."""

import operator

import numpy as np

from amd_interpreter.registers import F32, U32, U64


def _bits(x):
    return x.view(f"u{x.itemsize}")


def _count(by, x):
    """Shifts use only the low bits of their count."""
    return (by & 8 * x.itemsize - 1).astype(x.dtype)


def shift_left(x, by):
    return x << _count(by, x)


def shift_right(x, by):
    return x >> _count(by, x)


def _max(a, b):
    """A NaN loses, and so does -0."""
    return np.where(a == b, (_bits(a) & _bits(b)).view(a.dtype), np.fmax(a, b))


def _min(a, b):
    return np.where(a == b, (_bits(a) | _bits(b)).view(a.dtype), np.fmin(a, b))


def _median(a, b, c):
    has_nan = (a != a) | (b != b) | (c != c)
    return np.where(has_nan, _min(_min(a, b), c), _max(_min(a, b), _min(_max(a, b), c)))


def fma(a, b, c):
    return a.astype(np.float64) * b + c


def without_subnormals(x, least=2.0**-126):
    return np.where(np.abs(x) < least, x * 0, x)


def _approximated(function):
    """The transcendental unit has no subnormals. It is off by up to one unit in the last place, and this is not."""
    return lambda x: without_subnormals(function(without_subnormals(x).astype(np.float64)))


def field(x, start, width):
    """Sign-extended if x is signed."""
    width = width.astype(np.int64)
    found = x.astype(np.int64) >> (start & 31).astype(np.int64) & (1 << width) - 1
    return found - (found << 1 & 1 << width) if x.dtype.kind == "i" else found


def _permute(high, low, selectors):
    """v_perm_b32: 0 to 7 select a byte, 8 to 11 the sign of a 16-bit word, 12 is 0, and the rest are 255."""
    both, result = high.astype(U64) << 32 | low, 0
    for at in (0, 8, 16, 24):
        chosen = (selectors >> at & 255).astype(U64)
        byte = both >> (chosen & 7) * 8 & 255
        if (chosen > 7).any():
            sign = (both >> (chosen & 3) * 16 + 15 & 1) * 255
            byte = np.select([chosen < 8, chosen < 12, chosen == 12], [byte, sign, U64(0)], U64(255))
        result = result | byte << at
    return result


def _reverse(x):
    return sum((x >> at & 1) << 31 - at for at in range(32))


def _leading_zeros(x):
    return np.where(x == 0, -1, 32 - np.frexp(x.astype(np.float64))[1])


def _trailing_zeros(x):
    return np.where(x == 0, -1, np.bitwise_count(~x & x - 1).astype(np.int32))


def _truncated(dtype):
    limits = np.iinfo(dtype)
    return lambda x: np.clip(np.nan_to_num(x.astype(np.float64)), limits.min, limits.max).astype(dtype)


def _wide(x):
    return x.astype(np.int64 if x.dtype.kind == "i" else U64)


def _low_24(x):
    return _wide(x << 8 >> 8)


def pair(low, high):
    """Two 16-bit values in a word."""
    return _bits(low).astype(U32) | _bits(high).astype(U32) << 16


def to_bf16(x):
    """The bits, rounded to nearest even."""
    bits = x.astype(F32).view(U32)
    return np.where(x != x, 0x7FFF, bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(np.uint16)


def from_bf16(bits):
    return (bits.astype(U32) << 16).view(F32)


def _dot_bf16(a, b, c):
    a_low, b_low, a_high, b_high, c = (without_subnormals(from_bf16(x)) for x in (a, b, a >> 16, b >> 16, c))
    return to_bf16(without_subnormals(fma(a_low, b_low, fma(a_high, b_high, c))))


def _f16_towards_zero(x):
    nearest = x.astype(np.float16)
    return np.where(np.abs(nearest) > np.abs(x), np.nextafter(nearest, np.float16(0)), nearest)


def _same(x):
    return x


# By the name before the type, which is that of the result and of every source.
OF_ONE_TYPE = {
    **dict.fromkeys(("mov", "accvgpr_read", "accvgpr_write", "accvgpr_mov"), _same),
    **dict.fromkeys(("mul", "mul_lo"), operator.mul),
    **dict.fromkeys(("fma", "fmac", "fmaak", "fmamk", "div_fmas"), fma),
    **dict.fromkeys(("andn2", "and_not1"), lambda a, b: a & ~b),
    **dict.fromkeys(("orn2", "or_not1"), lambda a, b: a | ~b),
    **dict.fromkeys(("bfrev", "brev"), _reverse),
    **dict.fromkeys(("rcp", "rcp_iflag"), _approximated(np.reciprocal)),
    **dict.fromkeys(("ffbl", "ctz_i32", "ff1_i32"), _trailing_zeros),
    **dict.fromkeys(("ffbh", "clz_i32"), _leading_zeros),
    **dict.fromkeys(("mad", "mad_legacy"), lambda a, b, c: a * b + c),
    "add": operator.add,
    "sub": operator.sub,
    "subrev": lambda a, b: b - a,
    "mul_hi": lambda a, b: _wide(a) * _wide(b) >> 32,
    "abs": np.abs,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "nor": lambda a, b: ~(a | b),
    "nand": lambda a, b: ~(a & b),
    "xnor": lambda a, b: ~(a ^ b),
    "add3": lambda a, b, c: a + b + c,
    "or3": lambda a, b, c: a | b | c,
    "xor3": lambda a, b, c: a ^ b ^ c,
    "xad": lambda a, b, c: (a ^ b) + c,
    "and_or": lambda a, b, c: a & b | c,
    "lshlrev": lambda by, x: shift_left(x, by),
    "lshrrev": lambda by, x: shift_right(x, by),
    "ashrrev": lambda by, x: shift_right(x, by),
    "lshl_add": lambda x, by, c: shift_left(x, by) + c,
    "lshl_or": lambda x, by, c: shift_left(x, by) | c,
    "add_lshl": lambda a, b, by: shift_left(a + b, by),
    "bfe": lambda x, start, width: field(x, start, width & 31),
    "bfi": lambda mask, a, b: mask & a | ~mask & b,
    "bfm": lambda width, start: shift_left(shift_left(np.ones_like(width), width) - 1, start),
    "bcnt_u32": lambda x, c: np.bitwise_count(x) + c,
    "alignbit": lambda high, low, by: (high.astype(U64) << 32 | low) >> (by & 31),
    "alignbyte": lambda high, low, by: (high.astype(U64) << 32 | low) >> (by & 3) * 8,
    "perm": _permute,
    "max": _max,
    "min": _min,
    "max3": lambda a, b, c: _max(_max(a, b), c),
    "min3": lambda a, b, c: _min(_min(a, b), c),
    "maxmin": lambda a, b, c: _min(_max(a, b), c),
    "minmax": lambda a, b, c: _max(_min(a, b), c),
    "med3": _median,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "maximum3": lambda a, b, c: np.maximum(np.maximum(a, b), c),
    "minimum3": lambda a, b, c: np.minimum(np.minimum(a, b), c),
    "rndne": np.rint,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "exp": _approximated(np.exp2),
    "log": _approximated(np.log2),
    "sqrt": _approximated(np.sqrt),
    "rsq": _approximated(lambda x: x**-0.5),
    # The last step of a division. Its steps together round correctly, so the quotient is taken from the operands.
    "div_fixup": lambda estimate, divisor, dividend: dividend / divisor,
}

# By the whole name: the types of the result and the sources, and the function.
OF_MIXED_TYPES = {
    "lshlrev_b64": ("u64 u32 u64", OF_ONE_TYPE["lshlrev"]),
    "lshrrev_b64": ("u64 u32 u64", OF_ONE_TYPE["lshrrev"]),
    "ashrrev_i64": ("i64 u32 i64", OF_ONE_TYPE["ashrrev"]),
    "lshl_add_u64": ("u64 u64 u32 u64", OF_ONE_TYPE["lshl_add"]),
    **{f"mul_{t}32_{t}24": (f"{t}32 {t}32 {t}32", lambda a, b: _low_24(a) * _low_24(b)) for t in "ui"},
    **{f"mul_hi_{t}32_{t}24": (f"{t}32 {t}32 {t}32", lambda a, b: _low_24(a) * _low_24(b) >> 32) for t in "ui"},
    **{f"mad_{t}32_{t}24": (f"{t}32 {t}32 {t}32 {t}32", lambda a, b, c: _low_24(a) * _low_24(b) + c) for t in "ui"},
    **{f"mad_{t}32_{t}16": (f"{t}32 {t}16 {t}16 {t}32", lambda a, b, c: _wide(a) * b + c) for t in "ui"},
    **{f"cvt_f32_{t}": (f"f32 {t}", _same) for t in ("f16", "f64", "i32", "u32")},
    **{f"cvt_f32_ubyte{at}": ("f32 u32", lambda x, at=at: x >> 8 * at & 255) for at in range(4)},
    **{f"cvt_{t}_f32": (f"{t} f32", _same) for t in ("f16", "f64")},
    **{f"cvt_{t}32_{t}16": (f"{t}32 {t}16", _same) for t in "ui"},
    "cvt_hi_f32_f16": ("f32 u32", lambda x: (x >> 16).astype(np.uint16).view(np.float16)),
    "cvt_f32_bf16": ("f32 u16", from_bf16),
    "cvt_i32_f32": ("i32 f32", _truncated(np.int32)),
    "cvt_u32_f32": ("u32 f32", _truncated(U32)),
    "cvt_pk_bf16_f32": ("u32 f32 f32", lambda a, b: pair(to_bf16(a), to_bf16(b))),
    "cvt_pk_f16_f32": ("u32 f32 f32", lambda a, b: pair(a.astype(np.float16), b.astype(np.float16))),
    **dict.fromkeys(
        ("cvt_pkrtz_f16_f32", "cvt_pk_rtz_f16_f32"),
        ("u32 f32 f32", lambda a, b: pair(_f16_towards_zero(a), _f16_towards_zero(b))),
    ),
    "pack_b32_f16": ("u32 f16 f16", pair),
    "pack_ll_b32_b16": ("u32 u16 u16", pair),
    "pack_lh_b32_b16": ("u32 u32 u32", lambda a, b: a & 0xFFFF | b & 0xFFFF0000),
    "pack_hl_b32_b16": ("u32 u32 u32", lambda a, b: a >> 16 | b << 16),
    "pack_hh_b32_b16": ("u32 u32 u32", lambda a, b: a >> 16 | b & 0xFFFF0000),
    "sext_i32_i8": ("i32 i32", lambda x: x << 24 >> 24),
    "sext_i32_i16": ("i32 i16", _same),
    "ldexp_f32": ("f32 f32 i32", np.ldexp),
    "frexp_mant_f32": ("f32 f32", lambda x: np.frexp(x)[0]),
    "frexp_exp_i32_f32": ("i32 f32", lambda x: np.frexp(x)[1]),
    "dot2_bf16_bf16": ("u16 u32 u32 u16", _dot_bf16),
}


def signature(name, sources):
    """The types of an operation's result and sources, and its function. None if there is no such operation."""
    if name in OF_MIXED_TYPES:
        kinds, function = OF_MIXED_TYPES[name]
        return kinds.split(), function
    stem, _, kind = name.rpartition("_")
    return ([kind] * (1 + sources), OF_ONE_TYPE[stem]) if stem in OF_ONE_TYPE else None


_RELATIONS = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: (a == a) & (b == b),
    "u": lambda a, b: (a != a) | (b != b),
}


def relation(name):
    """With an n before it, it is negated, and so holds for NaN."""
    return _RELATIONS[name] if name in _RELATIONS else lambda a, b, holds=_RELATIONS[name[1:]]: ~holds(a, b)


def is_in_class(x, classes):
    """The bits stand for signalling and quiet NaN, then for -inf, -normal, -subnormal and -0, and those mirrored."""
    size, limits = np.abs(x), np.finfo(x.dtype)
    rank = (size > 0).astype(U32) + (size >= limits.smallest_normal) + np.isinf(x)
    bit = np.where(x != x, _bits(x) >> limits.nmant - 1 & 1, np.where(np.signbit(x), 5 - rank, 6 + rank))
    return classes >> bit & 1 == 1
