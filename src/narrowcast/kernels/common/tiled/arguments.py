"""The arguments that both tuned matmuls take, by name."""

import torch
from torch import Tensor

from narrowcast.formats.catalog import Format, ceil_div
from narrowcast.formats.parts import Parts
from narrowcast.kernels.common import dequantize
from narrowcast.kernels.common.encoding import encoding_of, row_scale_args
from narrowcast.kernels.common.epilogue import bias_or_stand_in, destination_of, epilogue_of
from narrowcast.kernels.common.tiled.factors import Factors
from narrowcast.kernels.common.tiled.schedule import Schedule
from narrowcast.kernels.common.tiled.spec import Spec
from narrowcast.kernels.common.tiled.stream_k import COUNTER_WORDS, Split
from narrowcast.kernels.contract.entry import Tile
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs.linear import LinearCall
from narrowcast.targets import Target

WIDEN_TILE = Tile(1, 1, 2048, 4, 1)
# They undo the factors that `decode_chunk` leaves in its values.
FRAGMENT_GAINS = {"nvfp4": 2.0**7, "mxfp4": 0.5, "mxfp8": 2.0**-7}
_MOST_PARTS = 4  # that a grouped matmul's last tiles are split into

# Triton would compile anew for each of these that is 1 or a multiple of 16.
ANY_VALUE = ("factors", "split", "out.given_scale", "problem.m", "problem.n", "problem.row_tiles")


def shared_arguments(call: LinearCall, target: Target, spec: Spec, schedule: Schedule) -> dict[str, object]:
    weight = call.weight
    most_parts = _MOST_PARTS if spec.is_grouped and not call.batch_invariant else 1
    if schedule.split_tiles or most_parts > 1:
        words = COUNTER_WORDS.value + 2 * schedule.blocks * spec.BM * spec.BN
        scratch = weight.codes.new_empty(words, dtype=torch.float32)
    else:  # it is never touched, and an allocation takes microseconds
        scratch = weight.codes.view(torch.float32)
    x_scales = call.x.row_scales if isinstance(call.x, Parts) else None
    return {
        "factors": Factors(
            *((scratch, 0, 0, 0) if weight.row_scales is None else (*row_scale_args(weight), 1)),
            *((scratch, 0) if x_scales is None else (x_scales, x_scales.stride(0))),
            *(bias_or_stand_in(call), int(call.bias is not None)),
        ),
        "out": destination_of(call),
        "scratch": scratch,
        "split": Split(schedule.tiles, schedule.steps, schedule.split_tiles, schedule.share, schedule.span, most_parts),
        "SPEC": spec,
        "WEIGHT": encoding_of(weight.format, target),
        "EPILOGUE": epilogue_of(call, target),
    }


def row_words(weight: Parts) -> int:
    """Of canonical block scales."""
    return ceil_div(weight.shape[-1], word_cols(weight.format) or 1)


def word_cols(format: Format) -> int:
    """The columns that 32 bits of canonical block scales cover; 0 if there are none."""
    return format.block_cols * 4 // format.stored_scale_dtype.itemsize if format.reach == "block" else 0


def widened(x: Parts, target: Target) -> tuple[Tensor, Launch]:
    """Elements times their one-byte block scales, which is exact in bf16. Float32 scales wait for the epilogue."""
    m, k = x.shape
    allocate = x.codes.new_zeros if k % 8 else x.codes.new_empty  # rows are padded to 16 bytes
    values = allocate((m, k + -k % 8), dtype=torch.bfloat16)
    return values, dequantize.launch(x, values, target, WIDEN_TILE, with_row_scales=False)
