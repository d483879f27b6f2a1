"""The portable matmul against float64: in Triton's interpreter, and on a GPU in every chip's configuration."""

import dataclasses
import random
from unittest import mock

import every_code
import pytest
import torch
from helpers import (
    EPILOGUES,
    INTERPRETED,
    KERNEL_DEVICE,
    assert_close,
    assert_equal,
    assert_linear_close,
    assert_same_parts,
    exact_grouped,
    exact_linear,
    exact_values,
    linear_call,
    needs_fp8,
    needs_gpu,
    needs_hopper,
    offsets_of,
    operand,
    randn,
    result_of,
    runs_kernels,
)

import narrowcast as nc
from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.layouts import fragments, in_layout
from narrowcast.formats.layouts.fragments import FP8_FRAGMENTS, FRAGMENTS
from narrowcast.formats.layouts.word_order import WORD_ORDER
from narrowcast.formats.parts import CANONICAL
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs.input_gradient import InputGradientCall
from narrowcast.kernels.contract.specs.unpack import unpack_call
from narrowcast.kernels.triton_backend import TRITON, run_launches
from narrowcast.runtime.selection import entries_for
from narrowcast.targets import TARGETS, target_of
from narrowcast.tensor import stored_parts


def run(name, chip, x, w, bias=None, tile=None, processors=0, **options):
    """Run what `chip` would run, on the device at hand."""
    call = linear_call(x, w, bias, torch.float32, **options)
    return run_call(call, entry_of(name, call.formats, chip), chip, tile, processors)


def run_call(call, entry, chip, tile=None, processors=0):
    # Whatever FP8 types the device at hand lacks are decoded from bytes.
    target = dataclasses.replace(TARGETS[chip], processors=processors).without("pdl")
    if INTERPRETED or target.fp8 != target_of(call.device).fp8:
        target = target.without("fp8", "fp8 fnuz")
    for launch in entry.load().plan(call, entry, target, tile or entry.tiles[0]):
        if not torch.version.hip:
            launch.options.pop("kpack", None)
        (for_interpreter(launch) if INTERPRETED else launch).run()
    return result_of(call)


def for_interpreter(launch):
    args = dict(zip(launch.kernel.arg_names, launch.args, strict=True))
    if (
        getattr(args.get("METHOD"), "dot", None) == "bf16"
    ):  # its bf16 arithmetic is wrong; float32 holds the same values
        args["METHOD"] = args["METHOD"]._replace(dot="fp32")
    return launch._replace(args=tuple(args.values()))


@pytest.fixture(autouse=True)
def loops_to_run_time_bounds(monkeypatch):
    """Triton 3.6's interpreter calls `int` on arrays of one element, which numpy 2.4 refuses."""
    if INTERPRETED and TRITON.version() == (3, 6):
        from triton.runtime import interpreter

        def patch(tensor, scope, original=interpreter._patch_lang_tensor):
            original(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch)


def entry_of(name, formats, chip):
    return next(
        entry
        for entry in entries_for("linear", formats, TARGETS[chip])
        if (entry.name, entry.layout) == (name, CANONICAL)
    )


def check_every_tile(name, chip, x_format, w_format, shape, tolerance=None):
    m, n, k = shape
    x, w, bias = (
        operand(x_format, m, k, device=KERNEL_DEVICE),
        operand(w_format, n, k, device=KERNEL_DEVICE, seed=1),
        randn(n, dtype=torch.float32, device=KERNEL_DEVICE),
    )
    for tile in entry_of(name, (x.format if hasattr(x, "format") else x_format, w.format), chip).tiles:
        assert_linear_close(run(name, chip, x, w, bias, tile), x, w, bias, tolerance)


@runs_kernels
@pytest.mark.parametrize("chip", ["sm_86"] if INTERPRETED else ["sm_75", "sm_90", "gfx1100"])
@pytest.mark.parametrize("format", every_code.KINDS)
def test_every_code_and_scale(chip, format):
    for x, w in every_code.operands(format):
        tile = entry_of("widened_dot", ("bf16", format), chip).tiles[-1 if INTERPRETED else 0]
        y = run("widened_dot", chip, x.to(KERNEL_DEVICE), w.to(KERNEL_DEVICE), tile=tile)
        assert every_code.difference(y, w) is None


