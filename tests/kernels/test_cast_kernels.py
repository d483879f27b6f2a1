"""The cast kernels give the reference's bytes: interpreted, and on a GPU with every tile and way to convert."""

import math

import pytest
import torch
from helpers import ALL_FORMATS, INTERPRETED, KERNEL_DEVICE, assert_equal, needs_gpu, randn, raw, runs_kernels
from torch.utils._pytree import tree_map_only

import narrowcast as nc
from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.elements import E2M1, E4M3, decode
from narrowcast.formats.hadamard import rotated
from narrowcast.kernels.contract.specs.cast import MAX_ROW_IN_REGISTERS, quantize_call
from narrowcast.kernels.contract.specs.dequantize import DequantizeCall
from narrowcast.kernels.contract.specs.hadamard import HadamardCall
from narrowcast.kernels.contract.specs.prologue import Gather, Gelu, LayerNorm
from narrowcast.kernels.reference import casts as reference
from narrowcast.runtime.selection import entries_for
from narrowcast.targets import TARGETS, target_of
from narrowcast.tensor import stored_parts

pytestmark = runs_kernels
# The interpreter's bf16 is wrong.
HALF = torch.float16 if INTERPRETED else torch.bfloat16
SOME_FORMATS = [
    "fp8_e4m3:tensor",
    "fp8_e4m3:row",
    "fp8_e5m2fnuz:1x128",
    "fp8_e5m2:128x128",
    "mxfp8",
    "mxfp6_e2m3",
    "mxfp4",
    "nvfp4",
]


def launches_of(call):
    """Every tile of every entry that this device has: its convert instruction, and the arithmetic of other chips."""
    chip = TARGETS["sm_75"] if INTERPRETED else target_of(call.device)
    for entry in entries_for(call.op, call.formats, chip)[:-1]:
        target = chip if entry.instruction else chip.without("fp8", "fp8 fnuz")
        if INTERPRETED:
            target = target.without("cuda")  # it runs no PTX
        for tile in entry.tiles_for(call.variant, chip):
            yield entry.load().plan(call, entry, target, tile)


def results_of(op, x, format, scale=None, rule=None, swizzle=False, **fused):
    """Pairs of a kernel's result and the reference's."""

    def make(device):
        moved = tree_map_only(torch.Tensor, lambda each: each.to(device), fused)
        return quantize_call(
            op, x.to(device), format, None if scale is None else scale.to(device), rule, swizzle, **moved
        )

    def poison():
        for result in call.results:
            result.untyped_storage().fill_(0x7F)

    expected, call, pairs = make("cpu"), make(KERNEL_DEVICE), []
    reference.quantize(expected)
    poison()
    for launches in launches_of(call):
        for launch in launches:
            launch.run()
        pairs += [(actual.cpu().clone(), wanted) for actual, wanted in zip(call.results, expected.results, strict=True)]
        poison()
    assert pairs
    return pairs


def assert_same_bytes(*args, **options):
    for actual, expected in results_of(*args, **options):
        assert_equal(raw(actual), raw(expected))


def hard_values(format, rows, cols, dtype, special=True):
    """Blocks of every size, exact ties and their neighbours, subnormals, zeros of both signs, inf and NaN."""
    element, top = FORMATS[format].element, 12 if dtype == torch.float16 else 125
    x = (
        randn(rows, cols, dtype=torch.float32)
        * 2 ** torch.linspace(-top - 15, top if special else 0, rows).round()[:, None]
    )
    values = decode(torch.arange(element.sign_bit).to(torch.uint8), element)
    values = values[values.isfinite()]
    ties = ((values[1:] + values[:-1]) / 2).repeat(cols)[:cols] * torch.tensor([1, -1, 1]).repeat(cols)[:cols]
    for row, factor in enumerate([1, 0.75, 2**-7, 1 + 2**-23, 1 - 2**-24]):
        x[row] = ties * factor
        x[row, ::16] = element.max * (factor if row < 3 else 1)
    x[5], x[6] = 0.0, -0.0
    if special:
        x[7, 3], x[8, 5], x[9, 70], x[10, 9] = math.nan, math.inf, -math.inf, -math.nan
    return x.to(dtype)


@pytest.mark.parametrize("format", SOME_FORMATS if INTERPRETED else ALL_FORMATS)
@pytest.mark.parametrize("dtype", [HALF, torch.float32])
def test_rows(format, dtype):
    shape = (12, 272) if INTERPRETED else (300, 2048)
    for special in (True, False):
        assert_same_bytes("quantize", hard_values(format, *shape, dtype, special), format)


@pytest.mark.parametrize("format", ["fp8_e5m2:tensor", "fp8_e4m3:row", "fp8_e4m3:1x128", "mxfp8"])
def test_gathered_rows_and_columns(format):
    rows = torch.arange(140, dtype=torch.int32) * 5 % 14  # 12 and 13 give zeros
    assert_same_bytes("quantize_both", hard_values(format, 12, 72, HALF, False), format, prologue=Gather(rows))


