"""Flash attention over a plain or packed cache, for one token or many.

A thread block takes a tile of queries and a stretch of positions of one KV head. The tile's rows are the heads of that
head's group for one token, then for the next, so a group reads the cache once. Scores are in units of log 2.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowcast.compat.triton_internals import specialized_by_field
from narrowcast.kernels.common.decode import named_dtype
from narrowcast.kernels.common.encode import magnitude_bits
from narrowcast.kernels.portable import attention_split as split
from narrowcast.kernels.portable.heads import Heads, NormArgs, head_start, load_heads, positioned
from narrowcast.kernels.portable.kv_cache import (
    Cache,
    from_planes,
    load_planes,
    prefetch_tokens,
    store_tokens,
    to_planes,
)
from narrowcast.kernels.portable.overlap import let_next_kernel_start, prefetch, wait_for_previous_kernel
from narrowcast.kernels.portable.pages import Pages, Places, find_tile, knowing, place_of, places_from
from narrowcast.kernels.portable.write_cache import NewHeads, Sequences

LOG2_E = tl.constexpr(1.4426950408889634)


class Shape(NamedTuple):
    """The kernel's own compile-time constants."""

    kv_heads: int
    group: int
    queries: int  # in a tile
    kept: int  # of those, how many can be real
    step: int  # positions at a time
    stages: int
    unsplit: int  # positions that are left to one block
    least: int  # positions worth a block of their own, once a context is split
    batch: int  # at least its rows, if they share the spare blocks by length; else 0
    parts_at_once: int
    one_token: bool
    writes: bool  # whether it writes that one token to the cache first
    has_sinks: bool
    has_softcap: bool
    ahead: int  # positions to prefetch


class Sizes(NamedTuple):
    has_starts: tl.tensor
    rows: tl.tensor
    tokens: tl.tensor
    capacity: tl.tensor
    window: tl.tensor
    spare: tl.tensor  # blocks, as attention_split.py counts them


class Queries(NamedTuple):
    planes: tl.tuple
    factors: tl.tensor  # [queries, 1]: from a product to a score
    value_planes: tl.tuple  # the same two for `qv`; no planes without it
    value_factors: tl.tensor
    positions: tl.tensor  # [queries, 1]
    earliest: tl.tensor  # of those
    latest: tl.tensor


