"""The kernels of latent attention, and every kind of rotation, against their twins: on the CPU, and in Triton."""

import pytest
import torch
from helpers import KERNEL_DEVICE, needs_gpu, runs_kernels
from test_step_kernels import NAME, run, run_twin

from narrowcast.formats.layouts.fragments import FP8_FRAGMENTS, FRAGMENTS
from narrowcast.formats.parts import CANONICAL
from narrowcast.kernels.contract.specs import SPEC_OF, sample_call
from narrowcast.kernels.contract.specs.attention import AttentionVariant, latent
from narrowcast.kernels.contract.specs.head_linear import HeadVariant
from narrowcast.kernels.contract.specs.write_cache import Steps, Stored
from narrowcast.runtime.selection import entries_for
from narrowcast.targets import target_of

CPU = torch.device("cpu")
PLAIN, BY_TOKEN, STATIC = Stored(NAME, 48), Stored("fp8_e4m3:row", 48, True), Stored("fp8_e4m3:tensor", 48)


def attention(keys, values, steps, **options):
    return AttentionVariant("attention", (NAME, keys.format), keys, values, kv_heads=1, steps=steps, **options)


def product(format, role, layout=CANONICAL, sizes=(3, 40, 24, 96)):
    return HeadVariant("head_linear", (NAME, format), role, layout, *sizes)


ATTENTION = [
    attention(PLAIN._replace(size=16), PLAIN, Steps(16, v_norm="llama", pairs="unzipped"), has_qv=True, page=64),
    attention(BY_TOKEN, BY_TOKEN, Steps(40, "llama", "gemma", "gpt_oss", "unzipped"), has_qv=True, batch=32),
    attention(STATIC, STATIC, Steps(48, pairs="neighbours"), has_qv=True, has_softcap=True),
    attention(PLAIN, Stored("nvfp4", 64, True), Steps(48, rotates_in_float32=True), has_qv=True, role="prompt"),
    attention(PLAIN, PLAIN, Steps(40, "gemma", "llama", "llama", "neighbours", True), role="prompt", page=64),
]
PRODUCTS = [
    product(format, role)
    for format in (NAME, "nvfp4", "mxfp6_e3m2", "fp8_e4m3:row", "fp8_e4m3:128x128")
    for role in ("keys", "values")
]
ORDERED = [
    product(format, role, layout)
    for format, layout in [("nvfp4", FRAGMENTS), ("mxfp4", FRAGMENTS), ("mxfp8", FRAGMENTS), ("mxfp4", FP8_FRAGMENTS)]
    for role in ("keys", "values")
]


def assert_like_the_twin(call, variant, rows):
    assert SPEC_OF[variant.op].difference(call, run_twin(sample_call(variant, rows, CPU))) is None


@runs_kernels
@pytest.mark.parametrize("variant", ATTENTION + PRODUCTS + ORDERED, ids=str)
def test_in_triton(variant):
    rows, layout = 7 if variant.op == "attention" else 70, getattr(variant, "layout", CANONICAL)
    assert_like_the_twin(run(sample_call(variant, rows, torch.device(KERNEL_DEVICE), layout)), variant, rows)


@pytest.mark.parametrize("variant", ATTENTION + PRODUCTS, ids=str)
def test_on_the_cpu(variant):
    target = target_of(CPU)
    for entry in entries_for(variant.op, variant.formats, target)[:-1]:
        entry.backend.run(entry, call := sample_call(variant, 7, CPU), target, None)
        assert_like_the_twin(call, variant, 7)


@runs_kernels
@pytest.mark.parametrize("variant", ATTENTION[::4], ids=str)
def test_a_rotation_rounds_where_its_twin_does(variant):
    variant = variant._replace(steps=variant.steps._replace(q_norm=None, k_norm=None))
    call, expected = run(sample_call(variant, 7, torch.device(KERNEL_DEVICE))), run_twin(sample_call(variant, 7, CPU))
    assert torch.equal(call.keys.cpu(), expected.keys)


@needs_gpu
@pytest.mark.parametrize("format", ["bf16", "fp8_e4m3:row", "nvfp4"])
@pytest.mark.parametrize(
    ("role", "batch", "group", "rows"),
    [("token", 1, 16, 1), ("token", 32, 128, 1), ("prompt", 1, 16, 7), ("prompt", 1, 20, 999)],
)
def test_deepseeks_sizes(format, role, batch, group, rows):
    variant = latent(format, role, Steps(64, v_norm="llama", pairs="unzipped"))._replace(batch=batch, group=group)
    assert_like_the_twin(run(sample_call(variant, rows, torch.device("cuda"))), variant, rows)
