"""The kernels behind `compute=` against their twins: interpreted, and on a GPU with every tile."""

import math

import pytest
import torch
from helpers import (
    ALL_FORMATS,
    INTERPRETED,
    KERNEL_DEVICE,
    assert_close,
    assert_equal,
    needs_gpu,
    operand,
    runs_kernels,
)

from narrowcast.formats.layouts import in_layout
from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.specs import int8_linear, sample_call
from narrowcast.kernels.contract.specs.linear import LinearVariant
from narrowcast.kernels.contract.specs.prologue import PrologueKind
from narrowcast.kernels.contract.specs.recast import SPEC, RecastVariant, recast_call
from narrowcast.kernels.reference.entries import run_twin
from narrowcast.runtime.selection import entries_for
from narrowcast.targets import TARGETS, target_of
from narrowcast.tensor import stored_parts

pytestmark = runs_kernels
HALF = "fp16" if INTERPRETED else "bf16"  # the interpreter's bf16 is wrong
FP8 = "fp8_e4m3:row"


def finished(call):
    """The call after each tile of each kernel."""
    chip = TARGETS["sm_80"] if INTERPRETED else target_of(torch.device("cuda"))
    entries = [entry for entry in entries_for(call.op, call.formats, chip) if entry.tiles and entry.fits(call.variant)]
    assert entries
    for entry in entries:
        ordered = call.reordered(lambda parts, layout=entry.layout: in_layout(parts, layout))
        assert ordered.layout == entry.layout
        for tile in entry.tiles_for(call.variant, chip):
            for result in call.results:
                result.untyped_storage().fill_(0x7F)
            for launch in entry.load().plan(
                ordered, entry, chip.without("cuda", "mma.sync") if INTERPRETED else chip, tile
            ):
                launch.run()
            yield ordered


def assert_recast_as_the_twin(source, to, spans=()):
    run_twin(expected := recast_call(source, to, spans))
    moved = source.map(lambda part: part.to(KERNEL_DEVICE)) if isinstance(source, Parts) else source.to(KERNEL_DEVICE)
    for call in finished(recast_call(moved, to, spans)):
        if isinstance(call.out, Parts):
            assert_equal(call.out.scales, expected.out.scales)
            is_number = expected.out.scales[..., 0].isfinite()
            assert_equal(call.out.codes.cpu()[is_number], expected.out.codes[is_number])
        else:
            assert_equal(call.out, expected.out)


SOME = [("nvfp4", "int8"), ("nvfp4", HALF), ("mxfp4", FP8), ("mxfp8", "int8"), ("fp8_e4m3:128x128", "fp8_e4m3fnuz:row")]
MORE = [(name, "int8") for name in ALL_FORMATS if "fnuz" not in name] + [
    ("nvfp4", FP8),
    ("mxfp8", FP8),
    ("mxfp4", HALF),
]


@pytest.mark.parametrize(("format", "to"), SOME if INTERPRETED else list(dict.fromkeys(SOME + MORE)))
def test_a_weight_is_recast(format, to):
    n, k = (67, 579) if INTERPRETED else (300, 2304)
    weight = stored_parts(operand(format, 2, n, k))
    weight.codes[0, 65] = 0
    if weight.format.scale_type != "float32":
        weight.scales[1, 66, 1] = 0x7F if format == "nvfp4" else 0xFF
    if to != HALF or format == "nvfp4":  # in a fragment order an MX block's NaN spoils its row
        assert_recast_as_the_twin(weight, to, (range(7, 8), range(63, n)))
    if not INTERPRETED:
        assert_recast_as_the_twin(weight.expert(0), to)


@needs_gpu
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("k", [16, 4096, 14336])
def test_every_fp4_code_and_scale_is_recast_to_fp8(format, k):
    """Rows differ in their largest scale, so that products reach ties and e4m3's subnormals."""
    weight, generator = stored_parts(operand(format, 300, k)), torch.Generator().manual_seed(0)
    least, most = (0, 126) if format == "nvfp4" else (110, 134)
    tops = torch.linspace(least, most, 300)[:, None]
    weight.codes.random_(generator=generator)
    weight.scales.copy_((least + torch.rand(weight.scales.shape, generator=generator) * (tops - least)).round())
    assert_recast_as_the_twin(weight, FP8)


@pytest.mark.parametrize("to", ["int8", FP8][: 1 if INTERPRETED else 2])
def test_rows_of_several_steps(to):
    weight = stored_parts(operand("nvfp4", 2 if INTERPRETED else 70, 16384 + 64))
    assert_recast_as_the_twin(weight, to)


def test_bits_after_the_last_code_are_ignored():
    weight = stored_parts(operand("mxfp6_e2m3", 3, 33))
    weight.codes[:, -1] = 0xFF
    assert_recast_as_the_twin(weight, "int8")


@pytest.mark.parametrize("k", [100] if INTERPRETED else [100, 4096, 14336, 28672, 40000])
def test_plain_rows_are_recast(k):
    x = operand(HALF, 5, k)
    x[1], x[2, 3], x[3, 70] = 0, math.inf, math.nan
    assert_recast_as_the_twin(x, "int8")


@pytest.mark.parametrize("k", [200] if INTERPRETED else [200, 3072, 15360, 40000])
def test_plain_rows_are_recast_after_a_prologue(k):
    dtype = torch.float16 if INTERPRETED else torch.bfloat16
    for kind in (PrologueKind("gelu_tanh", (dtype,)), PrologueKind("layer_norm", (dtype, dtype), True, True)):
        variant = RecastVariant("recast", (HALF, "int8"), k, kind)
        run_twin(expected := sample_call(variant, 5, torch.device("cpu")))
        for call in finished(sample_call(variant, 5, torch.device(KERNEL_DEVICE))):
            assert SPEC.difference(call, expected) is None


@pytest.mark.parametrize(("experts", "epilogue"), [(0, None), (0, "gelu"), (3, "silu_mul")])
def test_the_int8_product(experts, epilogue):
    variant = LinearVariant(
        int8_linear.OP, ("int8", "int8"), 256, 300, torch.float32, experts=experts, epilogue=epilogue
    )
    variant = variant._replace(has_bias=epilogue is not None)
    run_twin(expected := sample_call(variant, 131, torch.device("cpu")))
    for call in finished(sample_call(variant, 131, torch.device(KERNEL_DEVICE))):
        assert_close(call.out.cpu(), expected.out)
