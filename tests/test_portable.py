"""The portable matmul against float64: in Triton's interpreter, and on a GPU in every chip's configuration."""

import dataclasses

import pytest
import torch
from helpers import (
    ALL_FORMATS,
    INTERPRETED,
    KERNEL_DEVICE,
    assert_equal,
    assert_linear_close,
    needs_gpu,
    needs_hopper,
    randn,
    runs_kernels,
)

import narrowcast as nc
from narrowcast.formats.catalog import FORMATS, PLAIN_DTYPES
from narrowcast.formats.packing import pack
from narrowcast.kernels.calls import LinearCall
from narrowcast.kernels.selection import entries_for
from narrowcast.targets import TARGETS, target_of
from narrowcast.tensor import stored_parts


def run(name, chip, x, w, bias=None, tile=None):
    """Run what `chip` would run, on the device at hand."""
    x = stored_parts(x) if isinstance(x, nc.QTensor) else x
    call = LinearCall(x, stored_parts(w), bias, torch.full((x.shape[0], w.shape[0]), torch.nan, device=KERNEL_DEVICE))
    entry = entry_of(name, call.formats, chip)
    # Whatever FP8 types the device at hand lacks are decoded from bytes.
    target = TARGETS[chip]
    if INTERPRETED or target.fp8 != target_of(call.device).fp8:
        target = dataclasses.replace(target, fp8=None)
    for launch in entry.load().plan(call, entry, target, tile or entry.tiles[0]):
        (for_interpreter(launch) if INTERPRETED else launch).run()
    return call.out


def for_interpreter(launch):
    import triton.language as tl

    args = dict(zip(launch.kernel.arg_names, launch.args, strict=True))
    if args["DOT"] == "bf16":  # its bf16 arithmetic is wrong, and float32 holds the same values
        args["DOT"] = "fp32"
    args["k"] = tl.constexpr(args["k"])  # with numpy 2.4, Triton 3.6 cannot loop to a run-time bound
    return launch._replace(args=tuple(args.values()))


def entry_of(name, formats, chip):
    return next(entry for entry in entries_for("linear", formats, chip) if entry.name == name)


def operand(format, rows, cols, seed):
    sizes = randn(rows, cols // 16 + 1, dtype=torch.float32, seed=seed).exp().repeat_interleave(16, 1)[:, :cols]
    values = (randn(rows, cols, dtype=torch.float32, seed=seed) * sizes).to(KERNEL_DEVICE)
    return values.to(PLAIN_DTYPES[format]) if format in PLAIN_DTYPES else nc.quantize(values, format)


def check_every_tile(name, chip, x_format, w_format, shape, tolerance=None):
    m, n, k = shape
    x, w, bias = (
        operand(x_format, m, k, 0),
        operand(w_format, n, k, 1),
        randn(n, dtype=torch.float32, device=KERNEL_DEVICE),
    )
    for tile in entry_of(name, (x.format if hasattr(x, "format") else x_format, w.format), chip).tiles:
        assert_linear_close(run(name, chip, x, w, bias, tile), x, w, bias, tolerance)


@runs_kernels
@pytest.mark.parametrize("chip", ["sm_86"] if INTERPRETED else ["sm_75", "sm_90", "gfx1100"])
@pytest.mark.parametrize("format", [name for name in ALL_FORMATS if name.endswith(":tensor") or ":" not in name])
def test_every_finite_code(chip, format):
    described = FORMATS[format]
    codes = (torch.arange(256) % 2**described.element.bits).to(torch.uint8).repeat(16, 1)
    ones = nc.quantize(torch.ones(16, 256), format)

    def weight(codes):
        return nc.QTensor.from_parts(format, pack(codes, described.element.bits), ones.scales, ones.global_scale).to(
            KERNEL_DEVICE
        )

    finite = weight(codes).dequantize(torch.float32).isfinite().cpu()
    codes[1:] *= finite[1:]
    w = weight(codes)
    assert w.codes.numel() * 8 == w.numel() * described.element.bits
    y = run("widened_dot", chip, torch.eye(256, dtype=torch.bfloat16, device=KERNEL_DEVICE), w).T
    assert_equal(y[1:], w.dequantize(torch.float32)[1:])
    assert y[0].isnan().all() == (not finite.all())


PAIRS = [
    ("bf16", "nvfp4"),
    ("fp16", "nvfp4"),
    ("bf16", "mxfp4"),
    ("fp16", "mxfp8_e5m2"),
    ("fp32", "mxfp6_e2m3"),
    ("bf16", "fp8_e4m3:128x128"),
    ("fp16", "fp8_e5m2fnuz:row"),
    ("nvfp4", "nvfp4"),
    ("mxfp6_e3m2", "mxfp8"),
    ("fp8_e4m3fnuz:1x128", "mxfp4"),
    ("fp8_e5m2", "fp8_e4m3:1x128"),
]


@needs_gpu
@pytest.mark.parametrize("chip", ["sm_75", "sm_86", "gfx90a"])
@pytest.mark.parametrize(("x_format", "w_format"), PAIRS)
def test_widened_tiles(chip, x_format, w_format):
    check_every_tile("widened_dot", chip, x_format, w_format, (130, 144, 512))


@runs_kernels
@pytest.mark.parametrize(("x_format", "w_format"), PAIRS)
def test_widened_tiles_on_ragged_shapes(x_format, w_format):
    check_every_tile("widened_dot", "sm_90", x_format, w_format, (19, 133, 261))


@needs_hopper
@pytest.mark.parametrize("chip", ["sm_90", "gfx950"])
@pytest.mark.parametrize("shape", [(1100, 144, 512), (19, 133, 261)])
@pytest.mark.parametrize(
    ("x_format", "w_format"),
    [("fp8_e4m3", "fp8_e4m3"), ("fp8_e4m3:row", "fp8_e5m2:row"), ("fp8_e5m2:1x128", "fp8_e4m3:128x128")],
)
def test_fp8_tiles(chip, shape, x_format, w_format):
    # Hopper's FP8 instruction keeps about 14 bits of a sum, so the bound is the one for bf16 output.
    check_every_tile("fp8_dot", chip, x_format, w_format, shape, tolerance=3e-3)


@needs_hopper
@pytest.mark.parametrize("chip", ["sm_100", "gfx950"])
@pytest.mark.parametrize("shape", [(130, 144, 512), (19, 133, 261)])
@pytest.mark.parametrize(("x_format", "w_format"), [("mxfp8", "mxfp8_e5m2"), ("mxfp4", "mxfp4"), ("mxfp8", "mxfp4")])
def test_block_scaled_tiles(chip, shape, x_format, w_format):
    """Triton widens these itself on Hopper, which still tests what we feed the instruction."""
    check_every_tile("scaled_dot", chip, x_format, w_format, shape)


@needs_gpu
def test_a_long_fp8_sum_keeps_its_small_terms():
    x = torch.ones(16, 16384, device="cuda")
    x[:, 0] = 448
    q = nc.quantize(x, "fp8_e4m3", scale=1.0)
    assert (nc.linear(q, q) / 217087 - 1).abs().max() < 1e-3
