"""What we hand to torch._scaled_mm on chips that are not here: against its meta function, and by value."""

from dataclasses import replace

import pytest
import torch
from helpers import assert_linear_close, linear_call, needs_hopper, operand, randn
from torch._subclasses.fake_tensor import FakeTensorMode

import narrowcast as nc
from narrowcast.compat import torch_internals
from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.specs.linear import LinearVariant
from narrowcast.kernels.vendor.entries import VENDOR
from narrowcast.runtime import selection
from narrowcast.runtime.dispatch import record_kernels
from narrowcast.runtime.runner import run_entry
from narrowcast.runtime.self_check import find_fault
from narrowcast.targets import TARGETS

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
ROW, TENSOR = "fp8_e4m3:row", "fp8_e4m3:tensor"
# The chip, the formats of x and of the weight, and K. Together they reach every entry.
CASES = [
    ("sm_90", "fp8_e5m2:tensor", TENSOR, 48),
    ("sm_90", "fp8_e4m3:1x128", "fp8_e4m3:128x128", 512),
    ("sm_89", TENSOR, "fp8_e5m2:tensor", 48),
    ("sm_89", "fp8_e5m2:row", ROW, 48),
    ("gfx942", "fp8_e4m3fnuz:tensor", "fp8_e5m2fnuz:tensor", 48),
    ("gfx942", "fp8_e4m3fnuz:row", "fp8_e4m3fnuz:row", 48),
    ("sm_100", "fp8_e5m2:tensor", TENSOR, 48),
    ("sm_120", ROW, ROW, 48),
    ("gfx950", TENSOR, "fp8_e5m2:tensor", 48),
    ("gfx1201", ROW, ROW, 48),
    ("sm_100", "nvfp4", "nvfp4", 96),
    ("sm_120", "mxfp8", "mxfp8", 96),
    ("gfx950", "mxfp4", "mxfp4", 128),
    ("gfx950", "mxfp8", "mxfp8", 128),
]


def entry_for(chip, variant, rows=1024):
    return selection.first_fitting(selection.entries_for("linear", variant.formats, TARGETS[chip]), variant, rows)


def values_of(codes, scales):
    """Of [rows, K] codes, read as torch documents each kind of scaling."""
    if codes.dtype == torch.float4_e2m1fn_x2:
        nibbles = torch.stack([codes.view(torch.uint8) & 15, codes.view(torch.uint8) >> 4], -1).flatten(1).long()
        codes = torch.cat([E2M1, -E2M1])[nibbles]
    rows, k = codes.shape
    if scales.dtype != torch.float32:
        blocks = k // (16 if scales.dtype == torch.float8_e4m3fn else 32)
        row, block = torch.arange(rows)[:, None], torch.arange(blocks)
        tiled = (row // 128 * -(-blocks // 4) + block // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
        scales = scales.float().flatten()[row * blocks + block if torch.version.hip else tiled]
    scales = torch.atleast_2d(scales)
    return codes.double() * scales.repeat_interleave(rows // len(scales), 0).repeat_interleave(k // scales.shape[1], 1)


@pytest.fixture
def scaled_mm(monkeypatch):
    """In place of torch's: it checks the arguments as torch would on a GPU, then multiplies."""

    def stand_in(a, b, scale_a, scale_b, bias, out, **options):
        operands = [a, b, scale_a, scale_b, *([] if bias is None else [bias])]
        assert [each.data_ptr() % 16 for each in (*operands, out)] == [0] * (len(operands) + 1)
        with FakeTensorMode():
            fakes = [
                torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="cuda") for each in operands
            ]
            described = torch._scaled_mm(*fakes, **options)
        assert (described.shape, described.dtype) == (out.shape, out.dtype)
        scale_b = scale_b.T if scale_b.dtype == torch.float32 and scale_b.ndim else scale_b
        out.copy_(values_of(a, scale_a) @ values_of(b.T, scale_b).T + (0 if bias is None else bias))

    monkeypatch.setattr(torch_internals, "scaled_mm", stand_in)


def off_boundary(tensor):
    """The same values, starting one element into their storage."""
    return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)