@triton.jit
def _in_range(q: tl.tensor, KEYS: tl.constexpr) -> tl.tuple:
    """Queries in the type that the keys multiply as, and the powers of two by which that has divided them."""
    if q.dtype == named_dtype(KEYS.multiplies_as):
        return q, tl.full([q.shape[0], 1], 1.0, tl.float32)
    else:
        q = q.to(tl.float32)
        exponent = tl.minimum(tl.maximum(tl.max(magnitude_bits(q), 1, keep_dims=True) >> 23, 1), 253)
        q *= (254 - exponent << 23).to(tl.float32, bitcast=True)
        return q.to(tl.float16), (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _products(query_planes: tl.tuple, planes: tl.tuple) -> tl.tensor:
    products = tl.zeros([query_planes[0].shape[0], planes[0].shape[0]], tl.float32)
    for plane in tl.static_range(len(planes)):
        products = tl.dot(query_planes[plane], planes[plane].T, products, input_precision="ieee")
    return products


@triton.jit
def _weighted_sums(
    queries: Queries,
    keys: Cache,
    values: Cache,
    pages: Pages,
    row: tl.tensor,
    head: tl.tensor,
    stretch: split.Stretch,
    window: tl.tensor,
    softcap: tl.tensor,
    SHAPE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PAGING: tl.constexpr,
) -> tl.tuple:
    """The values' weighted sums, the score that has weight 1, and the weights' total."""
    QUERIES: tl.constexpr = SHAPE.queries
    STEP: tl.constexpr = SHAPE.step
    SIZE: tl.constexpr = VALUES.padded
    sums = to_planes(tl.zeros([QUERIES, SIZE], tl.float32), VALUES.planes)
    largest = tl.full([QUERIES], split.LOWEST, tl.float32)
    # One token's warps share its positions, so they add up their totals only at the end.
    totals = tl.zeros([QUERIES, STEP if SHAPE.one_token else 1], tl.float32)
    for first in tl.range(stretch.first, stretch.end, SHAPE.step, num_stages=SHAPE.stages):
        places, inside = (
            places_from(pages, row, first, stretch.end, STEP, PAGING),
            first + tl.arange(0, STEP) < stretch.end,
        )
        key_planes = load_planes(keys, places, head, inside, KEYS)
        value_planes = load_planes(values, places, head, inside, VALUES)
        scores = _products(queries.planes, key_planes) * queries.factors
        if KEYS.by_token:
            scores *= tl.load(head_start(keys.token_scales, places.page, head, places.at), inside, 0.0)[None, :]
        if len(queries.value_planes) > 0:
            more = _products(queries.value_planes, value_planes) * queries.value_factors
            if VALUES.by_token:
                more *= tl.load(head_start(values.token_scales, places.page, head, places.at), inside, 0.0)[None, :]
            scores += more
        if SHAPE.has_softcap:
            scores = softcap * LOG2_E * (1.0 - 2.0 / (tl.exp2(scores * (2.0 / softcap)) + 1.0))
        if SHAPE.one_token:
            scores = tl.where(inside[None, :], scores, float("-inf"))
        elif (first + SHAPE.step > tl.minimum(queries.earliest + 1, stretch.end)) | (first + window <= queries.latest):
            offsets, own = tl.arange(0, STEP)[None, :], queries.positions - first
            is_seen = (offsets <= tl.minimum(own, stretch.end - 1 - first)) & (offsets > own - window)
            scores = tl.where(is_seen, scores, float("-inf"))
        heights = scores
        if VALUES.by_token:  # a weight is multiplied by its token's scale, and that product must fit 16 bits
            scales = tl.load(head_start(values.token_scales, places.page, head, places.at), inside, 0.0)[None, :]
            heights += tl.maximum((magnitude_bits(scales) >> 23) - 127, -60).to(tl.float32)
        new_largest = tl.maximum(largest, tl.max(heights, 1))
        weights, decay = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)[:, None]
        totals = tl.fma(totals, decay, weights if SHAPE.one_token else tl.sum(weights, 1, keep_dims=True))
        if VALUES.by_token:
            weights *= scales
        weights = weights.to(named_dtype(VALUES.multiplies_as))
        new_sums: tl.tuple = ()
        for plane in tl.static_range(len(value_planes)):
            new_sums += (tl.dot(weights, value_planes[plane], sums[plane] * decay, input_precision="ieee"),)
        sums, largest = new_sums, new_largest
    return from_planes(sums), largest[:, None], tl.sum(totals, 1, keep_dims=True)


@triton.jit
def _means(sums: tl.tensor, total: tl.tensor) -> tl.tensor:
    return sums * (1.0 / tl.where(total == 0, 1.0, total))


