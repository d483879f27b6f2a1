"""Attention against float64, and the small kernels of a step against their twins: interpreted, or on a GPU."""

import dataclasses
import random

import pytest
import torch
from attention_helpers import ATTENTION_TOLERANCE, exact_attention, filled_cache, int32, paged_problem, random_problem
from helpers import INTERPRETED, KERNEL_DEVICE, assert_close, assert_equal, needs_gpu, randn, runs_kernels

import narrowcast as nc
from narrowcast.formats.catalog import PLAIN_FORMATS
from narrowcast.kernels.contract.specs import SPEC_OF, sample_call
from narrowcast.kernels.contract.specs.add_rms_norm import NormVariant
from narrowcast.kernels.contract.specs.attention import AttentionCall, AttentionVariant
from narrowcast.kernels.contract.specs.gated import GateVariant
from narrowcast.kernels.contract.specs.plain_linear import PlainVariant
from narrowcast.kernels.contract.specs.routing import RouterVariant, route_call
from narrowcast.kernels.contract.specs.sample import Rule, SampleVariant
from narrowcast.kernels.contract.specs.write_cache import Steps, Stored, WriteVariant
from narrowcast.kernels.contract.step_operands import Router
from narrowcast.kernels.reference import entries as reference
from narrowcast.runtime.selection import entries_for
from narrowcast.targets import TARGETS, target_of
from narrowcast.tensor import stored_parts

pytestmark = runs_kernels

CPU = torch.device("cpu")
HALF = torch.float16 if INTERPRETED else torch.bfloat16  # the interpreter's bf16 arithmetic is wrong
NAME = PLAIN_FORMATS[HALF]
FORMATS = [None, None, "fp8_e4m3", "fp8_e4m3:row", "fp8_e5m2:row", "fp8_e4m3fnuz", "nvfp4"]


def run(call, without=(), tiles_of=None):
    # The interpreter runs no PTX. Few processors keep its grids small.
    target = dataclasses.replace(TARGETS["gfx90a"], processors=8) if INTERPRETED else target_of(call.device)
    target = target.without(*without)
    entry = next(each for each in entries_for(call.op, call.formats, tiles_of or target) if each.tiles)
    tile = entry.load().choose_tile(call, entry, target)
    for launch in entry.load().plan(call, entry, target, tile):
        launch.run()
    return call


def run_twin(call):
    reference.run_twin(call)
    return call


def attend(q, k, v, lengths, scale=None, without=(), tiles_of=None, **options):
    out = q.new_full((q.shape[0], q.shape[2], q.shape[1], v.shape[3]), torch.nan)
    caches = (stored_parts(each) if isinstance(each, nc.QTensor) else each for each in (k, v))
    call = AttentionCall(q, *caches, lengths, out, scale or q.shape[3] ** -0.5, **options)
    return run(call, without, tiles_of).out.transpose(1, 2).cpu()


def assert_attends(problem, **options):
    assert_close(attend(**problem, **options), exact_attention(**problem), ATTENTION_TOLERANCE[problem["q"].dtype])


def problem_of(lengths, tokens=1, format=None, size=64, heads=(4, 1)):
    shape = (len(lengths), heads[1], max(lengths) + 5, size)
    k, v = (filled_cache(shape, format, HALF, lengths, seed=seed).to(KERNEL_DEVICE) for seed in (1, 2))
    q = randn(len(lengths), heads[0], tokens, size, dtype=HALF, device=KERNEL_DEVICE)
    return {"q": q, "k": k, "v": v, "lengths": int32(lengths, KERNEL_DEVICE)}


@pytest.mark.parametrize("seed", range(12))
def test_random_problems(seed):
    assert_attends(random_problem(seed, [HALF, HALF, torch.float32], FORMATS, KERNEL_DEVICE))


