"""Device code that reads and writes a cache of keys or values.

Packed codes are read as 16-bit words, which the matrix units' loads can transpose as they cannot bytes. The first
code of every word makes up one plane of a tile, the second another, and so on; each plane is multiplied by itself.
A code times its block scale is exact in fp16, and a token's float32 scale is left to the caller.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowcast.formats.parts import Parts
from narrowcast.kernels.common.decode import decode_bits, e4m3_encoding, named_dtype
from narrowcast.kernels.common.encode import (
    INF_BITS,
    Rounding,
    divide,
    inf_to_nan,
    magnitude_bits,
    rounding_of,
    scale_blocks,
    scale_of,
    to_bytes,
)
from narrowcast.kernels.common.encoding import Encoding, encoding_of, triton_type
from narrowcast.kernels.contract.step_operands import is_scaled_by_token
from narrowcast.kernels.portable.heads import Heads, head_start, heads_of
from narrowcast.kernels.portable.overlap import prefetch
from narrowcast.kernels.portable.pages import Pages, Places, place_of
from narrowcast.targets import Target


class Cache(NamedTuple):
    """A part that the format lacks is never touched."""

    data: Heads
    block_scales: Heads
    token_scales: Heads


class Storage(NamedTuple):
    """A cache's compile-time constants."""

    size: int  # of a head
    padded: int
    stride: int  # between tokens: unlike an argument, this tells the compiler of any alignment
    multiplies_as: str
    planes: int = 1
    scale_stride: int = 0
    is_scaled: bool = False  # in float32
    by_token: bool = False  # whether that scale differs between tokens
    ptx: bool = False
    has_fp8: bool = False  # whether the chip converts it
    format: Encoding = Encoding()
    rounding: Rounding = Rounding(0.0, 0, 0, "")


def cache_args(cache: Tensor | Parts, dtype: torch.dtype, target: Target) -> tuple[Cache, Storage]:
    """`dtype` is the queries'."""
    size = cache.shape[3]
    if isinstance(cache, Tensor):
        data = heads_of(cache)
        storage = Storage(size, max(16, triton.next_power_of_2(size)), data.token_stride, triton_type(dtype))
        return Cache(data, data, data), storage
    format, data, row_scales = cache.format, heads_of(cache.codes), cache.row_scales
    assert row_scales is not None
    if any(each % 2 for each in (data.data.storage_offset(), *data[1:])):
        data = heads_of(data.data.clone(memory_format=torch.contiguous_format))
    block_scales = heads_of(cache.scales) if format.reach == "block" else data
    planes = 16 // format.element.bits
    storage = Storage(
        size,
        max(16 * planes, triton.next_power_of_2(size)),
        data.token_stride,
        "fp32" if dtype == torch.float32 else "fp16",
        planes,
        block_scales.token_stride,
        is_scaled=True,
        by_token=is_scaled_by_token(cache) or row_scales.stride(2) != 0,
        ptx=target.has("cuda") and format.element.specials != "fnuz",
        has_fp8=target.fp8 == "ocp",
        format=encoding_of(format, target),
        rounding=rounding_of(format, None, ""),
    )
    token_scales = Heads(row_scales, *row_scales.stride()[:3])
    if cache.shape[1] == 1:  # attention may take it for several
        token_scales = token_scales._replace(head_stride=0)
    return Cache(data, block_scales, token_scales), storage


@triton.constexpr_function
def _plane_ptx(element: str, converts: bool, plane: int) -> str:
    """Two words to one plane's pair of fp16 values. The assembler shares what the planes have in common."""
    if element == "e5m2":  # the upper half of an fp16
        return f"prmt.b32 $0, $1, 0, {(0x2404, 0x3414)[plane]};"
    if element == "e4m3" and converts:
        return (
            "{ .reg .b32 w; .reg .b16 h<2>; prmt.b32 w, $1, 0, 0x3120; mov.b32 {h0, h1}, w;"
            f"cvt.rn.f16x2.e4m3x2 $0, h{plane}; }}"
        )
    # With its sign at the top and its exponent at the bottom of fp16's, a code reads as value * 2^(bias - 15).
    bits, gap, magnitude, unit = (8, 1, 0x3F803F80, 0x5C005C00) if element == "e4m3" else (4, 3, 0x0E000E00, 0x74007400)
    steps = f"shl.b32 s, $1, {16 - bits * (plane + 1)}; shr.u32 m, s, {gap}; and.b32 m, m, {magnitude};"
    if element == "e4m3":  # NaN's code, all ones, carries into the exponent's top bit
        steps += "add.u32 n, m, 0x00800080; lop3.b32 m, n, 0x40004000, m, 0xEA;"
    steps += f"lop3.b32 m, s, 0x80008000, m, 0xEA; mov.b32 unit, {unit}; mul.rn.f16x2 $0, m, unit;"
    return f"{{ .reg .b32 s, m, n, unit; {steps} }}"


@triton.jit
def _decode(words: tl.tensor, PLANE: tl.constexpr, STORAGE: tl.constexpr) -> tl.tensor:
    """One plane. Of assembly with several results, Triton 3.8 would take all but the first through shared memory."""
    FORMAT: tl.constexpr = STORAGE.format
    if STORAGE.ptx:
        PTX: tl.constexpr = _plane_ptx(FORMAT.element, STORAGE.has_fp8, PLANE)
        return tl.inline_asm_elementwise(PTX, "=r,r", [words], tl.float16, True, 2)
    else:
        return decode_bits(words.to(tl.int32) >> PLANE * FORMAT.bits & 0xFF, FORMAT).to(tl.float16)


