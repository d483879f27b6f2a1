"""A few tokens' attention and the norm, on each instruction set that this machine has."""

import pytest
import torch
from attention_helpers import ATTENTION_TOLERANCE, exact_attention, int32, paged_problem, random_problem
from cpu_sets import PLAIN_SETS, run_on
from helpers import PLAIN_DTYPES, assert_close, assert_equal, randn

from narrowcast.kernels.contract.specs import SPEC_OF, sample_call
from narrowcast.kernels.contract.specs.add_rms_norm import NormVariant
from narrowcast.kernels.contract.specs.attention import AttentionCall, AttentionVariant
from narrowcast.kernels.contract.specs.write_cache import Steps, Stored
from narrowcast.tensor import QTensor, stored_parts

pytestmark = pytest.mark.parametrize("name", PLAIN_SETS)


def attend(name, q, k, v, lengths, scale=None, **options):
    out = q.new_full((q.shape[0], q.shape[2], q.shape[1], v.shape[3]), torch.nan)
    k, v = (stored_parts(each) if isinstance(each, QTensor) else each for each in (k, v))
    return run_on(name, AttentionCall(q, k, v, lengths, out, scale or q.shape[3] ** -0.5, **options)).out.transpose(
        1, 2
    )


def test_random_problems_against_float64(name):
    for seed in range(40):
        problem = random_problem(seed, PLAIN_DTYPES, [None, None, "nvfp4", "fp8_e4m3:row"], "cpu")
        problem["q"] = problem["q"][:, :, -16:]
        assert_close(attend(name, **problem), exact_attention(**problem), ATTENTION_TOLERANCE[problem["q"].dtype])


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_rows_of_any_lengths_follow_their_pages(name, format):
    for each in (name, "reference"):
        call, expected = paged_problem([70, 5, 0, 41], [1, 5, 0, 16], format, torch.bfloat16, 16, window=19)
        assert_close(run_on(each, call).out, expected, ATTENTION_TOLERANCE[torch.bfloat16])


def test_wild_lengths_read_nothing_outside_and_nan_is_not_hidden(name):
    q, k, v = randn(2, 2, 1, 8), randn(2, 1, 20, 8), randn(2, 1, 20, 8, seed=1)
    wild = attend(name, q, k, v, int32([2**31 - 1, -5], "cpu"))
    assert_equal(wild[0], attend(name, q, k, v, int32([20, 20], "cpu"))[0])
    assert not wild[1].any()
    k[0, 0, 18, 3] = torch.nan
    assert attend(name, q, k, v, int32([20, 20], "cpu")).isnan().flatten(1).all(1).tolist() == [True, False]


def writing(format, size, steps, **options):
    return AttentionVariant(
        "attention", (format, format), Stored(format, size), Stored(format, 24), steps=steps, **options
    )


@pytest.mark.parametrize(
    "variant",
    [
        writing("bf16", 128, Steps(128, "llama", "llama"), has_sinks=True),
        writing("fp16", 72, Steps(20, "gemma", "gemma"), batch=32, has_softcap=True),
        writing("fp32", 6, Steps(), group=1),
        writing("bf16", 64, Steps(64, "llama"), role="prompt", page=16),
        AttentionVariant(
            "attention", ("bf16", "nvfp4"), Stored("nvfp4", 48, True), Stored("bf16", 24), steps=Steps(48)
        ),
        NormVariant("add_rms_norm", ("bf16",), 4100),
        NormVariant("add_rms_norm", ("fp32",), 64, "gpt_oss", has_residual=False),
        NormVariant("add_rms_norm", ("fp16",), 200, "gemma", first="gemma", top_k=3),
        NormVariant("add_rms_norm", ("bf16",), 7, None, has_residual=False, top_k=2),
    ],
    ids=str,
)
def test_against_the_twin(name, variant):
    call, expected = (run_on(each, sample_call(variant, 9, torch.device("cpu"))) for each in (name, "reference"))
    assert SPEC_OF[variant.op].difference(call, expected) is None
    exact = slice(variant.op == "attention", None)  # the caches and the norms round where the twin does
    for actual, wanted in zip(call.results[exact], expected.results[exact], strict=True):
        assert variant.formats[0] == "fp32" or (actual != wanted).sum() <= actual.shape[-1] // 20