@runs_kernels
@pytest.mark.parametrize(
    ("name", "chip", "x_format", "w_format", "epilogue"),
    [
        ("widened_dot", "gfx1100", "bf16", "nvfp4", "silu_mul"),
        ("widened_dot", "sm_75", "fp16", "fp8_e4m3:1x128", None),
        *[pytest.param("fp8_dot", "sm_89", "fp8_e4m3:1x128", "fp8_e4m3:128x128", "relu", marks=needs_fp8)]
        * (not INTERPRETED),
    ],
)
def test_few_rows_split_k(name, chip, x_format, w_format, epilogue):
    k = 1100 if chip == "sm_75" else 2700
    x, w = operand(x_format, 3, k, device=KERNEL_DEVICE), operand(w_format, 70, k, device=KERNEL_DEVICE, seed=1)
    bias = randn(70, dtype=torch.float32, device=KERNEL_DEVICE)
    entry = entry_of(name, (x_format, w_format), chip)
    for tile in entry.tiles[: 1 if INTERPRETED else 2]:
        with mock.patch.object(Launch, "run", autospec=True, side_effect=Launch.run) as launched:
            y = run(name, chip, x, w, bias, tile, processors=100, epilogue=epilogue)
        assert launched.call_count == 2
        assert_close(y, EPILOGUES[epilogue](exact_linear(x, w, bias)), 3e-3 if name == "fp8_dot" else None)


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


# gfx90a has no convert instruction, so its kernels are plain Triton throughout.
CHIPS = ["gfx90a"] if INTERPRETED else ["gfx90a", "sm_75", "sm_90"]


@runs_kernels
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("x_format", "w_format", "sizes"),
    [
        ("bf16", "nvfp4", (0, 1, 0, 133, 0)),
        ("fp8_e4m3:1x128", "fp8_e4m3:128x128", (17, 0, 40, 2, 70)),
        ("mxfp8", "mxfp6_e2m3", (0, 0, 0, 0, 0)),
    ],
)
def test_grouped_tiles(chip, x_format, w_format, sizes):
    x, bias = operand(x_format, 140, 136, device=KERNEL_DEVICE), operand("fp32", 5, 134, device=KERNEL_DEVICE)
    scale = torch.linspace(0.01, 0.1, 5) if w_format == "nvfp4" else None
    w = nc.quantize(operand("fp32", 5, 134, 136, seed=1), w_format, scale=scale).to(KERNEL_DEVICE)
    offsets = offsets_of(sizes, KERNEL_DEVICE)
    for tile in entry_of("widened_dot", (x_format, w.format), chip).tiles:
        y = run("widened_dot", chip, x, w, bias, tile, offsets=offsets)
        assert not y[sum(sizes) :].any()
        if sum(sizes):
            assert_close(y, exact_grouped(x, w, offsets, bias))


@runs_kernels
@pytest.mark.parametrize("given", [(30, 10, 35), (-5, 20, 2**31 - 1), (-(2**31), -1, -7), (99, 0, 3)])
def test_bad_offsets_are_clamped(given):
    x, w = operand("bf16", 40, 32, device=KERNEL_DEVICE), operand("mxfp4", 3, 16, 32, device=KERNEL_DEVICE)
    offsets = torch.tensor(given, dtype=torch.int32, device=KERNEL_DEVICE)
    expected = exact_grouped(x, w, offsets.clamp(0, 40).cummax(0).values)
    torch.testing.assert_close(run("widened_dot", "gfx90a", x, w, offsets=offsets), expected.float())


@runs_kernels
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("epilogue", "out_format"),
    [("relu", "fp8_e4m3:tensor"), ("gelu", "mxfp4"), ("silu", "mxfp8"), ("silu_mul", "nvfp4")],
)
def test_epilogue_tiles(chip, epilogue, out_format):
    x, w = operand("bf16", 19, 64, device=KERNEL_DEVICE) / 16, operand("nvfp4", 2, 150, 64, device=KERNEL_DEVICE)
    bias, offsets = operand("fp32", 2, 150, device=KERNEL_DEVICE), offsets_of((3, 14), KERNEL_DEVICE)
    scale = 0.25 if FORMATS[out_format].has_row_scale else None
    for tile in entry_of("widened_dot", ("bf16", "nvfp4"), chip).tiles:
        options = {"tile": tile, "offsets": offsets, "epilogue": epilogue}
        y = run("widened_dot", chip, x, w, bias, **options)
        assert_close(y, EPILOGUES[epilogue](exact_grouped(x, w, offsets, bias)))
        q = run("widened_dot", chip, x, w, bias, out_format=out_format, out_scale=scale, **options)
        assert_same_parts(q, nc.quantize(y.cpu(), out_format, scale=scale))


