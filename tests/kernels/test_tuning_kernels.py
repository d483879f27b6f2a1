"""The experts' gradients and the adapters' kernels against their twins: interpreted, or on a GPU."""

import pytest
import torch
from helpers import INTERPRETED, KERNEL_DEVICE, assert_close, needs_gpu, runs_kernels
from test_portable import loops_to_run_time_bounds  # noqa: F401

from narrowcast.kernels.contract.specs import sample_call
from narrowcast.kernels.contract.specs.gated import GateVariant
from narrowcast.kernels.contract.specs.linear import LinearVariant
from narrowcast.kernels.contract.specs.lora import LoraVariant
from narrowcast.kernels.reference.entries import run_twin
from narrowcast.ops.training import RECIPES
from narrowcast.runtime.selection import entries_for
from narrowcast.targets import TARGETS, target_of

pytestmark = runs_kernels

HALF = "fp16" if INTERPRETED else "bf16"  # the interpreter's bf16 arithmetic is wrong


def ours_and_twin(variant, rows, chip=None, change=lambda call: None, result=0):
    call, twin = (sample_call(variant, rows, torch.device(name)) for name in (KERNEL_DEVICE, "cpu"))
    change(call), change(twin)
    target = TARGETS["sm_80"] if INTERPRETED else target_of(call.device)
    entries = entries_for(call.op, call.formats, TARGETS[chip] if chip else target)
    entry = next(each for each in entries if each.fits(variant))
    for launch in entry.load().plan(call, entry, target, *entry.tiles):
        # float32 holds the same values as bf16.
        args = ("fp32" if INTERPRETED and isinstance(each, str) and each == "bf16" else each for each in launch.args)
        launch._replace(args=tuple(args)).run()
    run_twin(twin)
    return call.results[result].cpu(), twin.results[result]


def gradient_variant(recipe):
    formats = RECIPES[recipe].inputs, RECIPES[recipe].gradients
    return LinearVariant("grouped_weight_gradient", formats, 133, 70, torch.float32, experts=3)


@pytest.mark.parametrize("chip", [None] if INTERPRETED else [None, "sm_75", "sm_80", "gfx1100"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_weight_gradient(recipe, chip):
    ours, twin = ours_and_twin(gradient_variant(recipe), 150, chip)
    assert_close(ours, twin, 1e-3)
    assert twin[0].all()
    assert not ours[1].any()


@needs_gpu
@pytest.mark.parametrize("recipe", ["fp8_hybrid", "fp8_row", "fp8_block"])
@pytest.mark.parametrize(("n", "k", "experts", "dtype"), [(320, 136, 3, torch.float32), (1024, 1160, 11, None)])
def test_weight_gradient_of_many_tiles(recipe, n, k, experts, dtype):
    ours, twin = ours_and_twin(gradient_variant(recipe)._replace(n=n, k=k, experts=experts, out_dtype=dtype), 600)
    assert_close(ours, twin, 1e-3 if dtype else None)


@pytest.mark.filterwarnings("ignore:offsets must rise")
def test_offsets_out_of_bounds_are_clamped():
    def change(call):
        call.offsets.copy_(torch.tensor([-400, 140, 2**31 - 1]))

    assert_close(*ours_and_twin(gradient_variant("fp8_row")._replace(k=40), 20, change=change), 1e-3)


@pytest.mark.parametrize(("format", "size"), [(HALF, 70), ("fp32", 1100)])
@pytest.mark.parametrize("result", [0, 1])
def test_gate_gradient(format, size, result):
    assert_close(*ours_and_twin(GateVariant("gate_gradient", (format,), size, "silu"), 5, result=result))


@pytest.mark.parametrize(
    ("formats", "k", "widths", "rank", "is_gated", "rows"),
    [
        ((HALF, "fp32"), 2100, (200, 70, 130), 4, False, 1),
        ((HALF, "fp32"), 64, (300, 300), 16, True, 2),
        ((HALF, HALF), 71, (33, 33), 3, True, 19),
        (("fp32", "fp32"), 40, (50,), 130, False, 1),
    ],
)
def test_adapters(formats, k, widths, rank, is_gated, rows):
    assert_close(*ours_and_twin(LoraVariant("lora", formats, k, widths, rank, is_gated), rows))
