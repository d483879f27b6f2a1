"""The Hopper matmul: operands and launch."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from narrowcast.formats.catalog import ceil_div
from narrowcast.formats.layouts.fragments import CHUNK_COLS, CHUNK_WORDS, STRIP_ROWS
from narrowcast.formats.parts import Parts
from narrowcast.kernels.common import dequantize
from narrowcast.kernels.common.encoding import encoding_of, row_scale_args
from narrowcast.kernels.common.epilogue import bias_or_stand_in, destination_args, epilogue_constants
from narrowcast.kernels.common.groups import tile_tables
from narrowcast.kernels.contract.entry import Entry, Tile
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs.linear import LinearCall
from narrowcast.kernels.hopper.linear_kernel import COUNTER_WORDS, hopper_linear
from narrowcast.kernels.hopper.schedule import (
    MIN_STEP,
    STUB_TILE,
    Schedule,
    Work,
    best_schedule,
    best_tile,
    can_fold,
    stub_of,
)
from narrowcast.kernels.hopper.spec import FRAGMENTS_8, FRAGMENTS_16, SHARED, WIDENED, Spec
from narrowcast.targets import Target

_WORD_LAYOUT = NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=3)
_ROW_BYTES = 16  # TMA wants rows on such boundaries
_WIDEN_TILE = Tile(1, 1, 2048, 4, 1)
_BOX_WORDS = 256  # the most a TMA box may have along one dimension

# Bytes of weights that each processor pulls into L2 before its turn. Twice as many cost up to 1.6 us.
_PREFETCH_BYTES = 1 << 16
# The next kernel may start when a block has this share of its steps left to load. Earlier, its prefetch
# slows our split sums (by 2 us); later, our first blocks have left and its blocks pile up in their place.
_LEAD_SHARE = 8
# Bytes of weights in flight for each of two blocks on a processor. More cost up to 4%, if the method decodes.
_PAIRED_RING_BYTES = 3 << 14
_MOST_FRESH_ROWS = 128  # registers hold no larger second sum
_MOST_PARTS = 4  # that a grouped matmul's last tiles are split into


class _Descriptor(TensorDescriptor):  # type: ignore[misc]
    def __post_init__(self) -> None:
        """Ours are valid by construction, and Triton's checks cost more than a small matmul takes."""


def choose_tile(call: LinearCall, entry: Entry, target: Target) -> Tile:
    return best_tile(work_of(call, entry, target), target.processors)


