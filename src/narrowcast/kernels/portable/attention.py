"""Attention on any GPU: how the work is cut, and the launch."""

import dataclasses
import math

import torch
import triton
from torch import Tensor

from narrowcast.formats.catalog import ceil_div
from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.entry import Entry, Tile
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs.attention import AttentionCall
from narrowcast.kernels.contract.specs.write_cache import WriteCall
from narrowcast.kernels.contract.step_operands import NewTokens
from narrowcast.kernels.portable import widen_cache, write_cache
from narrowcast.kernels.portable.attention_kernel import Shape, Sizes, attention
from narrowcast.kernels.portable.heads import heads_of, norm_args, positioning_of
from narrowcast.kernels.portable.kv_cache import cache_args
from narrowcast.kernels.portable.pages import ragged_tiles
from narrowcast.targets import Target

# A token with room for more positions than this takes the larger of its tiles, if it has two.
_LONG_CONTEXT = 2048
_FEW_QUERIES = 64  # for a KV head. With more, a prompt takes the second of its tiles, which reads a widened cache.
_FEW_LATENT_QUERIES = 256
_FEW_PLAIN_QUERIES = 16  # one small tile: four of them read a batch's plain cache in 1.7 times as long (H200)
_UNSPLIT = 256  # positions that one block reads in less time than a merge takes (H100)
_UNSPLIT_LATENTS = 64
_LATENT_COLUMNS = 4
_PREFETCH_BYTES = 1 << 17  # for a processor, before the previous kernel ends: worth 1 us on an H100
_MERGED_A_THREAD, _MOST_MERGED = 64, 16  # float32 values and parts in flight


def choose_tile(call: AttentionCall, entry: Entry, target: Target) -> Tile:
    if call.rows > 1:
        is_large = call.rows * call.variant.group > _few_queries(call)
    else:
        is_large = _reach(call) > _LONG_CONTEXT and (call.variant.batch == 1 or _fills_its_waves(call, target))
    return entry.tiles_for(call.variant, target)[-1 if is_large else 0]


def _few_queries(call: AttentionCall) -> int:
    if call.qv is not None:
        return _FEW_LATENT_QUERIES
    return _FEW_QUERIES if call.paging is not None or _is_packed(call) else _FEW_PLAIN_QUERIES


def _is_packed(call: AttentionCall) -> bool:
    return not (isinstance(call.keys, Tensor) and isinstance(call.values, Tensor))


def _fills_its_waves(call: AttentionCall, target: Target) -> bool:
    """With one block to a processor. That reads memory 1% faster than two do (H100), but not if some stand idle."""
    blocks, processors = len(call.lengths) * call.variant.kv_heads, max(target.processors, 1)
    return blocks > processors and -blocks % processors <= processors // 16


def _reach(call: AttentionCall) -> int:
    return call.window or call.capacity


def _blocks_a_processor(call: AttentionCall, entry: Entry, target: Target, tile: Tile) -> int:
    if call.rows > 1:
        return 1 if target.has("wgmma") and tile.m > 16 else 2
    return 1 if call.variant.batch == 1 and len(entry.tiles_for(call.variant, target)) > 1 else 2