@pytest.mark.parametrize(
    ("lengths", "tokens", "format", "options"),
    [
        ([700], 1, "fp8_e4m3:row", {"sinks": [0.0, 9.0, -torch.inf, 3.0]}),
        ([3, 800, 0, 270], 1, None, {}),
        ([600, 40], 20, None, {"window": 300}),
    ],
)
def test_long_contexts_are_split(lengths, tokens, format, options):
    problem = problem_of(lengths, tokens, format) | options
    if "sinks" in options:
        problem["sinks"] = torch.tensor(options["sinks"], device=KERNEL_DEVICE)
    assert_attends(problem)
    assert INTERPRETED or all(torch.equal(attend(**problem), attend(**problem)) for _ in range(20))


@pytest.mark.parametrize("tokens", [3, 20])
@pytest.mark.parametrize("formats", [("fp8_e4m3:row", "nvfp4"), ("fp8_e5m2", None), (None, "fp8_e4m3")], ids=str)
def test_on_hopper_a_long_prompt_widens_a_packed_cache_and_a_short_one_does_not(formats, tokens):
    keys, problem = (problem_of([150, 40], tokens, format, size=48) for format in formats)
    problem |= {"k": keys["k"], "window": 90, "starts": int32([0, 25], KERNEL_DEVICE)}
    assert_attends(problem, tiles_of=TARGETS["sm_90"] if INTERPRETED else None)


@pytest.mark.parametrize(
    ("lengths", "counts", "format", "options"),
    [
        ([600], [1], None, {}),
        ([33, 0, 290], [1, 1, 1], "fp8_e4m3:row", {"window": 40}),
        ([300, 9, 70, 0], [3, 1, 2, 0], None, {}),
        ([70, 5, 41], [1, 5, 20], "nvfp4", {"window": 19}),
        pytest.param([3] * 140 + [40], [1] * 140 + [18], "fp8_e4m3", {}, marks=needs_gpu),
    ],
)
def test_rows_of_any_lengths_follow_their_pages(lengths, counts, format, options):
    page = 32 if INTERPRETED else 256
    if not INTERPRETED:
        lengths = [9 * each for each in lengths]
    call, expected = paged_problem(lengths, counts, format, HALF, page, KERNEL_DEVICE, **options)
    out = run(call, tiles_of=TARGETS["sm_90"] if INTERPRETED else None).out
    assert_close(out.cpu(), expected, ATTENTION_TOLERANCE[HALF])


@pytest.mark.parametrize("size", [50, 4133] if INTERPRETED else [50, 4133, 128256, 262144])
@pytest.mark.parametrize("has_rules", [True, False])
def test_sampling_chooses_the_twins_tokens(size, has_rules):
    rules = [Rule(1.0), Rule(0.7, 1), Rule(0.7, 50, 0.9, 0.0, 1.3), Rule(2.0, 10**6, 0.0), Rule(9.0, 700, 0.4, 0.2)]
    rules += [Rule(0.0, 0, 1.0, 0.0, 1.0, 0.5, 0.5), Rule(1.0, 40), Rule(1.0, 5), Rule(1.0), Rule(0.0), Rule(1.0)]
    variant = SampleVariant("sample", (NAME,), has_rules, size)
    call, expected = (sample_call(variant, len(rules), torch.device(device)) for device in (KERNEL_DEVICE, CPU))
    for each in (call, expected):
        each.rules = torch.tensor(rules, device=each.device) if has_rules else None
        each.logits[6, :-3], each.logits[7], each.logits[8:10, [31, 40]], each.logits[10] = (
            -torch.inf,
            1,
            torch.nan,
            -torch.inf,
        )
    assert run(call).out.tolist() == run_twin(expected).out.tolist()
    assert expected.out[8:].tolist() == ([-1, 31, -1] if has_rules else [31, 31, 0])


def test_a_group_larger_than_a_tile():
    assert_attends(problem_of([30], heads=(19, 1)))


