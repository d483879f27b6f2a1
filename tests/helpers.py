import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from narrowcast.formats.catalog import FORMATS
from narrowcast.targets import target_of

GOLDEN = Path(__file__).parent / "golden"
ALL_FORMATS = list(FORMATS)
PLAIN_DTYPES = [torch.bfloat16, torch.float16, torch.float32]
# Relative L2 error against float64, by the type of the output.
TOLERANCE = {torch.bfloat16: 3e-3, torch.float16: 5e-4, torch.float32: 1e-5}

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
needs_hopper = pytest.mark.skipif(
    not HAS_GPU or target_of(torch.device("cuda")).name != "sm_90", reason="needs a Hopper GPU"
)

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
KERNEL_DEVICE = "cpu" if INTERPRETED else "cuda"
runs_kernels = pytest.mark.skipif(not (INTERPRETED or HAS_GPU), reason="runs on a GPU, and inside test_interpreter.py")


def golden(name):
    return load_file(GOLDEN / f"{name}.safetensors")


def randn(*shape, dtype=torch.bfloat16, device="cpu", seed=0):
    """Drawn on the CPU, so that every device sees the same values."""
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)


def as_bytes(*values, device="cpu"):
    return torch.tensor(values, dtype=torch.uint8, device=device)


def raw(tensor):
    return tensor.cpu().contiguous().reshape(-1).view(torch.uint8)


def assert_equal(actual, expected):
    """Exact, with any NaN equal to any NaN and -0 equal to 0."""
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def assert_same_parts(actual, expected):
    assert (actual.format, actual.shape) == (expected.format, expected.shape)
    assert (actual.codes.shape, actual.scales.shape) == (expected.codes.shape, expected.scales.shape)
    assert_equal(raw(actual.scales), raw(expected.scales))
    assert_equal(actual.codes, expected.codes)
    if expected.global_scale is not None:
        assert_equal(actual.global_scale, expected.global_scale)


def relative_error(actual, expected):
    expected = expected.double()
    return ((actual.to(expected) - expected).norm() / expected.norm()).item()


def exact_linear(x, w, bias=None):
    values = x.dequantize(torch.float64) if hasattr(x, "codes") else x.double()
    product = values @ w.dequantize(torch.float64).T
    return product if bias is None else product + bias.double()


def assert_linear_close(actual, x, w, bias=None, tolerance=None):
    expected, tolerance = exact_linear(x, w, bias), tolerance or TOLERANCE[actual.dtype]
    assert actual.shape == expected.shape
    if expected.numel():
        assert relative_error(actual, expected) < tolerance
        assert (actual.double() - expected).abs().max() < 2 * tolerance * expected.abs().max()
