import itertools
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import narrowcast as nc
from narrowcast.formats.catalog import FORMATS, PLAIN_FORMATS
from narrowcast.formats.parts import empty_parts
from narrowcast.kernels.contract.specs.linear import LinearCall
from narrowcast.targets import target_of
from narrowcast.tensor import stored_parts, wrap

ROOT = Path(__file__).parents[1]
GOLDEN = ROOT / "tests" / "golden"
ALL_FORMATS = list(FORMATS)
PLAIN_DTYPES = [torch.bfloat16, torch.float16, torch.float32]
# Relative L2 error against float64, by the type of the output.
TOLERANCE = {torch.bfloat16: 3e-3, torch.float16: 5e-4, torch.float32: 1e-5}

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
needs_hopper = pytest.mark.skipif(
    not HAS_GPU or target_of(torch.device("cuda")).name != "sm_90", reason="needs a Hopper GPU"
)
needs_fp8 = pytest.mark.skipif(
    not HAS_GPU or not target_of(torch.device("cuda")).has("fp8"), reason="needs a GPU that multiplies FP8"
)

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
KERNEL_DEVICE = "cpu" if INTERPRETED else "cuda"
runs_kernels = pytest.mark.skipif(not (INTERPRETED or HAS_GPU), reason="runs on a GPU, and inside test_interpreter.py")


def script_environment():
    """For a script that imports these helpers in a process of its own."""
    paths = filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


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


def exact_values(x):
    """Decoded on the CPU, so that no kernel is held against another."""
    return x.cpu().dequantize(torch.float64).to(x.device) if hasattr(x, "codes") else x.double()


def exact_linear(x, w, bias=None):
    product = exact_values(x) @ exact_values(w).T
    return product if bias is None else product + bias.double()


def assert_linear_close(actual, x, w, bias=None, tolerance=None):
    assert_close(actual, exact_linear(x, w, bias), tolerance)


def assert_close(actual, expected, tolerance=None):
    """In the norm, and in the largest error."""
    tolerance = tolerance or TOLERANCE[actual.dtype]
    assert actual.shape == expected.shape
    if expected.numel():
        assert relative_error(actual, expected) < tolerance
        assert (actual.double() - expected).abs().max() < 2 * tolerance * expected.abs().max()


EPILOGUES = {
    None: lambda y: y,
    "relu": F.relu,
    "gelu": F.gelu,
    "silu": F.silu,
    "silu_mul": lambda y: F.silu(y[..., : y.shape[-1] // 2]) * y[..., y.shape[-1] // 2 :],
}


def operand(format, *shape, device="cpu", seed=0):
    """Blocks differ in size, so that a scale taken from the wrong place shows."""
    *rows, cols = shape
    sizes = randn(*rows, cols // 16 + 1, dtype=torch.float32, seed=seed).exp().repeat_interleave(16, -1)[..., :cols]
    values = randn(*shape, dtype=torch.float32, seed=seed) * sizes
    if format in PLAIN_FORMATS.values():
        return values.to(device, {name: dtype for dtype, name in PLAIN_FORMATS.items()}[format])
    return nc.quantize(values.bfloat16(), format).to(device)


def offsets_of(sizes, device="cpu"):
    return torch.tensor(sizes).cumsum(0).to(device, torch.int32)


def exact_grouped(x, w, offsets, bias=None):
    values, weights = exact_values(x), exact_values(w)
    out = values.new_zeros(len(values), weights.shape[1])
    for expert, (start, end) in enumerate(itertools.pairwise([0, *offsets.tolist()])):
        out[start:end] = values[start:end] @ weights[expert].T + (0 if bias is None else bias[expert].double())
    return out


def linear_call(x, w, bias, dtype, offsets=None, epilogue=None, out_format=None, out_scale=None, **options):
    """For one chosen kernel. Its output is poisoned."""
    cols = w.shape[-2] // 2 if epilogue == "silu_mul" else w.shape[-2]
    out = torch.full((x.shape[0], cols), torch.nan, dtype=dtype, device=w.device)
    scale = None if out_scale is None else torch.tensor(out_scale, device=w.device)
    if out_format is not None:
        out = empty_parts(FORMATS[out_format], out, scale).map(lambda part: part.fill_(0x7F))
    x = stored_parts(x) if isinstance(x, nc.QTensor) else x
    return LinearCall(x, stored_parts(w), bias, out, offsets, epilogue, out_scale=scale, rounds_to=dtype, **options)


def result_of(call):
    return call.out if isinstance(call.out, torch.Tensor) else wrap(call.out, -1, call.rounds_to)