def work_of(call: LinearCall, entry: Entry, target: Target) -> Work:
    *experts, n, k = call.weight.shape
    # Blocks that pile up beside a cast slow only the methods that decode.
    follows_cast = isinstance(call.x, Parts) and entry.method != SHARED
    return Work(
        *(entry.method, entry.tiles_for(call.variant, target), call.weight.format.element.bits),
        *(call.rows, n, k, sum(experts)),
        may_split=not call.batch_invariant,
        may_fold=not call.batch_invariant and _is_foldable(call, entry.method),
        cast_blocks=call.rows * (1 if entry.method == FRAGMENTS_8 else ceil_div(k, _WIDEN_TILE.k)) * follows_cast,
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
        end = call.rows - call.rows % tile.m * schedule.leaves_stubs
        launches.append(multiply(tile, schedule, range(end)))
        if schedule.leaves_stubs:
            stub = stub_of(work, tile)
            small = best_tile(stub, processors)
            launches.append(multiply(small, best_schedule(stub, small, processors), range(end, call.rows)))
        return launches
    table, stubs, cutting = tile_tables(call.offsets, call.out, tile.m, target, STUB_TILE[0] * schedule.leaves_stubs)
    launches += [cutting, multiply(tile, schedule, table)]
    if schedule.leaves_stubs:
        small = next(each for each in entry.tiles if (each.m, each.n) == STUB_TILE)
        launches.append(multiply(small, best_schedule(work, small, processors), stubs))
    return launches


def _launch(
    call: LinearCall, method: str, target: Target, x: Tensor, tile: Tile, schedule: Schedule, rows: range | Tensor
) -> Launch:
    """`rows` are the rows of x that it multiplies, or the table of its groups' tiles."""
    weight, spec = call.weight, _spec(call, method, tile)
    (m, out_cols), (n, k) = call.out.shape, weight.shape[-2:]
    if schedule.is_folded:
        weight, n = _folded(weight), 2 * len(weight.codes) * STRIP_ROWS
    most_parts = _MOST_PARTS if spec.is_grouped and not call.batch_invariant else 1
    if schedule.split_tiles or most_parts > 1:
        scratch = x.new_empty(COUNTER_WORDS.value + 2 * schedule.blocks * tile.m * tile.n, dtype=torch.float32)
    else:  # it is never touched, and an allocation takes microseconds
        scratch = weight.codes.view(torch.float32)
    x_words = call.x.scales if isinstance(call.x, Parts) and spec.has_x_words else scratch
    descriptors = _fragment_descriptors(weight, spec) if spec.is_woven else (_canonical_descriptor(weight, spec), None)
    row_length = weight.codes.shape[-2 if spec.is_woven else -1]

    sources = (_matrix_descriptor(x, k, spec.box_rows, tile.k), *descriptors, weight.codes, weight.scales, x_words)
    lengths = (row_length, ceil_div(k, spec.word_cols or 1), x_words.shape[-1])
    groups = (None, 0, None) if isinstance(rows, range) else (call.offsets, weight.shape[0], rows)
    row_tiles = (rows.start, ceil_div(len(rows), tile.m)) if isinstance(rows, range) else (0, 0)
    problem = (*groups, m, n, out_cols, *row_tiles, k // 2 if schedule.is_folded else 0)
    splits = (schedule.split_tiles, schedule.share, schedule.span, most_parts)
    sharing = (schedule.tiles, schedule.steps, *splits, *_pacing(spec, weight.format.element.bits, schedule, target))
    constants = (spec, encoding_of(weight.format, target), *epilogue_constants(call, target))
    args = (
        *sources,
        *lengths,
        *_factors(call, scratch),
        *destination_args(call),
        scratch,
        *problem,
        *sharing,
        *constants,
    )
    options = {"num_warps": tile.warps, "maxnreg": tile.registers, "launch_pdl": True}
    return Launch(hopper_linear, schedule.blocks, args, options)


def _pacing(spec: Spec, bits: int, schedule: Schedule, target: Target) -> tuple[int, int, int]:
    """The steps to prefetch, the steps left when the next kernel may start, and the slots of the ring to use."""
    slot_bytes, resident = spec.BN * spec.BK * bits // 8, ceil_div(schedule.blocks, target.processors or 1)
    prefetch_steps = _PREFETCH_BYTES // (slot_bytes * spec.step_slots * resident)
    lead = ceil_div(schedule.tiles * schedule.steps, schedule.blocks * _LEAD_SHARE)
    is_decoded = spec.is_woven or not spec.is_fp8
    depth = min(spec.slots, _PAIRED_RING_BYTES // slot_bytes) if resident > 1 and is_decoded else spec.slots
    return prefetch_steps, lead, depth


def _spec(call: LinearCall, method: str, tile: Tile) -> Spec:
    format, is_fp8 = call.weight.format, method in (SHARED, FRAGMENTS_8)
    is_gated = call.epilogue == "silu_mul"
    moves_float32 = is_gated or call.out_dtype == torch.float32  # which takes a slot's worth of shared memory
    has_words = method in (SHARED, WIDENED) and format.reach == "block"
    has_x_words = is_fp8 and isinstance(call.x, Parts) and call.x.format.reach == "block"
    gain = 128.0 if format.has_global_scale else {FRAGMENTS_16: 0.5, FRAGMENTS_8: 2.0**-6}.get(method, 1.0)
    # A tile of two unequal sums always promotes, and so must the others if they are to agree with it.
    is_fast = call.fast_accumulation and tile.m.bit_count() == 1 and not call.batch_invariant
    promotes = is_fp8 and (has_words or has_x_words or not is_fast)
    head = min(1 << (tile.m.bit_length() - 1), _MOST_FRESH_ROWS) if promotes else tile.m
    tail = tile.m - head
    return Spec(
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
        is_woven=method in (FRAGMENTS_16, FRAGMENTS_8),
        is_fp8=is_fp8,
        promotes=promotes,
        word_cols=format.block_cols * 4 // format.stored_scale_dtype.itemsize if has_words else 0,
        scale_rows=format.block_rows,
        has_x_words=has_x_words,
        x_scale_rows=call.x.format.block_rows if is_fp8 and isinstance(call.x, Parts) else 1,
        has_x_scales=isinstance(call.x, Parts) and call.x.row_scales is not None,
        gain=gain,
        may_fold=can_fold(tile) and _is_foldable(call, method),
    )


def _factors(call: LinearCall, stand_in: Tensor) -> tuple[Any, ...]:
    """The fields of factors.py's Factors."""
    of_weight = (stand_in, 0, 0, 0) if call.weight.row_scales is None else (*row_scale_args(call.weight), 1)
    x_scales = call.x.row_scales if isinstance(call.x, Parts) else None
    of_x = (stand_in, 0) if x_scales is None else (x_scales, x_scales.stride(0))
    return *of_weight, *of_x, bias_or_stand_in(call), int(call.bias is not None)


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
    strips, boxes = weight.scales.numel() // (chunks * words), CHUNK_WORDS // _BOX_WORDS
    box_strips, box_chunks = spec.BN // spec.sides // STRIP_ROWS, spec.BK // CHUNK_COLS

    def described(data: Tensor, pieces: int, width: int) -> TensorDescriptor:
        shape, box = [strips, chunks * pieces, width], [box_strips, box_chunks * pieces, width]
        return _Descriptor(data, shape, [shape[1] * width, width, 1], box, _WORD_LAYOUT)

    return described(weight.codes, boxes, _BOX_WORDS), described(weight.scales, 1, words)


def _activations(x: Tensor | Parts, stays_fp8: bool, target: Target) -> tuple[Tensor, list[Launch]]:
    """x as the tensor cores take it, and the launch that must fill it first."""
    m, k = x.shape
    if isinstance(x, Parts) and not stays_fp8:
        # Elements times their one-byte block scales are exact in bf16. Float32 scales wait for the epilogue.
        widened = x.codes.new_empty((m, k + -k % (_ROW_BYTES // 2)), dtype=torch.bfloat16)
        return widened, [dequantize.launch(x, widened, target, _WIDEN_TILE, with_row_scales=False)]
    data, dtype = (x.codes, x.format.element.dtype or torch.uint8) if isinstance(x, Parts) else (x, x.dtype)
    padding = -k % (_ROW_BYTES // data.element_size())
    return (F.pad(data, (0, padding)) if padding else data).view(dtype), []
