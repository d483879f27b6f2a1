"""The Hopper matmul for a few rows: which calls it gets, and every tile on a GPU that can run it."""

import dataclasses

import pytest
import torch
from helpers import (
    EPILOGUES,
    HAS_GPU,
    assert_close,
    assert_equal,
    exact_grouped,
    exact_linear,
    linear_call,
    needs_hopper,
    offsets_of,
    randn,
)

import narrowcast as nc
from narrowcast.kernels.contract.specs.linear import LinearVariant
from narrowcast.kernels.table import TABLE
from narrowcast.runtime.selection import entries_for, first_fitting
from narrowcast.targets import TARGETS, target_of

ENTRY = next(entry for entry in TABLE if entry.name == "hopper_gemv")
HERE = target_of(torch.device("cuda" if HAS_GPU else "cpu"))
each_tile = pytest.mark.parametrize("tile", ENTRY.tiles, ids=str)
each_format = pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def weight(format, *shape):
    return nc.prepare(nc.quantize(randn(*shape, device="cuda", seed=1) / shape[-1] ** 0.5, format))


def run(tile, call, processors=132):
    call.out.fill_(torch.nan)
    for launch in ENTRY.load().plan(call, ENTRY, dataclasses.replace(HERE, processors=processors), tile):
        launch.run()
    return call.out


@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [
        (4, {}, True),
        (5, {}, False),
        (1, {"batch_invariant": True}, False),
        (1, {"out_format": "mxfp8"}, False),
        (1, {"k": 1001}, False),
        (1, {"n": 28672}, False),
        (2, {"experts": 8}, True),
        (4, {"experts": 8}, False),
        (8, {"experts": 128}, True),
        (16, {"experts": 128}, False),
    ],
)
def test_which_calls_it_serves(rows, options, expected):
    variant = LinearVariant("linear", ("bf16", "nvfp4"), **options)
    assert (first_fitting(entries_for("linear", variant.formats, TARGETS["sm_90"]), variant, rows) is ENTRY) == expected


@needs_hopper
@each_tile
@each_format
@each_dtype
def test_every_tile_on_ragged_shapes(tile, format, dtype):
    for n, k, processors in [(1360, 3002, 132), (1360, 4160, 3), (333, 1024, 1), (16, 8, 132), (64, 14336, 132)]:
        w, bias = weight(format, n, k), randn(n, dtype=dtype, device="cuda")
        for m in (1, 2, 3, 7):
            x = randn(m, k, dtype=dtype, device="cuda")
            assert_close(run(tile, linear_call(x, w, bias, dtype), processors), exact_linear(x, w, bias))


@needs_hopper
@each_tile
@pytest.mark.parametrize("epilogue", ["silu_mul", "gelu"])
def test_every_tile_with_an_epilogue(tile, epilogue):
    x, w, bias = randn(3, 2112, device="cuda"), weight("nvfp4", 640, 2112), randn(640, device="cuda")
    for processors in (132, 2):
        y = run(tile, linear_call(x, w, bias, torch.float32, None, epilogue), processors)
        assert_close(y, EPILOGUES[epilogue](exact_linear(x, w, bias)))


@needs_hopper
@each_format
@pytest.mark.parametrize("tile", [tile for tile in ENTRY.tiles if not tile.role], ids=str)
@pytest.mark.parametrize("epilogue", [None, "silu_mul"])
def test_in_groups(tile, format, epilogue):
    for sizes, rows, n, k in [
        ((0, 1, 0, 3, 0), 6, 256, 768),
        ((2, 0, 1), 3, 1536, 2112),
        ((0,) * 600 + (1,), 2, 128, 64),
    ]:
        x, w = randn(rows, k, device="cuda"), weight(format, len(sizes), n, k)
        bias, offsets = randn(len(sizes), n, device="cuda"), offsets_of(sizes, "cuda")
        for processors in (132, 4):
            y = run(tile, linear_call(x, w, bias, torch.bfloat16, offsets, epilogue), processors)
            assert_close(y, EPILOGUES[epilogue](exact_grouped(x, w, offsets, bias)))
            assert not y[sum(sizes) :].any()


@needs_hopper
@each_tile
@each_dtype
def test_each_column_meets_its_own_value_and_a_nan_stays_in_its_row_and_column(tile, dtype):
    generator = torch.Generator().manual_seed(0)
    codes, scales = (torch.randint(top, (512, cols), generator=generator) for top, cols in ((256, 128), (127, 16)))
    scales[5, 3] = 0x7F
    w = nc.QTensor.from_parts("nvfp4", codes.to(torch.uint8), scales.to(torch.uint8))
    x, expected = torch.eye(256, dtype=dtype, device="cuda"), w.dequantize(torch.float32).T.clone()
    x[8, 200] = expected[8] = expected[:, 5] = torch.nan
    assert_equal(run(tile, linear_call(x, nc.prepare(w.cuda()), None, torch.float32)), expected)