@needs_gpu
@pytest.mark.parametrize(
    ("format", "size", "group"), [("nvfp4", 64, 8), ("nvfp4", 32, 19), ("nvfp4", 128, 7), ("fp8_e4m3:row", 32, 9)]
)
def test_tiles_of_eight_queries(format, size, group):
    for lengths in ([5000], [3, 800, 0, 2700]):
        assert_attends(problem_of(lengths, 1, format, size, (2 * group, 2)))


@needs_gpu
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("format", [None, "fp8_e4m3:row", "nvfp4"])
def test_a_few_tokens_over_a_long_cache(format, size):
    assert_attends(problem_of([5000, 5, 129, 2700], 5, format, size, (8, 2)))


@pytest.mark.parametrize("without", [(), ("fp8", "cvt fp8")])
@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_e5m2", "nvfp4"])
def test_every_code_reads_right(format, without):
    """With one position, the result is that position's value."""
    codes = torch.arange(256, dtype=torch.uint8).view(2, 1, 1, 128)
    scales = torch.full((2, 1, 1, 16), 0x3A, dtype=torch.uint8) if format == "nvfp4" else torch.tensor(1.0)
    v = nc.QTensor.from_parts(format, codes, scales, dtype=torch.float16)
    q = torch.zeros(2, 1, 1, 16, dtype=torch.float16, device=KERNEL_DEVICE)
    assert_equal(attend(q, q, v.to(KERNEL_DEVICE), int32([1, 1], KERNEL_DEVICE), without=without), v.dequantize())


def test_token_scales_far_outside_fp16():
    problem = problem_of([40], format="fp8_e4m3:row")
    problem["q"] = problem["q"].float() if INTERPRETED else problem["q"]
    problem["q"] *= 2.0**40
    stored_parts(problem["k"]).scales.mul_(2.0**-40)
    stored_parts(problem["v"]).scales.mul_(2.0**-40)[:, :, 3] = 2.0**-126
    assert_attends(problem)


def test_lengths_past_the_capacity_read_nothing_outside():
    problem = problem_of([20, 20])
    problem |= {name: problem[name][:, :, :20] for name in "kv"}
    wild = attend(**problem | {"lengths": int32([2**31 - 1, -5], KERNEL_DEVICE)})
    assert_equal(wild[0], attend(**problem)[0])
    assert not wild[1].any()


@needs_gpu
@pytest.mark.parametrize("size", [72, 80, 128, 256, 512])
@pytest.mark.parametrize(("tokens", "format"), [(1, None), (1, "nvfp4"), (150, None), (150, "fp8_e4m3:row")])
def test_head_sizes(size, tokens, format):
    assert_attends(problem_of([900, 150], tokens, format, size, heads=(6, 2)))


@needs_gpu
@pytest.mark.parametrize(("format", "size"), [(None, 128), (None, 256), ("fp8_e4m3:row", 128), ("nvfp4", 128)])
def test_one_long_sequence(format, size):
    assert_attends(problem_of([9001], 1, format, size, heads=(8, 2)))


@needs_gpu
def test_a_long_batch_that_fills_the_chip_twice():
    rows = target_of(torch.device("cuda")).processors // 8
    assert_attends(problem_of([2100, *range(1, rows)], size=16, heads=(16, 16)))


@needs_gpu
def test_a_cache_past_32_bit_offsets():
    problem = problem_of([50, 60, 70])
    huge = torch.empty(3, 1, 2**24 + 16, 64, dtype=HALF, device="cuda")
    huge[:, :, :75] = problem["k"]
    assert_equal(attend(**problem | {"k": huge, "v": huge}), attend(**problem | {"v": problem["k"]}))


def writing(variant_type, keys, values, steps, **options):
    op = "attention" if variant_type is AttentionVariant else "write_cache"
    return variant_type(op, (NAME, keys.format), keys, values, kv_heads=1, steps=steps, **options)


PLAIN, BY_TOKEN, STATIC = Stored(NAME, 48), Stored("fp8_e4m3:row", 48, True), Stored("fp8_e4m3:tensor", 48)
FP4, STATIC_FP4 = Stored("nvfp4", 72, True), Stored("nvfp4", 64)


