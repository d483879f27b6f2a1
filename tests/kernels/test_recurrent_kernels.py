"""The kernels of layers with a state against their twins: on the CPU, and interpreted or on a GPU."""

import pytest
import torch
from helpers import INTERPRETED, KERNEL_DEVICE, runs_kernels

from narrowcast.kernels.contract.samples import sums_difference
from narrowcast.kernels.contract.specs import sample_call
from narrowcast.kernels.contract.specs.recurrent import ConvVariant, GatedNormVariant, RecurrenceVariant
from narrowcast.kernels.reference.entries import run_twin
from narrowcast.runtime.runner import run_entry
from narrowcast.runtime.selection import entries_for, usable_entries
from narrowcast.targets import TARGETS, target_of

CPU = torch.device("cpu")
HALF = "fp16" if INTERPRETED else "bf16"  # the interpreter's bf16 arithmetic is wrong
TOLERANCE = {"fp32": 2e-5, "fp16": 5e-3, "bf16": 2e-2}


def variants(half):
    return [
        ConvVariant("short_conv", (half, half), 300),
        ConvVariant("short_conv", (half, half), 130, 4, True, "prompt"),
        ConvVariant("short_conv", ("fp32", half), 21, 3, True),
        RecurrenceVariant("recurrence", (half, "fp32"), True, 4, 2, 24, 48),
        RecurrenceVariant("recurrence", (half, half), True, 2, 1, 128, 64, "prompt"),
        RecurrenceVariant("recurrence", ("fp32", "fp32"), True, 1, 1, 8, 16, "prompt"),
        RecurrenceVariant("recurrence", ("fp32", "fp32"), False, 4, 2, 48, 12),
        RecurrenceVariant("recurrence", (half, half), False, 2, 1, 128, 40, "prompt"),
        GatedNormVariant("gated_norm", (half, half), 1200, 100, 100, "after"),
        GatedNormVariant("gated_norm", (half, "fp32"), 2200, 1100, 2200, "before"),
        GatedNormVariant("gated_norm", ("fp32", "fp32"), 24, 8, 24, "sigmoid"),
    ]


def call_of(variant, device):
    """Inputs are slices of wider tensors, and slot 0 and the padding hold NaN."""
    call = sample_call(variant, 70 if variant.role == "prompt" else 7, torch.device(device))
    strided = {"short_conv": ["x"], "recurrence": ["dt", "beta"], "gated_norm": ["gate"]}[variant.op]
    for name in strided:
        if (x := getattr(call, name)) is not None:
            setattr(call, name, torch.cat([x * torch.nan, x], 1)[:, x.shape[1] :])
    if variant.op != "gated_norm":
        call.states[0] = call.x[-1] = getattr(call, strided[0])[-1] = torch.nan
    return call


def assert_like_the_twin(call, variant):
    run_twin(expected := call_of(variant, CPU))
    assert sums_difference(call.out, expected.out, TOLERANCE[variant.formats[0]]) is None
    if variant.op != "gated_norm":
        assert sums_difference(call.states[1:], expected.states[1:], TOLERANCE[variant.formats[0]]) is None


def launch(call):
    # The interpreter runs no PTX, and so takes a chip that does not overlap launches.
    target = TARGETS["sm_80"] if INTERPRETED else target_of(call.device)
    entry = entries_for(call.op, call.formats, target)[0]
    for each in entry.load().plan(call, entry, target, entry.load().choose_tile(call, entry, target)):
        each.run()
    return call


@runs_kernels
@pytest.mark.parametrize("variant", variants(HALF), ids=str)
def test_gpu_kernels(variant):
    assert_like_the_twin(launch(call_of(variant, KERNEL_DEVICE)), variant)


@runs_kernels
def test_chunks_stay_right_when_every_key_is_the_same():
    """The powers of such a chunk's triangle are huge, though its inverse is not."""
    variant = RecurrenceVariant("recurrence", (HALF, HALF), True, 1, 1, 32, 32, "prompt")
    call, expected = (sample_call(variant, 70, torch.device(device)) for device in (KERNEL_DEVICE, CPU))
    for each in (call, expected):
        each.x[:, :64], each.beta[:], each.dt[:] = each.x[0, :64].clone(), 9.0, -9.0
    run_twin(expected)
    assert sums_difference(launch(call).out, expected.out, 2e-2) is None


@pytest.mark.parametrize("variant", variants("bf16"), ids=str)
def test_cpu_kernels(variant):
    target = target_of(CPU)
    entries = usable_entries(variant.op, variant.formats, target)[:-1]
    if not entries:
        pytest.skip("this processor has no kernels")
    for entry in entries:
        assert entry.fits(variant)
        run_entry(entry, call := call_of(variant, CPU), target)
        assert_like_the_twin(call, variant)
