"""Attention on any GPU: how the work is cut, and the launch."""

import torch
import triton

from narrowcast.formats.catalog import ceil_div
from narrowcast.kernels.contract.entry import Entry, Tile, only_tile
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs.attention import AttentionCall
from narrowcast.kernels.contract.specs.write_cache import WriteCall
from narrowcast.kernels.contract.step_operands import NewTokens
from narrowcast.kernels.portable import write_cache
from narrowcast.kernels.portable.attention_kernel import Shape, attention
from narrowcast.kernels.portable.heads import heads_of, norm_args, positioning_of
from narrowcast.targets import Target

choose_tile = only_tile

_BLOCKS_A_PROCESSOR = 2
_LEAST_POSITIONS = 256
_AHEAD = 0
_MERGED_A_THREAD = 64  # float32 values in flight


def plan(call: AttentionCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    q, (_, kv_heads, capacity, _) = call.q, call.keys.shape
    batch, heads, tokens, size = q.shape
    group, one_token = heads // kv_heads, tokens == 1
    write = call.write or WriteCall(call.keys, call.values, call.lengths, NewTokens(q, q))  # a stand-in is not read
    args, options = write_cache.write_args(write, target)

    columns = kv_heads * ceil_div(tokens * group, tile.m)
    is_weighed = call.variant.batch > 1
    wanted = max(target.processors, 1) * (_BLOCKS_A_PROCESSOR if one_token else 1) // columns
    wanted = 1 << max(wanted, 1).bit_length() - 1
    spare = max(wanted - batch, wanted // 2) if is_weighed else max(wanted // batch - 1, 0)
    reach = call.window or capacity
    if reach <= _LEAST_POSITIONS:
        spare = 0
    blocks = columns * (batch + spare * (1 if is_weighed else batch))

    kept, padded = min(tile.m, triton.next_power_of_2(group)) if one_token else tile.m, options["V"].padded
    shape = Shape(
        kv_heads,
        group,
        tile.m,
        kept,
        tile.n,
        tile.stages,
        _LEAST_POSITIONS,
        call.variant.batch if is_weighed else 0,
        min(16, max(1, _MERGED_A_THREAD * tile.warps * target.warp_size // (kept * padded))),
        one_token,
        one_token and call.new is not None,
        call.sinks is not None,
        call.softcap is not None,
        _AHEAD if one_token else 0,
    )
    partials = q.new_empty(blocks * kept * (padded + 4) if spare else 1, dtype=torch.float32)
    counters = q.new_empty(blocks if spare else 1, dtype=torch.int64)
    starts, sinks = (given.contiguous() if given is not None else call.out for given in (call.starts, call.sinks))
    starts = args[-1] if call.starts is None else starts
    args += (heads_of(q), norm_args(write.new.q_norm, q), starts, sinks, call.out, partials, counters)
    args += (int(call.starts is not None), batch, tokens, capacity, reach, spare)
    args += (float(call.scale), float(call.softcap or 0))
    options |= {"A": shape, "QP": positioning_of(size, options["K"].padded, write.new.rotary, write.new.q_norm)}
    launch = Launch(attention, blocks, args, options | {"num_warps": tile.warps, "num_stages": tile.stages})
    return [launch] if one_token or call.new is None else [write_cache.launch(write, target), launch]