@pytest.mark.parametrize(
    "variant",
    [
        writing(AttentionVariant, BY_TOKEN, STATIC, Steps(48, "llama", "llama"), has_sinks=True),
        writing(AttentionVariant, FP4, PLAIN, Steps(32), batch=32, has_softcap=True),
        writing(AttentionVariant, PLAIN, PLAIN, Steps(48, "gemma", "gemma"), role="prompt"),
        writing(AttentionVariant, PLAIN, PLAIN, Steps(48, "llama"), page=64),
        writing(AttentionVariant, FP4, BY_TOKEN, Steps(32), batch=32, page=256),
        writing(AttentionVariant, STATIC, FP4, Steps(48), role="prompt", has_sinks=True, page=64),
        NormVariant("add_rms_norm", (NAME,), 360),
        NormVariant("add_rms_norm", ("fp32",), 64, "gpt_oss", has_residual=False),
        NormVariant("add_rms_norm", (NAME,), 200, "gemma", first="gemma", top_k=3),
        NormVariant("add_rms_norm", (NAME,), 200, None, has_residual=False, top_k=2),
        PlainVariant("plain_linear", (NAME,), 200, 6, has_bias=True),
        PlainVariant("plain_linear", (NAME,), 200, 6, widens=True),
        RouterVariant("route", (NAME, NAME), 200, 60, Router(6, HALF)),
        RouterVariant("route", (NAME, "fp32"), 64, 8, Router(2, torch.float32, normalize=False)),
        RouterVariant("route", (NAME, "fp32"), 64, 60, Router(6, torch.float32, False, False, 3, 2, 16.0)),
        RouterVariant("route", (NAME, "fp32"), 64, 40, Router(4, torch.float32, True, True, 8, 3, 2.5), has_bias=True),
        RouterVariant("route", (NAME, "fp32"), 64, 12, Router(2, HALF, False), has_bias=True),
        *(GateVariant("gated", (NAME,), 1100, kind) for kind in ("clamped", "gelu_tanh", "silu")),
    ],
    ids=str,
)
def test_against_the_twin(variant):
    call, expected = run(sample_call(variant, 7, torch.device(KERNEL_DEVICE))), run_twin(sample_call(variant, 7, CPU))
    assert SPEC_OF[variant.op].difference(call, expected) is None
    if variant.op in ("add_rms_norm", "gated") and variant.formats[0] == NAME:  # they round where the twin does
        assert (call.results[-1].cpu() != expected.results[-1]).float().mean() < 0.01


@pytest.mark.parametrize("caches", [(PLAIN, BY_TOKEN), (STATIC, FP4), (STATIC_FP4, Stored("fp8_e5m2:row", 16, True))])
@pytest.mark.parametrize("page", [0, 16])
def test_writes_the_twins_bytes(caches, page):
    variant = writing(WriteVariant, *caches, Steps(16), page=page)
    call, expected = (sample_call(variant, 11, torch.device(device)) for device in (KERNEL_DEVICE, CPU))
    for each in (call, expected):
        each.lengths[1] = 4  # the rest is padding
        each.new.v[0, 0, 2] = 0
    for actual, wanted in zip(run(call).results, run_twin(expected).results, strict=True):
        assert_equal(actual, wanted)


def test_routing_ties_and_nan():
    draw = random.Random(0)
    logits = torch.tensor([[draw.randint(-2, 1) for _ in range(10)] for _ in range(9)], dtype=HALF)
    logits[8] = -torch.nan
    x = randn(9, 32, dtype=HALF, device=KERNEL_DEVICE)
    routing = run(route_call(x, logits.to(KERNEL_DEVICE), Router(4, HALF))).out
    assert_equal(routing.experts[routing.slots], logits.sort(stable=True, descending=True).indices[:, :4])
    assert_equal(routing.rows[routing.slots], x[:, None].expand(9, 4, 32))
    assert routing.weights.isnan().all(1).tolist() == [False] * 8 + [True]
