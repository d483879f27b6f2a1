"""The Hopper matmul: operands and launch."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from narrowcast.formats.catalog import Format, ceil_div
from narrowcast.formats.layouts.fragments import CHUNK_COLS, STRIP_ROWS
from narrowcast.formats.parts import Parts
from narrowcast.kernels.common.groups import tile_tables
from narrowcast.kernels.common.tiled.arguments import (
    FRAGMENT_GAINS,
    WIDEN_TILE,
    row_words,
    shared_arguments,
    widened,
    word_cols,
)
from narrowcast.kernels.common.tiled.placement import Problem
from narrowcast.kernels.common.tiled.schedule import (
    LEFTOVER_TILE,
    MIN_STEP,
    Schedule,
    Work,
    best_schedule,
    best_tile,
    can_fold,
    leftover_of,
)
from narrowcast.kernels.common.tiled.spec import Spec
from narrowcast.kernels.contract.entry import MOST_NARROW_INDEX, Entry, Tile
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs.linear import LinearCall
from narrowcast.kernels.hopper.costs import COSTS
from narrowcast.kernels.hopper.entries import FRAGMENTS_8, FRAGMENTS_16, SHARED, WIDENED
from narrowcast.kernels.hopper.linear_kernel import Raw, hopper_linear
from narrowcast.kernels.hopper.overlap import Pace
from narrowcast.targets import Target

_WORD_LAYOUT = NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=3)
_ROW_BYTES = 16  # TMA wants rows on such boundaries
_BOX_WORDS = 256  # the most a TMA box may have along one dimension

# Bytes of weights that each block pulls into L2 before its turn. Twice as many slow the kernel before it.
_PREFETCH_BYTES = 1 << 15
# The next kernel may start when a block has this share of its steps left to load. Earlier, its prefetch
# slows our split sums (by 2 us); later, our first blocks have left and its blocks pile up in their place.
_LEAD_SHARE, _LEAST_LEAD = 8, 3
# Bytes of weights in flight for each of two blocks on a processor. More cost up to 4%, if the method decodes.
_PAIRED_RING_BYTES = 3 << 14
_OVER_HALF_AN_SM = 114 << 10  # of its 228 KiB of shared memory, with the 1 KiB that a block takes besides
_MOST_FRESH_ROWS = 128  # registers hold no larger second sum


class _Descriptor(TensorDescriptor):  # type: ignore[misc]
    def __post_init__(self) -> None:
        """Ours are valid by construction, and Triton's checks cost more than a small matmul takes."""


def choose_tile(call: LinearCall, entry: Entry, target: Target) -> Tile:
    return best_tile(work_of(call, entry, target), target.processors)


def work_of(call: LinearCall, entry: Entry, target: Target) -> Work:
    *experts, n, k = call.weight.shape
    tiles, bits = entry.tiles_for(call.variant, target), call.weight.format.element.bits
    # Blocks that pile up beside a cast slow only the methods that decode.
    follows_cast = isinstance(call.x, Parts) and entry.method != SHARED
    return Work(
        *(COSTS[entry.name], tiles, bits, call.rows, n, k, sum(experts)),
        may_split=not call.batch_invariant,
        may_fold=not call.batch_invariant and _is_foldable(call, entry.method),
        allows_leftovers=True,
        cast_blocks=call.rows * (1 if entry.method == FRAGMENTS_8 else ceil_div(k, WIDEN_TILE.k)) * follows_cast,
    )


def _is_foldable(call: LinearCall, method: str) -> bool:
    has_x_words = method == FRAGMENTS_8 and isinstance(call.x, Parts) and call.x.format.reach == "block"
    is_simple = call.offsets is None and call.epilogue != "silu_mul" and not has_x_words
    return method in (FRAGMENTS_16, FRAGMENTS_8) and is_simple


def plan(call: LinearCall, entry: Entry, target: Target, tile: Tile, schedule: Schedule | None = None) -> list[Launch]:
    work, processors = work_of(call, entry, target), target.processors or 1  # any count gives the same binary
    schedule = schedule or best_schedule(work, tile, processors)
    x, launches = _activations(call.x, entry.method in (SHARED, FRAGMENTS_8), target)
    multiply = partial(_launch, call, entry.method, target, x)
    if call.offsets is None:
        end = call.rows - call.rows % tile.m * schedule.has_leftovers
        launches.append(multiply(tile, schedule, range(end)))
        if schedule.has_leftovers:
            leftover = leftover_of(work, tile)
            small = best_tile(leftover, processors)
            rest = range(end, call.rows)
            launches.append(multiply(small, best_schedule(leftover, small, processors), rest, is_leftover=True))
        return launches
    table, leftovers, cutting = tile_tables(
        call.offsets, call.out, tile.m, target, LEFTOVER_TILE[0] * schedule.has_leftovers
    )
    launches += [cutting, multiply(tile, schedule, table)]
    if schedule.has_leftovers:
        small = next(each for each in entry.tiles if (each.m, each.n) == LEFTOVER_TILE)
        launches.append(multiply(small, best_schedule(work, small, processors), leftovers, is_leftover=True))
    return launches