@pytest.mark.parametrize(("chip", "x_format", "w_format", "k"), CASES)
def test_arguments_and_values(chip, x_format, w_format, k, scaled_mm, monkeypatch, fresh_stores):
    monkeypatch.setattr(torch.version, "hip", "7.1.0" if chip.startswith("gfx") else None)
    x, w = operand(x_format, 256, k), operand(w_format, 128, k, seed=1)
    variant = LinearVariant("linear", (x_format, w_format), k, 128, has_bias=False)
    entry = entry_for(chip, variant)
    assert entry in VENDOR
    bias = off_boundary(randn(128)) if entry.fits(variant._replace(has_bias=True)) else None
    call = linear_call(x, w, bias, torch.bfloat16)
    call = replace(call, weight=Parts.map(call.weight, off_boundary)._replace(codes=call.weight.codes))
    run_entry(entry, call, TARGETS[chip])
    assert_linear_close(call.out, x, w, bias)
    assert find_fault(entry, variant, torch.device("cpu"), TARGETS[chip]) is None


def test_the_cases_reach_every_entry():
    reached = {entry_for(chip, LinearVariant("linear", (x, w), k, 128, has_bias=False)) for chip, x, w, k in CASES}
    assert reached == set(VENDOR)


def test_nvfp4_with_a_global_scale_for_each_row(scaled_mm):
    x = operand("nvfp4", 200, 64)
    w = torch.cat([operand("nvfp4", 16, 64, seed=seed) for seed in range(2)])
    call = linear_call(x, w, None, torch.bfloat16)
    run_entry(entry_for("sm_100", call.variant), call, TARGETS["sm_100"])
    assert_linear_close(call.out, x, w)


@pytest.mark.parametrize(
    ("chip", "formats", "options"),
    [
        ("sm_80", (TENSOR, TENSOR), {}),
        ("sm_89", ("fp8_e5m2:tensor", "fp8_e5m2:tensor"), {}),
        ("sm_89", (ROW, "fp8_e5m2:row"), {}),
        ("sm_89", (TENSOR, "fp8_e5m2:tensor"), {"has_many_scales": True}),
        ("sm_89", ("fp8_e4m3:1x128", "fp8_e4m3:128x128"), {}),
        ("sm_89", (ROW, ROW), {"n": 4104}),
        ("sm_100", ("nvfp4", "nvfp4"), {"k": 4112}),
        ("sm_100", ("mxfp8", "mxfp8"), {"out_dtype": torch.float32}),
        ("sm_100", ("mxfp8", "mxfp8"), {"batch_invariant": True}),
        ("sm_100", (ROW, "fp8_e5m2:row"), {}),
        ("gfx1201", (ROW, "fp8_e5m2:row"), {}),
        ("gfx1100", (TENSOR, TENSOR), {}),
        ("gfx942", (ROW, ROW), {}),
        ("gfx950", ("nvfp4", "nvfp4"), {}),
    ],
)
def test_what_torch_refuses_stays_with_our_kernels(chip, formats, options):
    assert entry_for(chip, LinearVariant("linear", formats, has_bias=False, **options)).tiles


@pytest.mark.parametrize(("rocm", "serves"), [("6.4.1", False), ("7.2.0", True), ("7.13.0", False)])
def test_mx_on_gfx950_goes_by_the_version_of_rocm(rocm, serves, monkeypatch, fresh_stores):
    monkeypatch.setattr(torch.version, "hip", rocm)
    assert (entry_for("gfx950", LinearVariant("linear", ("mxfp4", "mxfp4"), has_bias=False)) in VENDOR) == serves


@pytest.mark.parametrize("format", [TENSOR, ROW])
def test_chips_with_fp8_send_large_products_to_their_vendor(format):
    variant = LinearVariant("linear", (format, format), has_bias=False)
    ours = [name for name, chip in TARGETS.items() if chip.has("fp8") and entry_for(name, variant) not in VENDOR]
    assert ours == (["sm_90"] if format == ROW else [])


@needs_hopper
@pytest.mark.parametrize("format", [TENSOR, ROW])
def test_operands_that_start_off_a_boundary(format):
    x, w = operand(format, 2, 512, 256, device="cuda"), operand(format, 256, 256, device="cuda", seed=1)
    x, w = (nc.QTensor.from_parts(format, off_boundary(each.codes), off_boundary(each.scales)) for each in (x, w))
    bias = off_boundary(randn(256, device="cuda"))
    with record_kernels() as used:
        outputs = [nc.linear(x, w, bias) for _ in range(3)]
    for y in outputs:
        assert_linear_close(y, x, w, bias)
    assert {entry.name for entry in used} == {"scaled_mm" if format == TENSOR else "hopper_fp8"}
