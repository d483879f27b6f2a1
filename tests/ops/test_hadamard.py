import pytest
import torch
from helpers import PLAIN_DTYPES, assert_close, assert_equal, assert_same_parts, offsets_of, randn, relative_error

import narrowcast as nc
from narrowcast.formats.hadamard import rotated
from narrowcast.ops.hadamard import hadamard


def sylvester(size):
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]], dtype=torch.float64) / 2**0.5, matrix)
    return matrix


@pytest.mark.parametrize("size", [2, 16, 32, 512])
def test_the_twin_multiplies_by_sylvesters_matrix(size):
    x = randn(3, 2, 1024, dtype=torch.float32)
    assert_close(rotated(x, size), (x.double().unflatten(-1, (-1, size)) @ sylvester(size)).flatten(-2))


@pytest.mark.parametrize("size", [2, 32, 128, 8192])
def test_kernels_give_the_twins_bits(size, device):
    for dtype in PLAIN_DTYPES:
        x = randn(5, 3 * size + 1, dtype=dtype)
        x[1, 1], x[2, 2] = torch.inf, torch.nan
        assert_equal(hadamard(x.to(device)[:, 1:], size), rotated(x[:, 1:], size))


@pytest.mark.parametrize(
    ("format", "size"), [("nvfp4", 16), ("mxfp4", 32), ("fp8_e4m3:row", 128), ("fp8_e4m3:128x128", 64), ("mxfp8", 256)]
)
def test_a_cast_gives_the_bytes_of_the_pair(format, size, device):
    x = randn(256, 768)
    assert_same_parts(nc.quantize(x.to(device), format, hadamard=size), nc.quantize(rotated(x, size), format))
    by_columns = nc.quantize(rotated(x.T, size).T, format, dim=0)
    assert_same_parts(nc.quantize(x.to(device), format, dim=0, hadamard=size), by_columns)


@pytest.mark.parametrize("activations", [None, "mxfp8"])
def test_rotating_both_operands_keeps_the_product_and_its_gradient(activations, device):
    x, dense = randn(9, 256, device=device), randn(2, 64, 256, device=device)
    w = nc.quantize(dense, "mxfp8", hadamard=32)
    y = nc.linear(x, w[0], activations=activations, hadamard=32)
    assert_equal(y, nc.linear(hadamard(x, 32), w[0], activations=activations))
    assert relative_error(y, x.double() @ dense[0].double().T) < 0.05
    grouped = nc.grouped_linear(x, w, offsets_of([9, 0], device), activations=activations, hadamard=32)
    assert_close(grouped, y.double())
    tracked = nc.linear(x.requires_grad_(), w[0], activations=activations, hadamard=32)
    tracked.backward(y)
    assert_equal(tracked, y)
    assert relative_error(x.grad, y.double() @ dense[0].double()) < 0.05


def test_compiled(fresh_dynamo):
    def layer(x):
        return nc.linear(x, w, hadamard=16) + nc.linear(x, w, activations="nvfp4", hadamard=16)

    x, w = randn(4, 64).requires_grad_(), nc.quantize(randn(8, 64), "nvfp4")
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_equal(compiled(x), layer(x))
    assert_equal(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (compiled, layer)))


@pytest.mark.parametrize("size", [0, 1, 24, 32, -16, True, 16.0])
def test_a_wrong_size_is_refused(size):
    x = randn(4, 48)
    with pytest.raises(nc.NarrowcastError, match="hadamard"):
        nc.quantize(x, "nvfp4", hadamard=size)
    with pytest.raises(nc.NarrowcastError, match="hadamard"):
        nc.linear(x, nc.quantize(x, "nvfp4"), hadamard=size)
