"""The Hopper kernel: its schedules anywhere, and every shipped tile on the chip."""

import dataclasses
import random

import pytest
import torch
from helpers import assert_equal, assert_linear_close, needs_hopper, randn

import narrowcast as nc
from narrowcast.kernels.calls import LinearCall
from narrowcast.kernels.dispatch import record_kernels
from narrowcast.kernels.hopper.schedule import best_tile, schedules
from narrowcast.kernels.runner import run_entry
from narrowcast.kernels.table import TABLE
from narrowcast.targets import target_of
from narrowcast.tensor import stored_parts

ENTRY = next(entry for entry in TABLE if entry.name == "hopper_fp4")
each_tile = pytest.mark.parametrize("tile", ENTRY.tiles, ids=lambda tile: f"{tile.m}x{tile.n}")
each_type = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
each_format = pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])


def test_schedules_meet_what_the_kernel_assumes():
    draw = random.Random(0)
    for _ in range(300):
        m, n, k = (int(2 ** draw.uniform(0, top)) for top in (13, 17, 16))
        processors = draw.choice([14, 78, 114, 132])
        tile = best_tile(m, n, k, ENTRY.tiles, processors)
        for each in schedules(m, n, k, tile, processors):
            assert 0 < each.share <= each.steps  # so a block splits at most two tiles
            assert each.blocks * each.share >= each.split_tiles * each.steps
            assert 0 < each.blocks <= 2 * processors
            assert each.split_tiles <= each.tiles


@needs_hopper
@each_format
@each_type
@each_tile
def test_every_tile_and_schedule(format, dtype, tile):
    target = target_of(torch.device("cuda"))
    for n, k, processors in [(1360, 3000, target.processors), (1360, 3000, 4), (16, 8, 132), (333, 1001, 5)]:
        w = nc.prepare(nc.quantize(randn(n, k, device="cuda") * randn(n, 1, device="cuda"), format))
        bias, chip = randn(n, dtype=dtype, device="cuda"), dataclasses.replace(target, processors=processors)
        for m in (1, tile.m - 1, 1100):
            x = randn(m, k, dtype=dtype, device="cuda")
            for schedule in schedules(m, n, k, tile, processors):
                call = LinearCall(x, stored_parts(w), bias, x.new_full((m, n), torch.nan))
                (launch,) = ENTRY.load().plan(call, ENTRY, chip, tile, schedule)
                launch.run()
                assert_linear_close(call.out, x, w, bias)


@needs_hopper
@each_format
@each_type
def test_every_code_and_scale_decodes_exactly(format, dtype):
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(0, 256, (512, 128), generator=generator).to(torch.uint8)
    if format == "nvfp4":
        scales = torch.randint(0, 127, (512, 16), generator=generator)
        scales[5, 3] = 0x7F
    else:
        scales = torch.randint(0, 25, (512, 8), generator=generator) + torch.randint(
            3, 226, (512, 1), generator=generator
        )
        scales[5, 3] = 0xFF
        codes[256:, :16], scales[256:, 0] = 0, torch.arange(256).minimum(scales[256:, 1:].amax(1))
    w = nc.QTensor.from_parts(format, codes, scales.to(torch.uint8)).cuda()
    with record_kernels() as used:
        y = nc.linear(torch.eye(256, dtype=dtype, device="cuda"), nc.prepare(w), out_dtype=torch.float32)
    assert list(used) == [ENTRY]
    expected = w.dequantize(torch.float32)
    expected[5] = torch.nan
    assert_equal(y.T, expected)


@needs_hopper
@pytest.mark.parametrize("fill", [0x00, 0x7F, 0xFF])
def test_split_sums_ignore_old_scratch_memory(fill):
    w, x = nc.prepare(nc.quantize(randn(256, 8192, device="cuda"), "nvfp4")), randn(4, 8192, device="cuda")
    call = LinearCall(x, stored_parts(w), None, x.new_empty(4, 256))
    (launch,) = ENTRY.load().plan(call, ENTRY, target_of(x.device), ENTRY.tiles[0])
    args = dict(zip(launch.kernel.arg_names, launch.args, strict=True))
    assert args["split_tiles"] > 0
    args["scratch"].untyped_storage().fill_(fill)
    for _ in range(2):
        call.out.fill_(torch.nan)
        launch.run()
        assert_linear_close(call.out, x, w)


@needs_hopper
def test_operands_written_by_the_kernel_just_before():
    """The kernel starts before its predecessor ends, and must still see that one's writes."""
    weights = [nc.prepare(nc.quantize(randn(2048, 2048, device="cuda", seed=seed) / 45, "mxfp4")) for seed in range(2)]
    w, x = weights[0].clone(), randn(16, 2048, device="cuda")

    def chain(between):
        y = x
        for step in range(20):
            for part, new in zip(
                stored_parts(w).tensors[::-1], stored_parts(weights[step % 2]).tensors[::-1], strict=True
            ):
                torch.mul(new, 1, out=part)
                between()
            y = nc.linear(y, w)
            between()
            y = nc.linear(y, w)
        return y

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(y, expected)


@needs_hopper
def test_offsets_past_two_to_the_31():
    w = nc.prepare(nc.quantize(randn(16384, 64, device="cuda"), "nvfp4"))
    x = torch.randn(131100, 64, dtype=torch.bfloat16, device="cuda")
    call = LinearCall(x, stored_parts(w), None, x.new_empty(131100, 16384))
    run_entry(ENTRY, call, target_of(x.device))
    assert_linear_close(call.out[-30:], x[-30:], w)
