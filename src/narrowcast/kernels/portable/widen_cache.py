"""Copy the used part of packed caches to 16 bits, for a prompt: its many tiles of queries would each decode them again.

Keys stay exact, and so leave their float32 scales to the attention kernel. Values take theirs, and are rounded.
"""

import triton
import triton.language as tl
from torch import Tensor

from narrowcast.formats.catalog import ceil_div
from narrowcast.kernels.contract.launch import Launch, overlap_options
from narrowcast.kernels.contract.specs.attention import AttentionCall
from narrowcast.kernels.portable import attention_split as split
from narrowcast.kernels.portable.heads import Heads, head_start, heads_of
from narrowcast.kernels.portable.kv_cache import Cache, cache_args, from_planes, load_planes
from narrowcast.kernels.portable.overlap import let_next_kernel_start, wait_for_previous_kernel
from narrowcast.targets import Target

_VALUES_A_STEP = 4096
_BLOCKS_A_PROCESSOR = 8


def launch(call: AttentionCall, target: Target) -> tuple[Launch, list[Tensor]]:
    """With the keys and values that it fills. A plain cache stands for itself."""
    rows, heads, capacity, _ = call.keys.shape
    stored = (call.keys, call.values)
    wide = [cache if isinstance(cache, Tensor) else call.q.new_empty(cache.shape) for cache in stored]
    (keys, K, KE, _), (values, V, VE, _) = (cache_args(cache, call.q.dtype, target) for cache in stored)
    starts = call.lengths if call.starts is None else call.starts
    reach = min((call.window or capacity) + call.rows - 1, capacity)
    args = (keys, values, *map(heads_of, wide), call.lengths.contiguous(), starts.contiguous())
    sizes = (int(call.starts is not None), rows, capacity, reach)
    options = {"K": K, "KE": KE, "V": V, "VE": VE, "HEADS": heads, "STEP": _VALUES_A_STEP // max(K.padded, V.padded)}
    options |= {"OVERLAPS": target.overlaps_launches, "num_warps": 4} | overlap_options(target)
    parts = ceil_div(max(target.processors, 1) * _BLOCKS_A_PROCESSOR, rows * heads)
    return Launch(widen_cache, rows * heads * parts, args + sizes, options), wide


@triton.jit
def _store(
    wide: Heads, row: tl.tensor, head: tl.tensor, at: tl.tensor, end: tl.tensor, x: tl.tensor, S: tl.constexpr
) -> None:
    places = tl.arange(0, S.padded)[None, :]
    tl.store(head_start(wide, row, head, at[:, None]) + places, x, (at[:, None] < end) & (places < S.size))


@triton.jit(
    do_not_specialize=["has_starts", "rows", "capacity", "reach"], do_not_specialize_on_alignment=["lengths", "starts"]
)
def widen_cache(
    keys: Cache,
    values: Cache,
    wide_keys: Heads,
    wide_values: Heads,
    lengths: tl.tensor,
    starts: tl.tensor,
    has_starts: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    reach: tl.tensor,
    K: tl.constexpr,
    KE: tl.constexpr,
    V: tl.constexpr,
    VE: tl.constexpr,
    HEADS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    let_next_kernel_start(OVERLAPS)
    wait_for_previous_kernel(OVERLAPS)
    head, parts = tl.program_id(0) % HEADS, tl.num_programs(0) // (rows * HEADS)
    batch = split.Batch(lengths, starts, has_starts, rows, capacity, reach, parts - 1)
    share = split.share_of(batch, tl.program_id(0) // HEADS, 0)
    row, end = share.row, share.length
    for first in tl.range(tl.maximum(share.start, end - reach) + share.index * STEP, end, parts * STEP, num_stages=1):
        at = first + tl.arange(0, STEP)
        if K.planes > 1:
            codes = from_planes(load_planes(keys, row, head, first, at < end, K, KE))
            _store(wide_keys, row, head, at, end, codes.to(tl.float32), K)
        if V.planes > 1:
            codes = from_planes(load_planes(values, row, head, first, at < end, V, VE))
            scales = tl.load(head_start(values.token_scales, row, head, at), at < end, 0.0)
            _store(wide_values, row, head, at, end, codes.to(tl.float32) * scales[:, None], V)
