"""The Hopper and mma.sync matmuls: their schedules anywhere, and every shipped tile on a GPU that can run it."""

import dataclasses
import functools
import itertools
import random

import pytest
import torch
from helpers import (
    EPILOGUES,
    HAS_GPU,
    assert_close,
    assert_equal,
    assert_linear_close,
    assert_same_parts,
    exact_grouped,
    exact_linear,
    linear_call,
    needs_hopper,
    offsets_of,
    operand,
    randn,
    result_of,
)

import narrowcast as nc
from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.layouts import in_layout
from narrowcast.kernels.common.tiled.schedule import MOST_BLOCKS, best_schedule, best_tile, can_fold, schedules
from narrowcast.kernels.contract.specs import sample_call
from narrowcast.kernels.contract.specs.linear import LinearCall, LinearVariant
from narrowcast.kernels.table import TABLE
from narrowcast.runtime.dispatch import record_kernels
from narrowcast.runtime.runner import run_entry
from narrowcast.runtime.selection import entries_for, first_fitting
from narrowcast.targets import GPU_TARGETS, TARGETS, target_of
from narrowcast.tensor import stored_parts, wrap

ENTRIES = {entry.name: entry for entry in TABLE if entry.module in ("hopper.linear", "mma.linear")}
HERE = target_of(torch.device("cuda" if HAS_GPU else "cpu"))
ROW, BLOCKS = "fp8_e4m3:row", ("fp8_e4m3:1x128", "fp8_e4m3:128x128")


def where_it_runs(name):
    feature = "wgmma" if name.startswith("hopper") else "mma.sync"
    return pytest.mark.skipif(not HERE.has(feature), reason=f"needs a GPU with {feature}")


def each_of(names, *cases):
    """Each case begins with an entry's name."""
    return pytest.mark.parametrize(
        names,
        [
            pytest.param(ENTRIES[name], *rest, marks=where_it_runs(name), id="-".join(map(str, (name, *rest))))
            for name, *rest in cases
        ],
    )


def tiles_of(entry, formats, gated):
    variant = LinearVariant("linear", tuple(formats), epilogue="silu_mul" if gated else None)
    return [fitted for tile in entry.tiles if (fitted := entry.fit_tile(tile, variant, HERE))]


def each_tile_of(*requests, gated=False):
    return pytest.mark.parametrize(
        ("entry", "tile", "x_format", "w_format"),
        [
            pytest.param(
                ENTRIES[name], tile, *formats, marks=where_it_runs(name), id=f"{name}-{tile}-{'-'.join(formats)}"
            )
            for name, *formats in requests
            for tile in tiles_of(ENTRIES[name], formats, gated)
        ],
    )


ONE_OF_EACH = [
    ("hopper_fp4", "bf16", "nvfp4"),
    ("hopper_mxfp8", "bf16", "mxfp8"),
    ("hopper_widened", "bf16", "mxfp8"),
    ("hopper_fp8", *BLOCKS),
    ("hopper_fp4_fp8", ROW, "mxfp4"),
    ("mma_fp4", "bf16", "nvfp4"),
    ("mma_mxfp8", "bf16", "mxfp8"),
    ("mma_widened", "bf16", "mxfp8"),
]
each_fp4_entry = each_of(["entry"], ["hopper_fp4"], ["mma_fp4"])


def weight_for(entry, format, *shape):
    parts = in_layout(stored_parts(operand(format, *shape, device="cuda", seed=1)), entry.layout)
    assert parts.layout == entry.layout
    return wrap(parts, -1, torch.bfloat16)


@functools.cache
def work_for(entry, target, m, n, k, experts=0, **options):
    variant = LinearVariant(
        "grouped_linear" if experts else "linear", ("bf16", "mxfp4"), k, n, experts=experts, **options
    )
    return entry.load().work_of(sample_call(variant, m, torch.device("meta")), entry, target)


def run(entry, tile, call, processors=None, schedule=None):
    chip = dataclasses.replace(HERE, processors=processors or HERE.processors)
    for launch in entry.load().plan(call, entry, chip, tile, schedule):
        launch.run()
    return result_of(call)


@pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)
def test_schedules_meet_what_the_kernel_assumes(entry):
    draw = random.Random(0)
    for _ in range(300):
        sizes = (int(2 ** draw.uniform(0, top)) for top in (13, 17, 16))
        target = TARGETS[draw.choice(["sm_90"] if "hopper" in entry.name else ["sm_80", "sm_86"])]
        work = work_for(entry, target, 1, 64, 64, draw.choice([0, 0, 1, 128]), batch_invariant=draw.random() > 0.8)
        work = work._replace(**dict(zip("mnk", sizes, strict=True)))
        processors = draw.choice([14, 78, 114, 132, 188])
        for each in schedules(work, best_tile(work, processors), processors):
            assert 0 < each.share <= each.steps  # so a block splits at most two tiles
            assert each.span == each.steps or (each.span % each.share == 0 and 0 < each.span - each.steps < each.share)
            assert each.blocks * each.share >= each.split_tiles * each.span
            assert 0 < each.blocks <= min(max(map(len, work.costs.steps.values())) * processors, MOST_BLOCKS)
            assert each.split_tiles <= each.tiles * work.may_split


def has_leftovers(work, processors):
    return best_schedule(work, best_tile(work, processors), processors).has_leftovers


@pytest.mark.parametrize(("m", "expected"), [(768, False), (777, True), (1020, False)])
def test_a_few_rows_after_large_tiles_get_their_own_launch(m, expected):
    assert has_leftovers(work_for(ENTRIES["hopper_fp4"], TARGETS["sm_90"], m, 8192, 8192), 132) == expected


@pytest.mark.parametrize(("name", "x_format", "w_format"), [each for each in ONE_OF_EACH if "hopper" in each[0]])
def test_a_leftover_starts_where_its_boxes_of_rows_do(name, x_format, w_format):
    """`x_rows` in placement.py counts boxes from row 0."""
    entry, chip, leftovers = ENTRIES[name], dataclasses.replace(TARGETS["sm_90"], processors=4), 0
    for tile, m in itertools.product(entry.tiles, (300, 777, 1100)):
        variant = LinearVariant("linear", (x_format, w_format), 1024, 1024)
        call = sample_call(variant, m, torch.device("meta"), entry.layout)
        for schedule in schedules(entry.load().work_of(call, entry, chip), tile, chip.processors):
            if schedule.has_leftovers:
                arguments, leftovers = entry.load().plan(call, entry, chip, tile, schedule)[-1].options, leftovers + 1
                assert arguments["problem"].first_row % arguments["SPEC"].box_rows == 0, tile
    assert leftovers


