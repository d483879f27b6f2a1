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
from narrowcast.kernels.portable.pages import Pages, Places, page_kind, places_from
from narrowcast.targets import Target

_VALUES_A_STEP = 4096
_BLOCKS_A_PROCESSOR = 8
_LEAST_PARTS = 16  # of a row: all others may be short


def launch(call: AttentionCall, target: Target) -> tuple[Launch, list[Tensor]]:
    """With the keys and values that it fills. A plain cache stands for itself."""
    rows, heads, capacity = len(call.lengths), call.keys.shape[1], call.capacity
    stored = (call.keys, call.values)
    wide = [cache if isinstance(cache, Tensor) else call.q.new_empty(cache.shape) for cache in stored]
    (keys, of_keys), (values, of_values) = (cache_args(cache, call.q.dtype, target) for cache in stored)
    starts = call.lengths if call.starts is None else call.starts
    table, pages = (
        starts if call.paging is None else call.paging.table,
        page_kind(call.paging, call.keys.shape[2], target),
    )
    step = min(_VALUES_A_STEP // max(of_keys.padded, of_values.padded), pages.size or _VALUES_A_STEP)
    reach = min((call.window or capacity) + call.rows - 1, capacity)
    args = (keys, values, *map(heads_of, wide), call.lengths.contiguous(), starts.contiguous(), table)
    sizes = (int(call.starts is not None), rows, capacity, reach)
    options = {"KEYS": of_keys, "VALUES": of_values, "PAGING": pages, "HEADS": heads, "STEP": step}
    options |= {"OVERLAPS": target.overlaps_launches, "num_warps": 4} | overlap_options(target)
    parts = max(ceil_div(target.processors * _BLOCKS_A_PROCESSOR, rows * heads), _LEAST_PARTS)
    return Launch(widen_cache, rows * heads * parts, args + sizes, options), wide


@triton.jit
def _store(
    wide: Heads, places: Places, head: tl.tensor, inside: tl.tensor, x: tl.tensor, STORAGE: tl.constexpr
) -> None:
    starts, at = head_start(wide, places.page[:, None], head, places.at[:, None]), tl.arange(0, STORAGE.padded)[None, :]
    tl.store(starts + at, x, inside[:, None] & (at < STORAGE.size))


@triton.jit(
    do_not_specialize=["has_starts", "rows", "capacity", "reach"],
    do_not_specialize_on_alignment=["lengths", "starts", "table"],
)
def widen_cache(
    keys: Cache,
    values: Cache,
    wide_keys: Heads,
    wide_values: Heads,
    lengths: tl.tensor,
    starts: tl.tensor,
    table: tl.tensor,
    has_starts: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    reach: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PAGING: tl.constexpr,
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
        places, inside = (
            places_from(Pages(table, capacity, ()), row, first, end, STEP, PAGING),
            first + tl.arange(0, STEP) < end,
        )
        if KEYS.planes > 1:
            codes = from_planes(load_planes(keys, places, head, inside, KEYS))
            _store(wide_keys, places, head, inside, codes.to(tl.float32), KEYS)
        if VALUES.planes > 1:
            codes = from_planes(load_planes(values, places, head, inside, VALUES))
            scales = tl.load(head_start(values.token_scales, places.page, head, places.at), inside, 0.0)
            _store(wide_values, places, head, inside, codes.to(tl.float32) * scales[:, None], VALUES)
