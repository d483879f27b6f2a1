"""Norm new keys and values, rotate the keys, and write both at the end of the caches, on any GPU."""

from typing import Any

import triton
import triton.language as tl

from narrowcast.formats.catalog import ceil_div
from narrowcast.kernels.contract.entry import Entry, Tile, only_tile
from narrowcast.kernels.contract.launch import Launch, overlap_options
from narrowcast.kernels.contract.specs.write_cache import WriteCall, capacity_of
from narrowcast.kernels.portable.heads import (
    Heads,
    NormArgs,
    heads_of,
    load_heads,
    norm_args,
    positioned,
    positioning_of,
    rotary_args,
)
from narrowcast.kernels.portable.kv_cache import Cache, cache_args, store_tokens
from narrowcast.kernels.portable.overlap import let_next_kernel_start, wait_for_previous_kernel
from narrowcast.kernels.portable.pages import Pages, Places, find_tile, page_kind, places_from, ragged_tiles
from narrowcast.targets import Target

choose_tile = only_tile

_TOKENS_A_BLOCK = 8


def write_args(call: WriteCall, target: Target) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that a kernel which writes begins with, and their constants and options."""
    new = call.new
    keys, values = (cache_args(cache, new.k.dtype, target) for cache in (call.keys, call.values))
    k = heads_of(new.k)
    norms = (norm_args(new.k_norm, new.k), new.v_norm and norm_args(new.v_norm, new.v))
    args = (keys[0], values[0], k, heads_of(new.v), *rotary_args(new.rotary, k), *norms)
    options: dict[str, Any] = dict(
        zip(("K", "KE", "KR", "V", "VE", "VR"), keys[1:] + values[1:], strict=True)
    ) | overlap_options(target)
    options["KP"] = positioning_of(keys[1].size, keys[1].padded, new.rotary, new.k_norm)
    options["VP"] = positioning_of(values[1].size, values[1].padded, None, new.v_norm)
    options["P"] = page_kind(call.paging, call.keys.shape[2], target)
    lengths = call.lengths.contiguous()
    table, ends = (lengths, lengths) if call.paging is None else call.paging[:2]
    # A fused multiply-add would skip one of the rotation's roundings.
    return (*args, lengths, table, ends), options | {
        "OVERLAPS": target.overlaps_launches,
        "enable_fp_fusion": False,
    }


def plan(call: WriteCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    return [launch(call, target)]


def launch(call: WriteCall, target: Target) -> Launch:
    batch, heads, tokens, _ = call.new.k.shape
    args, options = write_args(call, target)
    options |= {"HEADS": heads, "COUNT": _TOKENS_A_BLOCK, "num_warps": 4}
    rows, tiles = len(call.lengths), batch * ceil_div(tokens, _TOKENS_A_BLOCK)
    if call.paging is not None:
        options["P"], tiles = options["P"]._replace(is_ragged=True), ragged_tiles(tokens, rows, _TOKENS_A_BLOCK)
    return Launch(write_cache, heads * tiles, (*args, rows, tokens, capacity_of(call.keys, call.paging)), options)


@triton.jit(
    do_not_specialize=["rows", "tokens", "capacity"], do_not_specialize_on_alignment=["lengths", "table", "ends"]
)
def write_cache(
    keys: Cache,
    values: Cache,
    k: Heads,
    v: Heads,
    cos: Heads,
    sin: Heads,
    k_norm: NormArgs,
    v_norm: NormArgs,
    lengths: tl.tensor,
    table: tl.tensor,
    ends: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    K: tl.constexpr,
    KE: tl.constexpr,
    KR: tl.constexpr,
    KP: tl.constexpr,
    V: tl.constexpr,
    VE: tl.constexpr,
    VR: tl.constexpr,
    VP: tl.constexpr,
    P: tl.constexpr,
    HEADS: tl.constexpr,
    COUNT: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    let_next_kernel_start(OVERLAPS)
    head, tile = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    if P.is_ragged:
        row, begin, tokens, first = find_tile(ends, rows, tile, 1, COUNT)
    else:
        tiles = tl.cdiv(tokens, COUNT)
        row, begin, first = tile // tiles, 0, tile % tiles * COUNT
    wait_for_previous_kernel(OVERLAPS)
    token = first + tl.arange(0, COUNT)[:, None]
    loaded = load_heads(k, cos, sin, k_norm, row, head, begin + token, token < tokens, KP, False)
    new_values = load_heads(v, cos, sin, v_norm, row, head, begin + token, token < tokens, VP, False)
    earlier = tl.minimum(tl.maximum(tl.load(lengths + row), 0), capacity) - tokens
    exists = (token < tokens) & (earlier + token >= 0)
    page, at = places_from(Pages(table, capacity, ()), row, earlier + first, earlier + tokens, COUNT, P)
    places = Places(page[:, None], at[:, None])
    store_tokens(keys, places, head, exists, positioned(loaded, k_norm, KP), K, KE, KR)
    store_tokens(values, places, head, exists, positioned(new_values, v_norm, VP), V, VE, VR)