@each_tile_of(
    *ONE_OF_EACH,
    ("hopper_fp4", "fp16", "nvfp4"),
    ("hopper_fp4", "fp16", "mxfp4"),
    ("hopper_fp4", "mxfp4", "mxfp4"),
    ("hopper_widened", "nvfp4", "nvfp4"),
    ("hopper_widened", "bf16", "mxfp4"),
    ("hopper_widened", "fp16", "fp8_e5m2:row"),
    ("hopper_fp8", "fp8_e5m2:tensor", ROW),
    ("hopper_fp8", BLOCKS[1], BLOCKS[0]),
    ("hopper_fp4_fp8", "fp8_e5m2:1x128", "mxfp4"),
    ("mma_fp4", "fp16", "nvfp4"),
    ("mma_fp4", "mxfp4", "mxfp4"),
    ("mma_widened", "fp16", "nvfp4"),
    ("mma_widened", ROW, "mxfp6_e2m3"),
    ("mma_widened", "fp16", ROW),
    ("mma_widened", "bf16", BLOCKS[1]),
)
def test_every_tile_and_schedule(entry, tile, x_format, w_format):
    dtype = torch.float16 if x_format == "fp16" else torch.bfloat16
    multiple = 1 if entry.layout != "canonical" else 16 if ":" in w_format else 128 // (1 + (w_format == "nvfp4"))
    ragged = [
        ((1, tile.m // 2 + 1, tile.m - 1, 1100), 1360, 3000, 132),
        ((1, 1100), 1360, 3000, 4),
        ((300,), 16, 8, 132),
    ]
    ragged += [((1, 300), 333, 1001, 5)] * (entry.layout == "fragments")
    small = [((128,), 128, 128, 132), ((128,), 128, 256, 132), ((256,), 128, 128, 132), ((128,), 256, 256, 132)]
    folded = [((1, 3, tile.m // 2), 333, 1280, 132), ((5,), 1360, 4096, 7)] * can_fold(tile)
    for rows, n, k, processors in ragged + small + folded:
        k += -k % multiple
        w, bias = weight_for(entry, w_format, n, k), randn(n, dtype=dtype, device="cuda")
        for m in rows:
            x = operand(x_format, m, k, device="cuda")
            expected = exact_linear(x, w, bias)
            work = entry.load().work_of(linear_call(x, w, bias, dtype), entry, HERE)
            for schedule in schedules(work, tile, processors):
                assert_close(run(entry, tile, linear_call(x, w, bias, dtype), processors, schedule), expected)


@each_tile_of(("hopper_fp8", ROW, "fp8_e5m2:row"), ("hopper_fp4_fp8", ROW, "mxfp4"))
def test_every_tile_with_fast_accumulation(entry, tile, x_format, w_format):
    x, w = operand(x_format, 300, 1024, device="cuda"), weight_for(entry, w_format, 272, 1024)
    assert_linear_close(run(entry, tile, linear_call(x, w, None, torch.bfloat16, fast_accumulation=True)), x, w)


@each_tile_of(*ONE_OF_EACH, ("mma_widened", "bf16", BLOCKS[0]))
def test_every_tile_in_groups(entry, tile, x_format, w_format):
    for sizes, rows, n, k, processors in [
        ((115, 144, 8, 757), 1024, 128, 256, 132),
        ((70, 64, 65, 81), 280, 128, 1280, 132),
        ((0, 1, 0, 33, 0), 40, 208, 128, 132),
        ((300, 0, 7, 129), 500, 400, 2048, 7),
    ]:
        x, w = operand(x_format, rows, k, device="cuda"), weight_for(entry, w_format, len(sizes), n, k)
        bias, offsets = randn(len(sizes), n, device="cuda"), offsets_of(sizes, "cuda")
        for schedule in schedules(work_for(entry, HERE, rows, n, k, len(sizes)), tile, processors):
            y = run(entry, tile, linear_call(x, w, bias, torch.bfloat16, offsets), processors, schedule)
            assert_close(y, exact_grouped(x, w, offsets, bias))
            assert not y[sum(sizes) :].any()


@each_tile_of(*ONE_OF_EACH)
def test_every_tile_gives_the_same_bits_each_time(entry, tile, x_format, w_format):
    """A race is rare, and likeliest between tiles: so each of a few blocks takes many, with loads that hit L2."""
    sizes, rows, n, k, processors = (300, 0, 7, 129), 500, 2000, 2048, 7
    x, w = operand(x_format, rows, k, device="cuda"), weight_for(entry, w_format, len(sizes), n, k)
    bias, offsets = randn(len(sizes), n, device="cuda"), offsets_of(sizes, "cuda")
    for schedule in schedules(work_for(entry, HERE, rows, n, k, len(sizes)), tile, processors):
        calls = (linear_call(x, w, bias, torch.bfloat16, offsets) for _ in range(300))
        results = (run(entry, tile, call, processors, schedule) for call in calls)
        first = next(results)
        assert_close(first, exact_grouped(x, w, offsets, bias))
        assert sum(not torch.equal(first, other) for other in results) == 0


@each_tile_of(*ONE_OF_EACH)
def test_every_tile_with_float32_output(entry, tile, x_format, w_format):
    x, w = operand(x_format, 300, 512, device="cuda"), weight_for(entry, w_format, 200, 512)
    y = run(entry, tile, linear_call(x, w, None, torch.float32))
    assert_linear_close(y, x, w, tolerance=3e-3 if "fp8" in entry.name else None)  # FP8 tensor cores keep 14 bits
    q = run(entry, tile, linear_call(x, w, None, torch.float32, out_format="mxfp8"))
    assert_same_parts(q, nc.quantize(y.cpu(), "mxfp8"))


def check_epilogue(entry, tile, x, w, offsets, epilogue, out_format):
    bias, scale = randn(*w.shape[:-1], device="cuda"), 64.0 if FORMATS[out_format].has_row_scale else None
    y = run(entry, tile, linear_call(x, w, bias, torch.bfloat16, offsets, epilogue))
    sums = exact_linear(x, w, bias) if offsets is None else exact_grouped(x, w, offsets, bias)
    assert_close(y, EPILOGUES[epilogue](sums))
    q = run(entry, tile, linear_call(x, w, bias, torch.bfloat16, offsets, epilogue, out_format, scale))
    assert_same_parts(q, nc.quantize(y.cpu(), out_format, scale=scale))


@each_tile_of(*ONE_OF_EACH, gated=True)
def test_every_tile_gated(entry, tile, x_format, w_format):
    offsets = offsets_of((20, 270), "cuda") if entry.name in ("hopper_fp8", "hopper_fp4_fp8", "mma_widened") else None
    x, has_two_loops = operand(x_format, 300, 1024, device="cuda"), w_format == BLOCKS[1] and tile.m >= 128
    for cols in (200, 192) if has_two_loops else (200,) if entry.layout == "canonical" else (192,):
        w = weight_for(entry, w_format, *[2] * (offsets is not None), 2 * cols, 1024)
        check_epilogue(entry, tile, x, w, offsets, "silu_mul", "nvfp4" if offsets is None else "mxfp8")


@each_tile_of(*ONE_OF_EACH)
def test_every_tile_with_an_epilogue(entry, tile, x_format, w_format):
    epilogue, out_format = {
        "hopper_fp4": ("gelu", "nvfp4"),
        "hopper_mxfp8": ("relu", "mxfp8"),
        "hopper_widened": ("silu", "mxfp8"),
        "hopper_fp8": ("relu", "fp8_e4m3:tensor"),
        "hopper_fp4_fp8": (None, "mxfp4"),
        "mma_fp4": ("silu", "mxfp4"),
        "mma_mxfp8": ("relu", "mxfp8"),
        "mma_widened": ("gelu", "fp8_e4m3:tensor"),
    }[entry.name]
    x, w = operand(x_format, 300, 1024, device="cuda"), weight_for(entry, w_format, 203, 1024)
    check_epilogue(entry, tile, x, w, None, epilogue, out_format)
    check_epilogue(entry, tile, operand(x_format, 5, 1024, device="cuda"), w, None, epilogue, out_format)  # may fold


@each_of(("entry", "x_format", "w_format"), *ONE_OF_EACH)
def test_all_tiles_add_in_one_order_unless_they_split(entry, x_format, w_format):
    x, w = operand(x_format, 300, 2048, device="cuda"), weight_for(entry, w_format, 272, 2048)
    tiles = tiles_of(entry, (x_format, w_format), gated=False)
    first, *others = (run(entry, tile, linear_call(x, w, None, torch.bfloat16, batch_invariant=True)) for tile in tiles)
    assert all(torch.equal(first, other) for other in others)


def times_identity(entry, w, dtype):
    call = linear_call(torch.eye(256, dtype=dtype, device="cuda"), w, None, torch.float32)
    assert entry.accepts(*call.formats)
    return run(entry, entry.load().choose_tile(call, entry, HERE), call).T


@each_of(
    ("entry", "format", "dtype"),
    *itertools.product(["hopper_widened", "mma_widened"], ["nvfp4", ROW], [torch.bfloat16, torch.float16]),
    *itertools.product(["hopper_widened", "mma_widened"], ["mxfp4", "mxfp8"], [torch.bfloat16]),
    *itertools.product(["hopper_widened"], ["fp8_e5m2:row"], [torch.bfloat16, torch.float16]),
    ("hopper_widened", "mxfp8_e5m2", torch.bfloat16),
    *itertools.product(["mma_widened"], ["mxfp6_e2m3", "mxfp6_e3m2"], [torch.bfloat16]),
)
def test_every_canonical_code_and_scale_widens_exactly(entry, format, dtype):
    generator, w = torch.Generator().manual_seed(0), operand(format, 512, 256)
    w.codes.copy_(torch.randint(0, 256, w.codes.shape, generator=generator))
    if w.scales.element_size() == 1:
        low, high = (0, 256) if format == "nvfp4" else (20, 230)
        w.scales.view(torch.uint8).copy_(torch.randint(low, high, w.scales.shape, generator=generator))
    if FORMATS[format].element.bits == 8:
        w.codes[1:] *= w.dequantize(torch.float32)[1:].isfinite()
        w.codes[0, 0] = 0x7F
    y = times_identity(entry, w.cuda(), dtype).cpu()
    expected = w.dequantize(torch.float32)
    is_finite = expected.isfinite().all(1)
    assert is_finite.sum() > 400
    torch.testing.assert_close(y[is_finite], expected[is_finite], rtol=2**-22 if format == "nvfp4" else 0, atol=0)
    assert y[~is_finite].isnan().any(1).all()


@each_of(["entry"], ["mma_widened"])
def test_float32_block_scales_of_any_size_and_sign(entry):
    generator, codes = torch.Generator().manual_seed(0), operand(BLOCKS[0], 512, 256).codes
    scales = torch.randn(512, 2, generator=generator) * 2.0 ** torch.randint(-60, 40, (512, 2), generator=generator)
    w = nc.QTensor.from_parts(BLOCKS[0], codes, scales.abs())
    scales[0, 0], scales[1, 1], scales[2, 0] = 0, -0.0, torch.nan
    w.scales.copy_(scales)
    expected = w.dequantize(torch.float32)
    expected[2] = torch.nan
    y = times_identity(entry, w.cuda(), torch.bfloat16).cpu()
    torch.testing.assert_close(y, expected, rtol=2**-20, atol=0, equal_nan=True)


@needs_hopper
def test_blocks_that_are_kept_apart_give_the_same_bits():
    x = randn(8, 4096, device="cuda")
    first, second = (nc.prepare(operand("nvfp4", n, 4096, device="cuda")) for n in (2048, 6144))
    expected = {id(w): nc.linear(x, w) for w in (first, second)}
    for w in [first, second] * 3 + [second] * 2:
        assert torch.equal(nc.linear(x, w), expected[id(w)])


@needs_hopper
@pytest.mark.parametrize(("span", "kernel"), [(11, "hopper_fp4_fp8"), (12, "hopper_fp4")])
def test_mxfp4_becomes_e4m3_only_where_that_is_exact(span, kernel):
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(0, 256, (512, 128), generator=generator).to(torch.uint8)
    scales = torch.randint(0, span + 1, (512, 8), generator=generator) + torch.randint(
        20, 200, (512, 1), generator=generator
    )
    codes[256:, :16], scales[256:, 0] = 0, torch.arange(256).minimum(scales[256:, 1:].amax(1))
    w = nc.QTensor.from_parts("mxfp4", codes, scales.to(torch.uint8))
    x = nc.quantize(torch.eye(256, device="cuda"), "fp8_e4m3", scale=1.0)
    with record_kernels() as used:
        y = nc.linear(x, nc.prepare(w.cuda(), "fp8_e4m3"))
    assert [entry.name for entry in used] == [kernel]
    assert_equal(y.T, w.dequantize(torch.float32))


@each_of(
    ("entry", "format", "dtype"),
    *itertools.product(["hopper_fp4", "mma_fp4"], ["nvfp4", "mxfp4"], [torch.bfloat16, torch.float16]),
    *itertools.product(["hopper_mxfp8", "mma_mxfp8"], ["mxfp8"], [torch.bfloat16]),
)
def test_every_code_and_scale_decodes_exactly(entry, format, dtype):
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(0, 256, FORMATS[format].codes_shape((512, 256)), generator=generator).to(torch.uint8)
    if format == "mxfp8":
        codes[codes & 0x7F == 0x7F] = 0  # a NaN would keep it canonical
    if format == "nvfp4":
        scales = torch.randint(0, 127, (512, 16), generator=generator)
        scales[5, 3] = 0x7F
    else:
        scales = torch.randint(0, 25, (512, 8), generator=generator) + torch.randint(
            3, 226 - 7 * (format == "mxfp8"), (512, 1), generator=generator
        )
        scales[5, 3] = 0xFF
        codes[256:, : codes.shape[1] // 8], scales[256:, 0] = 0, torch.arange(256).minimum(scales[256:, 1:].amax(1))
    w = nc.QTensor.from_parts(format, codes, scales.to(torch.uint8)).cuda()
    ordered = in_layout(stored_parts(w), entry.layout)
    assert ordered.layout == entry.layout
    y = times_identity(entry, wrap(ordered, -1, dtype), dtype)
    expected = w.dequantize(torch.float32)
    expected[5] = torch.nan
    assert_equal(y, expected)


@each_fp4_entry
@pytest.mark.parametrize("fill", [0x00, 0x7F, 0xFF])
def test_split_sums_ignore_old_scratch_memory(entry, fill):
    w, x = weight_for(entry, "nvfp4", 256, 8192), randn(4, 8192, device="cuda")
    call = LinearCall(x, stored_parts(w), None, x.new_empty(4, 256))
    (launch,) = entry.load().plan(call, entry, HERE, entry.tiles[0])
    args = launch.options
    assert args["split"].split_tiles > 0
    args["scratch"].untyped_storage().fill_(fill)
    for _ in range(2):
        call.out.fill_(torch.nan)
        launch.run()
        assert_linear_close(call.out, x, w)


def assert_keeps_order(chain, also_eagerly=False):
    """`chain(between)` gives the same whether or not the GPU finishes between its kernels."""
    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(y, expected)
        if also_eagerly:
            assert torch.equal(chain(lambda: None), expected)


@needs_hopper
@pytest.mark.parametrize(("format", "rows"), [("mxfp4", 16), ("mxfp8", 16), ("mxfp4", 2)])
def test_operands_written_by_the_kernel_just_before(format, rows):
    """The kernel starts before its predecessor ends, and must still see that one's writes."""
    weights = [nc.prepare(nc.quantize(randn(2048, 2048, device="cuda", seed=seed) / 45, format)) for seed in range(2)]
    w, x = weights[0].clone(), randn(rows, 2048, device="cuda")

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

    assert_keeps_order(chain)


@needs_hopper
def test_a_leftover_that_runs_beside_its_matmul_keeps_the_order_of_the_stream():
    """It must see what came before the matmul, and what follows must see the matmul's rows, which end later."""
    entry, w = ENTRIES["hopper_fp4"], nc.prepare(nc.quantize(randn(8192, 8192, device="cuda") / 90, "nvfp4"))
    m = next(m for m in range(265, 2000, 128) if has_leftovers(work_for(entry, HERE, m, 8192, 8192), HERE.processors))
    x = randn(m, 8192, device="cuda")

    def chain(between):
        y = x
        for _ in range(12):
            y = nc.linear(y, w)
            between()
        return y

    assert_keeps_order(chain, also_eagerly=True)


@needs_hopper
@pytest.mark.parametrize("routings", [((64, 0, 0, 0), (0, 1, 3, 60)), ((1, 0, 0, 0), (0, 0, 1, 0))])
def test_offsets_written_by_the_kernel_just_before(routings):
    """The matmul reads them early to guess what to prefetch, and nothing else may depend on that."""
    x, w = randn(sum(routings[0]), 512, device="cuda"), nc.prepare(operand("nvfp4", 4, 256, 512, device="cuda"))
    routings = [offsets_of(sizes, "cuda") for sizes in routings]
    expected = [nc.grouped_linear(x, w, each) for each in routings]
    offsets, graph = routings[0].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [nc.grouped_linear(x, w, torch.mul(each, 1, out=offsets)) for each in routings * 10]
    graph.replay()
    assert all(map(torch.equal, results, expected * 10))


@each_fp4_entry
def test_offsets_past_two_to_the_31(entry):
    w = weight_for(entry, "nvfp4", 16384, 64)
    x = torch.randn(131100, 64, dtype=torch.bfloat16, device="cuda")
    call = LinearCall(x, stored_parts(w), None, x.new_empty(131100, 16384))
    run_entry(entry, call, HERE)
    assert_linear_close(call.out[-30:], x[-30:], w)


@pytest.mark.parametrize(
    ("target", "formats", "kernel"),
    [
        ("sm_90", ("bf16", "nvfp4"), "hopper_gemv"),
        ("sm_90", ("nvfp4", "nvfp4"), "hopper_fp4"),
        ("sm_90", ("bf16", "mxfp8"), "hopper_mxfp8"),
        ("sm_90", ("bf16", ROW), "hopper_widened"),
        ("sm_86", ("bf16", "mxfp8"), "mma_mxfp8"),
        *((name, ("bf16", "nvfp4"), "mma_fp4") for name in ("sm_80", "sm_86", "sm_87", "sm_89", "sm_120")),
        ("sm_86", ("bf16", BLOCKS[1]), "mma_widened"),
        ("sm_86", ("fp16", BLOCKS[1]), "widened_dot"),
        ("sm_86", (ROW, ROW), "mma_widened"),
        ("sm_89", (ROW, ROW), "fp8_dot"),
        ("sm_80", ("bf16", "fp8_e5m2:row"), "widened_dot"),
    ],
)
def test_which_kernel_serves(target, formats, kernel):
    assert nc.supports("linear", *formats, target=target).kernel == kernel


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize(
    ("m", "n", "k", "experts"), [(2**31, 8, 8, 0), (1, 2**31, 8, 0), (1, 8, 2**31, 0), (1, 2**20, 8, 2048)]
)
def test_no_gpu_matmul_takes_sizes_that_its_indices_cannot_count(target, m, n, k, experts):
    for formats in [("bf16", "nvfp4"), (ROW, ROW), ("mxfp4", "mxfp4")]:
        variant = LinearVariant("linear", formats, k, n, experts=experts)
        assert first_fitting(entries_for("linear", formats, TARGETS[target]), variant, m).is_reference