def _spare_blocks(call: AttentionCall, batch: int, blocks_a_column: int, shape: Shape) -> int:
    """As attention_split.py counts them: for the whole batch if it shares them by length, else for each row."""
    wanted = 1 << max(blocks_a_column, 1).bit_length() - 1
    useful = 0 if _reach(call) <= shape.unsplit else ceil_div(_reach(call), shape.least) - 1
    if call.variant.batch > 1:  # even a batch that fills the chip may be one long row and many short ones
        return min(max(wanted - batch, wanted // 2), useful * batch)
    return min(max(wanted // batch - 1, 0), useful)


def _positions_ahead(call: AttentionCall, resident: int) -> int:
    stored = [cache if isinstance(cache, Tensor) else cache.codes for cache in (call.keys, call.values)]
    # A lone sequence with a plain cache loses 0.8 us of 12 by it (H100), unless a matmul is still running.
    if call.rows > 1 or (resident == 1 and call.new is None and isinstance(call.keys, Tensor)):
        return 0
    return _PREFETCH_BYTES // (resident * sum(each.shape[3] * each.itemsize for each in stored))


def _is_lone_latent(call: AttentionCall) -> bool:
    return call.qv is not None and call.variant.kv_heads == call.variant.batch == call.rows == 1


def _shape(call: AttentionCall, target: Target, tile: Tile, resident: int, value_size: int) -> Shape:
    variant, one_token = call.variant, call.rows == 1
    # Latents have one wide head, whose parts one block would be slow to merge. So several columns read it.
    copies = math.gcd(variant.group, _LATENT_COLUMNS) if _is_lone_latent(call) else 1
    group = variant.group // copies
    kept = min(tile.m, triton.next_power_of_2(group)) if one_token else tile.m
    parts_in_registers = _MERGED_A_THREAD * tile.warps * target.warp_size // (kept * value_size)
    return Shape(
        kv_heads=variant.kv_heads * copies,
        group=group,
        queries=tile.m,
        kept=kept,
        step=min(tile.n, variant.page or tile.n),
        stages=tile.stages,
        unsplit=_UNSPLIT_LATENTS if variant.has_qv else _UNSPLIT,
        least=tile.n if one_token else _UNSPLIT,
        batch=variant.batch if variant.batch > 1 else 0,
        parts_at_once=min(_MOST_MERGED, max(1, parts_in_registers)),
        one_token=one_token,
        writes=one_token and call.new is not None,
        has_sinks=variant.has_sinks,
        has_softcap=variant.has_softcap,
        ahead=_positions_ahead(call, resident),
    )


def plan(call: AttentionCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    launches = [write_cache.launch(call.write, target)] if call.write and call.rows > 1 else []
    resident = _blocks_a_processor(call, entry, target, tile)
    if call.rows == 1 or not _is_packed(call) or tile not in entry.tiles_for(call.variant, target)[1:]:
        return [*launches, _launch(call, target, tile, resident)]
    widening, (keys, values) = widen_cache.launch(call, target)
    packed_keys = None if keys is call.keys else call.keys
    attending = _launch(dataclasses.replace(call, keys=keys, values=values), target, tile, resident, packed_keys)
    return [*launches, widening, attending]


def _by_row(new: NewTokens) -> NewTokens:
    """One token for each row, as a batch."""
    if (rotary := new.rotary) is not None:
        rotary = rotary._replace(cos=rotary.cos.transpose(0, 1), sin=rotary.sin.transpose(0, 1))
    return new._replace(k=new.k.transpose(0, 2), v=new.v.transpose(0, 2), rotary=rotary)


def _launch(
    call: AttentionCall, target: Target, tile: Tile, resident: int, packed_keys: Tensor | Parts | None = None
) -> Launch:
    """Keys that were widened still lack the float32 scales of `packed_keys`."""
    q, qv, new = call.q, call.qv, call.new or NewTokens(call.q, call.q)  # a stand-in is not read
    if call.paging is not None and call.rows == 1:
        q, qv, new = q.transpose(0, 2), None if qv is None else qv.transpose(0, 2), _by_row(new)
    rows, (batch, _, tokens, size) = len(call.lengths), q.shape
    write = WriteCall(call.keys, call.values, call.lengths, new, call.paging)
    (keys, *shared), writing = write_cache.write_args(write, target)
    if packed_keys is not None:
        packed, stored = cache_args(packed_keys, q.dtype, target)
        keys = keys._replace(token_scales=packed.token_scales)
        writing = writing._replace(keys=writing.keys._replace(is_scaled=True, by_token=stored.by_token))
    value_size = writing.values.padded
    shape = _shape(call, target, tile, resident, value_size)

    columns = shape.kv_heads * ragged_tiles(tokens * shape.group, rows if writing.paging.is_ragged else 1, tile.m)
    spare = _spare_blocks(call, batch, target.processors * resident // columns, shape)
    blocks = columns * (batch + spare * (1 if shape.batch else batch))
    partials = q.new_empty(blocks * shape.kept * (value_size + 4) if spare else 1, dtype=torch.float32)
    counters = q.new_empty(blocks if spare else 1, dtype=torch.int64)

    starts = call.lengths if call.starts is None else call.starts.contiguous()
    sinks = call.out if call.sinks is None else call.sinks.contiguous()
    args = (
        *(keys, *shared, heads_of(q), norm_args(new.q_norm, q), None if qv is None else heads_of(qv)),
        *(starts, sinks, call.out, partials, counters),
        Sizes(int(call.starts is not None), rows, tokens, call.capacity, _reach(call), spare),
        *(float(call.scale), float(call.softcap or 0)),
        *(shape, positioning_of(size, writing.keys.padded, new.rotary, new.q_norm), *writing),
    )
    options = write_cache.write_options(target) | {"num_warps": tile.warps, "num_stages": tile.stages}
    launch = Launch(attention, blocks, args, options)
    # Blocks that start early pile up wherever there is room. If a third fits beside the two that the split counts on,
    # the kernel takes a fifth to a half longer (H200). More rounds even themselves out.
    if not (target.overlaps_launches and resident > 1 and columns * batch <= resident * target.processors):
        return launch
    return launch._replace(least_shared_bytes=lambda _: (target.shared_kib << 10) // (resident + 1) + 1024)