@triton.jit
def _block_factors(codes: tl.tensor, STORAGE: tl.constexpr) -> tl.tensor:
    if STORAGE.ptx and STORAGE.has_fp8:
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        return decode_bits(codes.to(tl.int32), e4m3_encoding()).to(tl.float16)


@triton.jit
def load_planes(cache: Cache, places: Places, head: tl.tensor, inside: tl.tensor, STORAGE: tl.constexpr) -> tl.tuple:
    """The planes [tokens, padded / planes] of the tokens at `places`; zero where they are not `inside`."""
    FORMAT: tl.constexpr = STORAGE.format
    COUNT: tl.constexpr = inside.shape[0]
    WORDS: tl.constexpr = STORAGE.padded // STORAGE.planes
    page, token, at = places.page[:, None], places.at[:, None].to(tl.int64), tl.arange(0, WORDS)[None, :]
    starts = head_start(cache.data, page, head, 0) + token * STORAGE.stride
    wanted = inside[:, None] & (at < STORAGE.size // STORAGE.planes)
    if STORAGE.planes == 1:
        return (tl.load(starts + at, wanted, 0.0),)
    else:
        words = tl.load(starts.to(tl.pointer_type(tl.int16)) + at, wanted, 0)
        PLANES: tl.constexpr = STORAGE.planes
        if FORMAT.block_scale != "none":
            BLOCKS: tl.constexpr = STORAGE.padded // FORMAT.block_cols
            block = tl.arange(0, BLOCKS)[None, :]
            scales = head_start(cache.block_scales, page, head, 0) + token * STORAGE.scale_stride
            exists = inside[:, None] & (block < (STORAGE.size + FORMAT.block_cols - 1) // FORMAT.block_cols)
            factors = _block_factors(tl.load(scales + block, exists, 0), STORAGE)
            factors = tl.broadcast_to(factors[:, :, None], (COUNT, BLOCKS, WORDS // BLOCKS)).reshape(COUNT, WORDS)
        planes: tl.tuple = ()
        for plane in tl.static_range(PLANES):
            values = _decode(words, plane, STORAGE)
            if FORMAT.block_scale != "none":
                values *= factors
            planes += (values.to(named_dtype(STORAGE.multiplies_as)),)
        return planes


@triton.jit
def prefetch_tokens(
    cache: Cache,
    pages: Pages,
    row: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    STORAGE: tl.constexpr,
    PAGING: tl.constexpr,
) -> None:
    """From two pages at most, and only of parts in which a head's tokens lie side by side."""
    for _ in tl.static_range(2 if PAGING.size > 0 else 1):
        page, at = place_of(pages, row, first, PAGING)
        taken = count
        if PAGING.size > 0:
            taken = tl.minimum(count, PAGING.size - at)
        prefetch(head_start(cache.data, page, head, at), taken * STORAGE.stride, STORAGE.stride <= STORAGE.size)
        if STORAGE.by_token:
            scales = cache.token_scales
            prefetch(head_start(scales, page, head, at), tl.where(scales.token_stride == 1, taken, 0), True)
        first, count = first + taken, count - taken


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    return tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))


@triton.jit
def to_planes(x: tl.tensor, PLANES: tl.constexpr) -> tl.tuple:
    if PLANES == 1:
        return (x,)
    elif PLANES == 2:
        return _halves(x)
    else:
        even, odd = _halves(x)
        first, third = _halves(even)
        second, fourth = _halves(odd)
        return first, second, third, fourth


@triton.jit
def from_planes(planes: tl.tuple) -> tl.tensor:
    if len(planes) == 1:
        return planes[0]
    elif len(planes) == 2:
        return tl.interleave(planes[0], planes[1])
    else:
        return tl.interleave(tl.interleave(planes[0], planes[2]), tl.interleave(planes[1], planes[3]))


@triton.jit
def store_tokens(
    cache: Cache, places: Places, head: tl.tensor, exists: tl.tensor, x: tl.tensor, STORAGE: tl.constexpr
) -> None:
    """Write `x`, [tokens, padded] and zero past the head's size, with the bytes that `quantize` gives it."""
    FORMAT: tl.constexpr = STORAGE.format
    ROUNDING: tl.constexpr = STORAGE.rounding
    if STORAGE.planes > 1:
        x, token_scales = x.to(tl.float32), head_start(cache.token_scales, places.page, head, places.at)
        if STORAGE.by_token:
            magnitudes = magnitude_bits(x)
            if FORMAT.block_scale != "none":  # a NaN spoils its own block only
                magnitudes = tl.where(magnitudes < INF_BITS, magnitudes, 0)
            scale = scale_of(tl.max(magnitudes, 1, keep_dims=True), FORMAT, ROUNDING)
            tl.store(token_scales, scale, exists)
        else:
            scale = tl.load(token_scales, exists, 1.0)
        if FORMAT.block_scale == "none":
            x = divide(inf_to_nan(x), scale)
        else:
            x, scales = scale_blocks(x, scale, FORMAT, ROUNDING)
            block = tl.arange(0, scales.shape[1])[None, :]
            is_used = exists & (block * FORMAT.block_cols < STORAGE.size)
            tl.store(head_start(cache.block_scales, places.page, head, places.at) + block, scales, is_used)
        x = to_bytes(x, FORMAT, ROUNDING)
    at = tl.arange(0, x.shape[1])[None, :]
    starts = head_start(cache.data, places.page, head, places.at)
    tl.store(starts + at, x, exists & (at < STORAGE.size * x.shape[1] // STORAGE.padded))