@pytest.mark.parametrize("format", ["fp8_e4m3:tensor", "fp8_e5m2:row", "fp8_e4m3fnuz:tensor", "nvfp4"])
def test_static_scales(format):
    x = hard_values(format, 12, 272, torch.float32)
    for scale in (1.0, 0.75, 0.0123, 2.0**-120, 3e38):
        assert_same_bytes("quantize", x, format, torch.tensor(scale))
    assert_same_bytes("quantize", x.view(3, 4, -1), format, torch.tensor([1.0, 0.3, 7.0]))


@pytest.mark.parametrize(
    ("format", "rule"),
    [("mxfp4", "floor"), ("mxfp4", "rceil"), ("mxfp8", "ceil"), ("mxfp8", "even")]
    + [(format, "mse") for format in ("nvfp4", "mxfp4", "mxfp6_e3m2", "mxfp8")],
)
def test_scale_rules(format, rule):
    for special in (True, False):
        assert_same_bytes(
            "quantize", hard_values(format, 12 if INTERPRETED else 300, 512, torch.float32, special), format, rule=rule
        )


@pytest.mark.parametrize("format", SOME_FORMATS)
@pytest.mark.parametrize("shape", [(2, 133, 77), (1, 256, 256)][: 1 if INTERPRETED else 2])
def test_columns_and_both(format, shape):
    x = hard_values(format, shape[0] * shape[1], shape[2], HALF, special=FORMATS[format].reach != "tensor").view(shape)
    assert_same_bytes("quantize", x.mT, format)
    assert_same_bytes("quantize_both", x, format)


@pytest.mark.parametrize(("format", "size"), [("mxfp4", 32), ("fp8_e4m3:row", 128)])
def test_a_rotation_before_the_cast(format, size):
    x = hard_values(format, 32, 128, HALF)
    assert_same_bytes("quantize", x[:11], format, hadamard=size)
    assert_same_bytes("quantize", x.T, format, hadamard=32)


def test_a_rotation_by_itself():
    x = randn(70, 32, dtype=HALF)
    call = HadamardCall(x.to(KERNEL_DEVICE), torch.empty_like(x, device=KERNEL_DEVICE))
    ((launch,),) = launches_of(call)
    launch.run()
    assert_equal(call.out, rotated(x, 32))


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_swizzled_scales_and_their_padding(format):
    x = randn(2, 33, 80, dtype=HALF)
    assert_same_bytes("quantize_both", x, format, swizzle=True)
    assert_same_bytes("quantize", x[:1], format, swizzle=True)


@needs_gpu
@pytest.mark.parametrize("k", [5, *(2**power for power in range(8, 15)), MAX_ROW_IN_REGISTERS + 16])
def test_every_length_of_a_whole_row(k):
    x = randn(37, k)
    assert_same_bytes("quantize", x, "fp8_e4m3:row")
    assert_nearly_same("rms_norm_quantize", x, "nvfp4", other=randn(37, k, seed=1), weight=randn(k), eps=1e-6)


def assert_nearly_same(*args, **options):
    """`exp` and the order of a sum may move a last bit, and rarely a code."""
    for actual, expected in results_of(*args, **options):
        if actual.dtype == torch.uint8:
            assert (actual != expected).sum() <= 1 + actual.numel() // 500
        elif actual.dtype == torch.float32:
            torch.testing.assert_close(actual, expected, rtol=2**-7, atol=0)
        else:
            assert_equal(actual, expected)


@pytest.mark.parametrize("format", SOME_FORMATS)
def test_fused_ops(format):
    rows = 3 if INTERPRETED else 150
    x, other, weight = (
        randn(2, rows, 528, dtype=HALF) * 3,
        randn(2, rows, 528, dtype=HALF, seed=1),
        randn(528, dtype=HALF),
    )
    scale = torch.tensor(0.02) if FORMATS[format].reach == "tensor" else None
    assert_nearly_same("silu_mul_quantize", x, format, scale, other=other)
    assert_nearly_same("rms_norm_quantize", x, format, scale, other=other, weight=weight, eps=1e-6)


PROLOGUE_SIZES = [("fp8_e4m3:row", 528), ("mxfp4", 131), ("fp8_e4m3:tensor", 523), ("fp8_e4m3:row", 3072)]


