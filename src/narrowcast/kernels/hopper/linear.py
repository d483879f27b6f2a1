"""FP4 weights times 16-bit activations on Hopper: operands and launch."""

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from narrowcast.formats.catalog import ceil_div
from narrowcast.formats.fragments import CHUNK_COLS, CHUNK_WORDS, STRIP_ROWS
from narrowcast.formats.parts import Parts
from narrowcast.kernels.calls import LinearCall
from narrowcast.kernels.entry import Entry, Tile
from narrowcast.kernels.hopper.linear_kernel import fp4_linear
from narrowcast.kernels.hopper.schedule import MIN_STEP, Schedule, best_schedule, best_tile
from narrowcast.kernels.launch import Launch
from narrowcast.kernels.portable import dequantize
from narrowcast.targets import Target

_X_LAYOUT = NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
_WORD_LAYOUT = NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=3)
_ROW_MULTIPLE = 8  # TMA wants rows on 16-byte boundaries
_WIDEN_TILE = Tile(1, 1, 2048, 4, 1)
_BOX_WORDS = 256  # the most a TMA box may have along one dimension
_COUNTER_WORDS = 1024  # room for 512 blocks' int64 counters

# Weights that each processor pulls into L2 before its turn. Twice as many cost up to 1.6 us.
_PREFETCH_WEIGHTS = 1 << 17
# The next kernel may start when a block has this share of its steps left to load. Earlier, its prefetch
# slows our split sums (by 2 us); later, our first blocks have left and its blocks pile up in their place.
_LEAD_SHARE = 8


class _Descriptor(TensorDescriptor):  # type: ignore[misc]
    def __post_init__(self) -> None:
        """Ours are valid by construction, and Triton's checks cost more than a small matmul takes."""


def choose_tile(call: LinearCall, entry: Entry, target: Target) -> Tile:
    return best_tile(*call.out.shape, call.weight.shape[1], entry.tiles, target.processors)


def plan(call: LinearCall, entry: Entry, target: Target, tile: Tile, schedule: Schedule | None = None) -> list[Launch]:
    weight, bias, out = call.weight, call.bias, call.out
    (m, n), k = out.shape, weight.shape[1]
    x, x_scales, before = _activations(call.x, target)
    processors = target.processors or 1  # any count gives the same binary
    schedule = schedule or best_schedule(m, n, k, tile, processors)
    partials = 2 * schedule.blocks * tile.m * tile.n if schedule.split_tiles else 0
    scratch = x.new_empty(_COUNTER_WORDS + partials, dtype=torch.float32)
    row_scales, step = weight.global_scale, max(tile.k, MIN_STEP)
    assert row_scales is not None
    args = (
        _Descriptor(x, [m, k], [x.shape[1], 1], [tile.m, tile.k], _X_LAYOUT),
        *_weight_descriptors(weight, tile),
        *(weight.codes, weight.scales, row_scales),
        *(out if bias is None else bias, row_scales if x_scales is None else x_scales, out, scratch),
        *(m, n, weight.codes.shape[1], int(row_scales.numel() > 1), int(bias is not None), int(x_scales is not None)),
        *(schedule.tiles, schedule.steps, schedule.split_tiles, schedule.share),
        _PREFETCH_WEIGHTS // (tile.n * step * ceil_div(schedule.blocks, processors)),
        ceil_div(schedule.tiles * schedule.steps, schedule.blocks * _LEAD_SHARE),
        *(tile.stages, step // tile.k, _COUNTER_WORDS),
    )
    options = {"num_warps": tile.warps, "maxnreg": tile.registers, "launch_pdl": True}
    return [*before, Launch(fp4_linear, schedule.blocks, args, options)]


def _weight_descriptors(weight: Parts, tile: Tile) -> tuple[TensorDescriptor, TensorDescriptor]:
    strips, chunks, scale_words = weight.scales.shape
    box_strips, box_chunks, boxes = tile.n // STRIP_ROWS, tile.k // CHUNK_COLS, CHUNK_WORDS // _BOX_WORDS
    shape, strides = [strips, chunks * boxes, _BOX_WORDS], [chunks * CHUNK_WORDS, _BOX_WORDS, 1]
    return (
        _Descriptor(weight.codes, shape, strides, [box_strips, box_chunks * boxes, _BOX_WORDS], _WORD_LAYOUT),
        _Descriptor(
            weight.scales,
            [strips, chunks, scale_words],
            [chunks * scale_words, scale_words, 1],
            [box_strips, box_chunks, scale_words],
            _WORD_LAYOUT,
        ),
    )


def _activations(x: Tensor | Parts, target: Target) -> tuple[Tensor, Tensor | None, list[Launch]]:
    """x in 16 bits, its float32 scale for each row if it has one, and the launch that must fill it first."""
    m, k = x.shape
    padding = -k % _ROW_MULTIPLE
    if not isinstance(x, Parts):
        return F.pad(x, (0, padding)) if padding else x, None, []
    # Elements times their one-byte block scales are exact in bf16. Float32 scales wait for the epilogue.
    widened = x.codes.new_empty((m, k + padding), dtype=torch.bfloat16)
    launch = dequantize.launch(x, widened, target, _WIDEN_TILE, with_row_scales=False)
    return widened, None if x.row_scales is None else x.row_scales.contiguous(), [launch]