@runs_kernels
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("format", ["nvfp4", "fp8_e4m3:128x128", "fp8_e5m2:row"])
@pytest.mark.parametrize("dtype", ["fp32"] if INTERPRETED else ["fp32", "bf16"])
def test_input_gradient_tiles(chip, format, dtype):
    gradient, w = operand(dtype, 150, 134, device=KERNEL_DEVICE), operand(format, 3, 134, 150, device=KERNEL_DEVICE)
    offsets = offsets_of((131, 0, 9), KERNEL_DEVICE)
    call = InputGradientCall(gradient, stored_parts(w), offsets, gradient.new_full((150, 150), torch.nan))
    actual = run_call(call, entries_for(call.op, call.formats, TARGETS[chip])[0], chip)
    assert_close(actual, exact_grouped(gradient, exact_values(w).mT, offsets))


@runs_kernels
@pytest.mark.parametrize("format", ["fp8_e4m3:tensor", "fp8_e5m2:tensor"])
def test_ocp_bytes_become_fnuz_as_in_the_reference(format):
    from kernels_under_test import convert_to_fnuz

    from narrowcast.kernels.common.encoding import encoding_of

    code = torch.arange(256, device=KERNEL_DEVICE)[:, None]
    codes = torch.where(code % 16 == torch.arange(16, device=KERNEL_DEVICE), code, code % 120).to(torch.uint8)
    expected = nc.QTensor.from_parts(format, codes.cpu(), torch.ones(())).to_fnuz().codes.clone()
    convert_to_fnuz[(1,)](codes.view(torch.int32), encoding_of(FORMATS[format], TARGETS["gfx942"]))
    has_nan = (expected == 0x80).any(1)  # it may move within its row
    assert_equal((codes.cpu() == 0x80).any(1), has_nan)
    assert_equal(codes.cpu()[~has_nan], expected[~has_nan])


@runs_kernels
@pytest.mark.parametrize(
    ("format", "layout"), [("nvfp4", FRAGMENTS), ("mxfp4", FRAGMENTS), ("mxfp8", FRAGMENTS), ("mxfp4", FP8_FRAGMENTS)]
)
def test_unpacking_fragments(format, layout):
    w = stored_parts(operand(format, 2, 70, 531, device=KERNEL_DEVICE))
    w.scales[0, :4] = torch.arange(4 * w.scales.shape[-1]).view(4, -1) % 128
    ordered = fragments.from_canonical(w, layout)
    call, chip = unpack_call(ordered), TARGETS["sm_90"]
    entry = next(each for each in entries_for("unpack", (format,), chip) if each.layout == layout)
    for launch in entry.load().plan(call, entry, chip, entry.tiles[0]):
        launch.run()
    for parts in (call.out, fragments.to_canonical(ordered)):
        assert all(torch.equal(*pair) for pair in zip(parts.tensors, w.tensors, strict=True))


@runs_kernels
@pytest.mark.parametrize("format", ["nvfp4", "fp8_e4m3:row", "fp8_e4m3:128x128"])
def test_unpacking_words(format):
    w, chip = stored_parts(operand(format, 2, 35, 160, device=KERNEL_DEVICE)), TARGETS["gfx1100"]
    call = unpack_call(in_layout(w, WORD_ORDER))
    entry = next(each for each in entries_for("unpack", (format,), chip) if each.layout == call.layout)
    run_launches(entry, call, chip, None, Launch.run)
    assert all(torch.equal(*pair) for pair in zip(call.out.tensors, w.tensors, strict=True))


@runs_kernels
def test_tables_cover_every_row_once():
    from narrowcast.kernels.common.groups import tile_tables

    draw, chip = random.Random(0), TARGETS["sm_90"].without("pdl")
    for leftover_rows in (0, 4, 4):
        sizes = [draw.choice([0, 3, 16, 20, 21, 50]) for _ in range(9)]
        out = torch.ones(sum(sizes) + 2, 8, device=KERNEL_DEVICE)
        table, leftovers, launch = tile_tables(offsets_of(sizes, KERNEL_DEVICE), out, 16, chip, leftover_rows)
        launch.run()
        owners = []
        for lines, most in [(table, 16), (leftovers, leftover_rows)][: 1 + bool(leftover_rows)]:
            for expert, first, end, _ in lines[1 : 1 + lines[0, 0]].tolist():
                assert (lines is table) == (end - first > leftover_rows)
                owners += [(row, expert) for row in range(first, min(first + most, end))]
        assert sorted(owners) == list(enumerate(torch.arange(9).repeat_interleave(torch.tensor(sizes)).tolist()))
        assert out.sum(1).tolist() == [8] * sum(sizes) + [0, 0]
