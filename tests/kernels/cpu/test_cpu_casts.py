import pytest
import torch
from cpu_sets import PLAIN_SETS, run_on, with_sets
from helpers import ALL_FORMATS, PLAIN_DTYPES, assert_equal, operand, randn, raw

from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.parts import empty_parts
from narrowcast.formats.scale_rules import MX_RULES
from narrowcast.kernels.contract.specs.cast import quantize_call
from narrowcast.kernels.contract.specs.dequantize import DequantizeCall


def assert_same_bytes(name, x, format, scale=None, rule=None, op="quantize", swizzle=False):
    ours, expected = (quantize_call(op, x, format, scale, rule, swizzle) for _ in range(2))
    for result in ours.results:
        result.fill_(0x7F)
    for actual, wanted in zip(run_on(name, ours).results, run_on("reference", expected).results, strict=True):
        assert torch.equal(raw(actual), raw(wanted))


def hard_inputs():
    """Every bf16 and fp16 value, in order and shuffled, then float32 of all sizes in ragged shapes."""
    every = torch.arange(1 << 16).to(torch.int16)
    shuffled = every[torch.randperm(1 << 16, generator=torch.Generator().manual_seed(0))]
    yield every.view(torch.bfloat16).view(-1, 128)
    yield shuffled.view(torch.float16).view(-1, 2048)
    yield operand("fp32", 2, 131, 37) * torch.logspace(-140, 120, 131, base=2)[:, None]
    yield (operand("bf16", 3, 1061) * 4).round() / 4
    yield torch.zeros(1, 1)


@with_sets(ALL_FORMATS, "fp32")
def test_quantize_gives_the_references_bytes(name, format):
    for x in hard_inputs():
        assert_same_bytes(name, x, format)
        if FORMATS[format].has_row_scale:
            assert_same_bytes(name, x, format, torch.tensor(0.3))


@pytest.mark.parametrize("name", PLAIN_SETS)
@pytest.mark.parametrize(
    ("format", "rule"), [("nvfp4", "mse"), ("mxfp8", "mse"), *(("mxfp4", rule) for rule in MX_RULES)]
)
def test_scale_rules(name, format, rule):
    for x in hard_inputs():
        assert_same_bytes(name, x, format, rule=rule)


@with_sets(["nvfp4", "fp8_e4m3:row"], "fp32")
def test_strides_both_directions_and_scales_by_expert_or_row(name, format):
    x = operand("bf16", 3, 40, 70)
    for view in (x.mT, x[:, ::2, 3:], x[:1].expand(2, -1, -1), x[0, 0]):
        assert_same_bytes(name, view, format)
    for shape in [(3,), (3, 40, 1), (1, 40, 1)]:
        assert_same_bytes(name, x, format, randn(*shape, dtype=torch.float32).exp())
    assert_same_bytes(name, x, format, op="quantize_both", swizzle=format == "nvfp4")


@with_sets(ALL_FORMATS, "fp32")
def test_dequantize_gives_the_references_bits_for_any_bytes(name, format):
    generator = torch.Generator().manual_seed(0)

    def random_bytes(part):
        return torch.randint(256, (part.nbytes,), generator=generator).byte().view(part.dtype).view(part.shape)

    for shape, dtype in zip([(2, 130, 67), (9, 2101), (300, 128)], PLAIN_DTYPES, strict=True):
        parts = empty_parts(FORMATS[format], torch.empty(shape)).map(random_bytes)
        ours, expected = (
            run_on(each, DequantizeCall(parts, torch.empty(shape, dtype=dtype))).out for each in (name, "reference")
        )
        assert_equal(ours, expected)
        assert_equal(ours.nan_to_num().signbit(), expected.nan_to_num().signbit())