def _launch(
    call: LinearCall,
    method: str,
    target: Target,
    x: Tensor,
    tile: Tile,
    schedule: Schedule,
    rows: range | Tensor,
    is_leftover: bool = False,
) -> Launch:
    """`rows` are the rows of x that it multiplies, or the table of its groups' tiles."""
    weight, spec = call.weight, _spec(call, method, tile)
    (m, out_cols), (n, k) = call.out.shape, weight.shape[-2:]
    if schedule.is_folded:
        weight = _folded(weight)
        n = len(weight.codes) * STRIP_ROWS
    if isinstance(rows, range):
        problem = Problem(None, m, n, out_cols, rows.start, ceil_div(len(rows), tile.m), k // 2 * schedule.is_folded)
    else:
        problem = Problem(rows, m, n, out_cols, 0, 0, 0)
    reads_x_words = spec.has_x_words or spec.is_swapped
    x_words = call.x.scales if isinstance(call.x, Parts) and reads_x_words else weight.codes
    row_length = weight.codes.shape[-2 if spec.in_fragments else -1]
    codes, scales = (
        _fragment_descriptors(weight, spec) if spec.in_fragments else (_canonical_descriptor(weight, spec), None)
    )
    arguments = shared_arguments(call, target, spec, schedule) | {
        "x": _matrix_descriptor(x, k, spec.box_rows, tile.k),
        "codes": codes,
        "scales": scales,
        "raw": Raw(weight.codes, weight.scales, x_words, row_length, row_words(weight), x_words.shape[-1]),
        "offsets": call.offsets,
        "experts": 0 if call.offsets is None else weight.shape[0],
        "problem": problem,
        "pace": _pace(spec, weight.format.element.bits, schedule, target, is_leftover),
    }
    options = {"num_warps": tile.warps, "maxnreg": tile.registers, "launch_pdl": True}
    # After a cast, the cost model has counted on blocks that double up.
    spreads = schedule.blocks <= target.processors and isinstance(call.x, Tensor) and not is_leftover
    launch = Launch(hopper_linear, schedule.blocks, (), arguments | options)
    return launch._replace(least_shared_bytes=_one_block_an_sm) if spreads else launch


def _one_block_an_sm(follows_itself: bool) -> int:
    """The shared memory that keeps a launch's blocks apart.

    A kernel that starts while another ends gets the SMs that are free first, two blocks to each, and leaves the rest
    idle: a Llama-3.1-8B layer took 77 us, and 65 with the blocks kept apart. A kernel that follows itself, as v_proj
    does k_proj, finds them evenly placed, and may start beside them.
    """
    return 0 if follows_itself else _OVER_HALF_AN_SM


def _pace(spec: Spec, bits: int, schedule: Schedule, target: Target, is_leftover: bool) -> Pace:
    slot_bytes, resident = spec.BN * spec.BK * bits // 8, ceil_div(schedule.blocks, target.processors or 1)
    prefetch_steps = _PREFETCH_BYTES // (slot_bytes * spec.step_slots)
    lead = max(_LEAST_LEAD, ceil_div(schedule.tiles * schedule.steps, schedule.blocks * _LEAD_SHARE))
    if schedule.has_leftovers:  # their launch may start at once
        lead = MOST_NARROW_INDEX
    is_decoded = spec.in_fragments or not spec.is_fp8
    depth = min(spec.slots, _PAIRED_RING_BYTES // slot_bytes) if resident > 1 and is_decoded else spec.slots
    return Pace(prefetch_steps, lead, int(is_leftover), depth)


def _spec(call: LinearCall, method: str, tile: Tile) -> Spec:
    format, is_fp8 = call.weight.format, method in (SHARED, FRAGMENTS_8)
    is_gated = call.epilogue == "silu_mul"
    moves_float32 = is_gated or call.out_dtype == torch.float32  # which takes a slot's worth of shared memory
    has_words = method in (SHARED, WIDENED) and format.reach == "block"
    has_x_words = is_fp8 and isinstance(call.x, Parts) and call.x.format.reach == "block"
    # Each side of a tile must lie in one block of the weight.
    has_square_blocks = format.block_rows > 1 and not (is_gated and call.out.shape[1] % STRIP_ROWS)
    is_swapped = has_x_words and has_square_blocks and min(tile.m, tile.n) >= format.block_rows
    # A tile of two unequal sums always promotes, and so must the others if they are to agree with it.
    is_fast = call.fast_accumulation and tile.m.bit_count() == 1 and not call.batch_invariant
    promotes = is_fp8 and (has_words or has_x_words or not is_fast)
    head = min(1 << (tile.m.bit_length() - 1), _MOST_FRESH_ROWS) if promotes else tile.m
    tail = tile.m - head
    return Spec(
        uses_wgmma=True,
        BM=tile.m,
        head=head,
        tail=tail,
        box_rows=tail or (tile.m if call.offsets is not None else max(8, tile.m // 2)),
        BN=tile.n,
        BK=tile.k,
        slots=tile.stages - (moves_float32 and tile.m >= 64),
        step_slots=ceil_div(MIN_STEP, tile.k),
        sides=2 if is_gated else 1,
        is_grouped=call.offsets is not None,
        in_fragments=method in (FRAGMENTS_16, FRAGMENTS_8),
        is_fp8=is_fp8,
        promotes=promotes,
        word_cols=word_cols(format) if has_words and not is_swapped else 0,
        scale_rows=format.block_rows,
        is_swapped=is_swapped,
        has_x_words=has_x_words and not is_swapped,
        x_scale_rows=call.x.format.block_rows if is_fp8 and isinstance(call.x, Parts) else 1,
        has_x_scales=isinstance(call.x, Parts) and call.x.row_scales is not None,
        gain=_gain(format, method),
        may_fold=can_fold(tile) and _is_foldable(call, method),
    )


def _gain(format: Format, method: str) -> float:
    if method == FRAGMENTS_8:
        return 2.0**-6
    return FRAGMENT_GAINS[format.name] if method == FRAGMENTS_16 or format.has_global_scale else 1.0


def _matrix_descriptor(data: Tensor, cols: int, box_rows: int, box_cols: int) -> TensorDescriptor:
    """`data` as rows of which the first `cols` count."""
    size, stride = data.element_size(), data.shape[-1]
    layout = NVMMASharedLayout(swizzle_byte_width=min(128, box_cols * size), element_bitwidth=8 * size, rank=2)
    return _Descriptor(data, [data.numel() // stride, cols], [stride, 1], [box_rows, box_cols], layout)


def _folded(weight: Parts) -> Parts:
    codes, scales = (part.view(2 * len(part), -1, part.shape[2]) for part in (weight.codes, weight.scales))
    return weight._replace(codes=codes, scales=scales)


def _canonical_descriptor(weight: Parts, spec: Spec) -> TensorDescriptor:
    element = weight.format.element
    if spec.is_fp8:
        codes, cols = weight.codes.view(element.dtype or torch.uint8), spec.BK
    else:  # in pairs of codes
        codes, cols = weight.codes.view(torch.int16 if element.bits == 8 else torch.uint8), spec.BK // 2
    return _matrix_descriptor(codes, codes.shape[-1], spec.BN // spec.sides, cols)


def _fragment_descriptors(weight: Parts, spec: Spec) -> tuple[TensorDescriptor, TensorDescriptor]:
    chunks, words = weight.scales.shape[-2:]
    strips, boxes = weight.scales.numel() // (chunks * words), weight.codes.shape[-1] // _BOX_WORDS
    box_strips, box_chunks = spec.BN // spec.sides // STRIP_ROWS, spec.BK // CHUNK_COLS

    def described(data: Tensor, pieces: int, width: int) -> TensorDescriptor:
        shape, box = [strips, chunks * pieces, width], [box_strips, box_chunks * pieces, width]
        return _Descriptor(data, shape, [shape[1] * width, width, 1], box, _WORD_LAYOUT)

    return described(weight.codes, boxes, _BOX_WORDS), described(weight.scales, 1, words)


def _activations(x: Tensor | Parts, stays_fp8: bool, target: Target) -> tuple[Tensor, list[Launch]]:
    """x as the tensor cores take it, and the launch that must fill it first."""
    if isinstance(x, Parts) and not stays_fp8:
        values, widening = widened(x, target)
        return values, [widening]
    data, dtype = (x.codes, x.format.element.dtype or torch.uint8) if isinstance(x, Parts) else (x, x.dtype)
    padding = -x.shape[1] % (_ROW_BYTES // data.element_size())
    return (F.pad(data, (0, padding)) if padding else data).view(dtype), []
