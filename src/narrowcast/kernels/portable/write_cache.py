"""Norm new keys and values, rotate the keys, and write both at the end of the caches, on any GPU."""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowcast.compat.triton_internals import specialized_by_field
from narrowcast.formats.catalog import ceil_div
from narrowcast.kernels.contract.entry import Entry, Tile, only_tile
from narrowcast.kernels.contract.launch import Launch, overlap_options
from narrowcast.kernels.contract.specs.write_cache import WriteCall, capacity_of
from narrowcast.kernels.portable.heads import (
    Heads,
    NormArgs,
    Positioning,
    heads_of,
    load_heads,
    norm_args,
    positioned,
    positioning_of,
    rotary_args,
)
from narrowcast.kernels.portable.kv_cache import Cache, Storage, cache_args, store_tokens
from narrowcast.kernels.portable.overlap import let_next_kernel_start, wait_for_previous_kernel
from narrowcast.kernels.portable.pages import PageKind, Pages, Places, find_tile, page_kind, places_from, ragged_tiles
from narrowcast.targets import Target

choose_tile = only_tile

_TOKENS_A_BLOCK = 8


class NewHeads(NamedTuple):
    k: Heads
    v: Heads
    cos: Heads
    sin: Heads
    k_norm: NormArgs
    v_norm: tl.tuple  # NormArgs, or None


class Sequences(NamedTuple):
    lengths: tl.tensor
    table: tl.tensor  # these two are read only if there are pages
    ends: tl.tensor


class Writing(NamedTuple):
    """The compile-time constants of a kernel that writes."""

    keys: Storage
    values: Storage
    k_positioning: Positioning
    v_positioning: Positioning
    paging: PageKind


def write_args(call: WriteCall, target: Target) -> tuple[tuple[Cache, Cache, NewHeads, Sequences], Writing]:
    """The arguments that a kernel which writes begins with, and their constants."""
    new = call.new
    (keys, of_keys), (values, of_values) = (cache_args(each, new.k.dtype, target) for each in (call.keys, call.values))
    k, v_norm = heads_of(new.k), None if new.v_norm is None else norm_args(new.v_norm, new.v)
    lengths = call.lengths.contiguous()
    sequences = Sequences(lengths, *((lengths, lengths) if call.paging is None else call.paging[:2]))
    heads = NewHeads(k, heads_of(new.v), *rotary_args(new.rotary, k), norm_args(new.k_norm, new.k), v_norm)
    return (keys, values, heads, sequences), Writing(
        of_keys,
        of_values,
        positioning_of(of_keys.size, of_keys.padded, new.rotary, new.k_norm),
        positioning_of(of_values.size, of_values.padded, None, new.v_norm),
        page_kind(call.paging, call.keys.shape[2], target),
    )


def write_options(target: Target) -> dict[str, object]:
    """A fused multiply-add would skip one of the rotation's roundings."""
    return {"OVERLAPS": target.overlaps_launches, "enable_fp_fusion": False} | overlap_options(target)


def plan(call: WriteCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    return [launch(call, target)]


def launch(call: WriteCall, target: Target) -> Launch:
    batch, heads, tokens, _ = call.new.k.shape
    args, writing = write_args(call, target)
    rows, tiles = len(call.lengths), batch * ceil_div(tokens, _TOKENS_A_BLOCK)
    if call.paging is not None:
        writing = writing._replace(paging=writing.paging._replace(is_ragged=True))
        tiles = ragged_tiles(tokens, rows, _TOKENS_A_BLOCK)
    sizes = (rows, tokens, capacity_of(call.keys, call.paging))
    options = write_options(target) | {"num_warps": 4}
    return Launch(write_cache, heads * tiles, (*args, *sizes, *writing, heads, _TOKENS_A_BLOCK), options)


@specialized_by_field
@triton.jit(do_not_specialize=["rows", "tokens", "capacity"], do_not_specialize_on_alignment=["sequences"])
def write_cache(
    keys: Cache,
    values: Cache,
    new: NewHeads,
    sequences: Sequences,
    rows: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    K_POSITIONING: tl.constexpr,
    V_POSITIONING: tl.constexpr,
    PAGING: tl.constexpr,
    HEADS: tl.constexpr,
    COUNT: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    let_next_kernel_start(OVERLAPS)
    head, tile = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    if PAGING.is_ragged:
        row, begin, tokens, first = find_tile(sequences.ends, rows, tile, 1, COUNT)
    else:
        tiles = tl.cdiv(tokens, COUNT)
        row, begin, first = tile // tiles, 0, tile % tiles * COUNT
    wait_for_previous_kernel(OVERLAPS)
    token = first + tl.arange(0, COUNT)[:, None]
    loaded = load_heads(
        new.k, new.cos, new.sin, new.k_norm, row, head, begin + token, token < tokens, K_POSITIONING, False
    )
    new_values = load_heads(
        new.v, new.cos, new.sin, new.v_norm, row, head, begin + token, token < tokens, V_POSITIONING, False
    )
    earlier = tl.minimum(tl.maximum(tl.load(sequences.lengths + row), 0), capacity) - tokens
    exists = (token < tokens) & (earlier + token >= 0)
    page, at = places_from(Pages(sequences.table, capacity, ()), row, earlier + first, earlier + tokens, COUNT, PAGING)
    places = Places(page[:, None], at[:, None])
    store_tokens(keys, places, head, exists, positioned(loaded, new.k_norm, K_POSITIONING), KEYS)
    store_tokens(values, places, head, exists, positioned(new_values, new.v_norm, V_POSITIONING), VALUES)