@triton.jit
def _finish(
    out: tl.tensor,
    sums: tl.tensor,
    largest: tl.tensor,
    total: tl.tensor,
    sinks: tl.tensor,
    first_token: tl.tensor,
    head: tl.tensor,
    first_query: tl.tensor,
    tokens: tl.tensor,
    SHAPE: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    query, at = first_query + tl.arange(0, sums.shape[0])[:, None], tl.arange(0, sums.shape[1])[None, :]
    token, heads = query // SHAPE.group, head * SHAPE.group + query % SHAPE.group
    if SHAPE.has_sinks:
        total += tl.exp2(tl.load(sinks + heads).to(tl.float32) * LOG2_E - largest)
    starts = out + ((tl.cast(first_token, tl.int64) + token) * (SHAPE.kv_heads * SHAPE.group) + heads) * SIZE
    tl.store(starts + at, _means(sums, total), (token < tokens) & (at < SIZE))


@triton.jit
def _locate(
    batch: split.Batch, place: tl.tensor, first_query: tl.tensor, tokens: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """The block's share and stretch, and the positions of its first and last queries."""
    share = split.share_of(batch, place, SHAPE.batch)
    earliest = share.length - tokens + first_query // SHAPE.group
    latest = tl.minimum(share.length - tokens + (first_query + SHAPE.queries - 1) // SHAPE.group, share.length - 1)
    first = tl.maximum(share.start, earliest + 1 - batch.window)
    return share, split.stretch_of(share, first, latest + 1, SHAPE.unsplit, SHAPE.least), earliest, latest


@specialized_by_field
@triton.jit(do_not_specialize=["sizes"], do_not_specialize_on_alignment=["sequences", "starts", "sinks"])
def attention(
    keys: Cache,
    values: Cache,
    new: NewHeads,
    sequences: Sequences,
    q: Heads,
    q_norm: NormArgs,
    qv: Heads,
    starts: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    sizes: Sizes,
    scale: tl.tensor,
    softcap: tl.tensor,
    SHAPE: tl.constexpr,
    Q_POSITIONING: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    K_POSITIONING: tl.constexpr,
    V_POSITIONING: tl.constexpr,
    PAGING: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    let_next_kernel_start(OVERLAPS and not SHAPE.writes)
    has_starts, rows, tokens, capacity, window, spare = sizes
    if SHAPE.one_token:
        tokens = 1
    tiles = (tokens * SHAPE.group + SHAPE.queries - 1) // SHAPE.queries
    if PAGING.is_ragged:  # a column has the blocks of one row only
        tiles += rows - 1
    columns, block = SHAPE.kv_heads * tiles, tl.program_id(0)
    head, place = block % SHAPE.kv_heads, block // columns
    tile = tiles - 1 - block // SHAPE.kv_heads % tiles  # the last see most, so they start first
    begin, first_query = 0, tile * SHAPE.queries
    if PAGING.is_ragged:
        row, begin, tokens, first_query = find_tile(sequences.ends, rows, tile, SHAPE.group, SHAPE.queries)
        place += row * (1 + spare)
    batch = split.Batch(sequences.lengths, starts, has_starts, rows, capacity, window, spare)
    pages = Pages(sequences.table, capacity, ())
    row = split.even_row(batch, place)
    # Lengths that are still to be written only waste the prefetch.
    if PAGING.size > 0 or (OVERLAPS and SHAPE.ahead > 0):
        share, stretch, earliest, latest = _locate(batch, place, first_query, tokens, SHAPE)
    if PAGING.size > 0:
        row = share.row
        pages = knowing(pages, row, stretch.first, stretch.end - 1, PAGING)
    if OVERLAPS and SHAPE.ahead > 0:
        count = tl.where(share.index < stretch.parts, tl.minimum(stretch.end - stretch.first, SHAPE.ahead), 0)
        prefetch_tokens(keys, pages, share.row, head, stretch.first, count, KEYS, PAGING)
        prefetch_tokens(values, pages, share.row, head, stretch.first, count, VALUES, PAGING)
    if Q_POSITIONING.norm != "":
        prefetch(q_norm.weight, Q_POSITIONING.size, OVERLAPS)
    if K_POSITIONING.norm != "":
        prefetch(new.k_norm.weight, K_POSITIONING.size, OVERLAPS)
    if V_POSITIONING.norm != "":
        prefetch(new.v_norm.weight, V_POSITIONING.size, OVERLAPS)
    if SHAPE.has_sinks:
        prefetch(sinks, SHAPE.kv_heads * SHAPE.group, OVERLAPS)
    wait_for_previous_kernel(OVERLAPS)
    let_next_kernel_start(OVERLAPS and SHAPE.writes)  # between two matmuls, this order saves 0.4 us (H100)

    if PAGING.size == 0 and SHAPE.batch > 0:
        share, stretch, earliest, latest = _locate(batch, place, first_query, tokens, SHAPE)
        row = share.row
    query = first_query + tl.arange(0, SHAPE.queries)[:, None]
    token, heads = query // SHAPE.group, head * SHAPE.group + query % SHAPE.group
    loaded = load_heads(
        q, new.cos, new.sin, q_norm, row, heads, begin + token, token < tokens, Q_POSITIONING, SHAPE.one_token
    )
    if qv is not None:
        at_qv = tl.arange(0, VALUES.padded)[None, :]
        of_values = head_start(qv, row, heads, begin + token) + at_qv
        of_values = tl.load(of_values, (token < tokens) & (at_qv < VALUES.size), 0.0, volatile=SHAPE.one_token)
    if SHAPE.writes:
        only = tl.zeros([1, 1], tl.int32)
        new_key = load_heads(new.k, new.cos, new.sin, new.k_norm, row, head, only, only == 0, K_POSITIONING, True)
        new_value = load_heads(new.v, new.cos, new.sin, new.v_norm, row, head, only, only == 0, V_POSITIONING, True)
    key_scale = scale
    if KEYS.is_scaled and not KEYS.by_token:
        key_scale *= tl.load(head_start(keys.token_scales, row, head, 0), volatile=True)
    if VALUES.planes > 1 and not VALUES.by_token:
        value_scale = tl.load(head_start(values.token_scales, row, head, 0), volatile=True)
        scale *= value_scale
    # The row did not depend on the lengths, so all these loads are in flight together.
    if PAGING.size == 0 and SHAPE.batch == 0:
        share, stretch, earliest, latest = _locate(batch, place, first_query, tokens, SHAPE)
    if (share.index >= stretch.parts) | (first_query >= tokens * SHAPE.group):
        return
    first_block = block - share.index * columns
    old_count = tl.load(counters + first_block, stretch.parts > 1, 0, volatile=True)
    if SHAPE.writes:  # noqa: SIM102 (the first test is made by the compiler)
        if share.index == stretch.parts - 1:  # no other block reads that position
            page, at = place_of(pages, row, latest, PAGING)
            own, exists = Places(page, only + at), only + latest >= 0
            store_tokens(keys, own, head, exists, positioned(new_key, new.k_norm, K_POSITIONING), KEYS)
            store_tokens(values, own, head, exists, positioned(new_value, new.v_norm, V_POSITIONING), VALUES)
    in_range, units = _in_range(positioned(loaded, q_norm, Q_POSITIONING), KEYS)
    value_planes, value_units = (), units
    if qv is not None:
        of_values, value_units = _in_range(of_values, VALUES)
        value_planes = to_planes(of_values, VALUES.planes)
    if SHAPE.writes:
        tl.debug_barrier()
    positions = share.length - tokens + token
    factors, value_factors = units * (key_scale * LOG2_E), value_units * (scale * LOG2_E)
    queries = Queries(
        to_planes(in_range, KEYS.planes), factors, value_planes, value_factors, positions, earliest, latest
    )
    sums, largest, total = _weighted_sums(
        queries, keys, values, pages, row, head, stretch, window, softcap, SHAPE, KEYS, VALUES, PAGING
    )
    if VALUES.planes > 1 and not VALUES.by_token:
        sums *= value_scale
    if not PAGING.is_ragged:
        begin = tl.cast(row, tl.int64) * tokens
    if stretch.parts == 1:
        _finish(out, sums, largest, total, sinks, begin, head, first_query, tokens, SHAPE, VALUES.size)
    else:
        split.claim(counters + first_block, old_count)
        split.publish(partials, _means(sums, total), largest + tl.log2(total), SHAPE.kept)
        if split.arrives_last(counters + first_block, stretch.parts):
            whole = split.merged(
                partials, first_block, columns, stretch.parts, SHAPE.kept, VALUES.padded, SHAPE.parts_at_once
            )
            _finish(out, whole[0], whole[1], whole[2], sinks, begin, head, first_query, tokens, SHAPE, VALUES.size)