@pytest.mark.parametrize(
    ("format", "k"), PROLOGUE_SIZES[:2] if INTERPRETED else PROLOGUE_SIZES + [(name, 528) for name in SOME_FORMATS[2:]]
)
def test_prologues(format, k):
    rows = 3 if INTERPRETED else 150
    # Under -4, torch's own GELU is mostly the error of 1 + tanh, which e5m2 could show.
    x, head = randn(2, rows, k, dtype=HALF) * 2 + 3, randn(2, rows, k // 3, dtype=HALF, seed=1)
    shift, scale = randn(2, 2 * k, dtype=HALF, seed=2).chunk(2, -1)
    for prologue in (
        Gelu(False),
        Gelu(True, head),
        LayerNorm(0.0),
        LayerNorm(1e-6, scale, shift, adds_one=True, rounds_each_step=True),
        LayerNorm(1e-6, scale[:1].float(), shift[:1]),
    ):
        assert_nearly_same("quantize", x, format, prologue=prologue)


def test_a_prologue_hides_no_nan_or_infinity():
    x = randn(4, 64, dtype=HALF)
    x[0, 1], x[1, 2], x[2, 3], x[3, :2] = math.nan, math.inf, -math.inf, torch.tensor([6e4, -6e4])
    for prologue in (Gelu(True), LayerNorm(1e-6)):
        for scales, _ in results_of("quantize", x, "fp8_e4m3:row", prologue=prologue)[1::2]:
            assert scales.isfinite().flatten().tolist() == [False, False, False, True]


@pytest.mark.parametrize("rounds_first", [True, False])
def test_a_float32_norm_weight(rounds_first):
    x, weight = randn(20, 528, dtype=HALF), randn(528, dtype=torch.float32)
    assert_nearly_same("rms_norm_quantize", x, "mxfp8", weight=weight, eps=0.1, rounds_first=rounds_first)


@pytest.mark.parametrize("format", SOME_FORMATS if INTERPRETED else ALL_FORMATS)
def test_dequantize(format):
    q = nc.quantize(
        hard_values(format, 20 if INTERPRETED else 140, 261, torch.float32, special=FORMATS[format].block_cols > 1),
        format,
    )
    q.codes[-1] = torch.arange(q.codes.shape[1]).to(torch.uint8)
    for dtype in (HALF, torch.float32):
        call = DequantizeCall(
            stored_parts(q.to(KERNEL_DEVICE)), torch.empty(q.shape, dtype=dtype, device=KERNEL_DEVICE)
        )
        for (launch,) in launches_of(call):
            call.out.fill_(7)
            launch.run()
            assert_equal(call.out, q.dequantize(dtype))


@needs_gpu
def test_a_shared_reciprocal_divides_exactly():
    """Quotients a last bit either side of every tie, for thousands of scales."""
    element = FORMATS["mxfp8"].element
    values = decode(torch.arange(127).to(torch.uint8), element)
    scales = randn(8192, 1, dtype=torch.float32).mul(20).exp().clamp(1e-36, 1e35)
    scales[0] = torch.nextafter(torch.tensor(2.0), torch.tensor(0.0))
    near = ((values[1:] + values[:-1]) / 2 * scales).view(torch.int32)
    x = torch.cat([near + step for step in (-1, 0, 1)], 1).view(torch.float32)
    assert_same_bytes("quantize", x, "fp8_e4m3:row", scales)


@needs_gpu
def test_nvfp4_divides_exactly():
    """Block scales and values within two last bits of every tie, for thousands of global scales."""
    scales = (2 ** torch.linspace(-121, 127.9, 4096, dtype=torch.float64)).float()[:, None]
    factors, values = decode(torch.arange(8, 127).to(torch.uint8), E4M3), decode(torch.arange(8).to(torch.uint8), E2M1)
    below, above, ties = factors[:-1, None], factors[1:, None], (values[1:] + values[:-1]) / 2
    blocks = torch.cat([3 * (below + above), 0 * below, ties * below, ties * -above], 1)
    near = (blocks.flatten() * scales).clamp(-3.4e38, 3.4e38).view(torch.int32)
    steps = torch.randint(-2, 3, near.shape, dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    assert_same_bytes("quantize", (near + steps * (near != 0)).view(torch.float32), "nvfp4", scales)


@pytest.mark.parametrize("format", ["nvfp4", "fp8_e4m3:row"])
def test_wide_indices_give_the_same_bytes(format, monkeypatch):
    monkeypatch.setattr("narrowcast.kernels.common.indices.MOST_NARROW_INDEX", 0)
    assert_same_bytes("quantize_both", randn(40, 200, dtype=HALF), format)


@needs_gpu
@pytest.mark.parametrize(("rows", "cols"), [(1, 2**31 + 2**23), (1, 2**31 - 32), (2**31 + 2**23, 1)])
def test_a_dimension_past_32_bits(rows, cols):
    x = torch.randn(rows, cols, dtype=torch.bfloat16, device="cuda")
    end = (slice(-64, None), slice(-4096, None))
    q, expected = nc.quantize(x, "mxfp4"), nc.quantize(x[end].cpu(), "mxfp4")
    del x
    assert_equal(q.codes[-64:, -2048:], expected.codes)
    assert_equal(q.dequantize()[end], expected.dequantize())
