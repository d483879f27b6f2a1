import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, randn

from narrowcast.ops.plain_linear import is_faster_on_cpu, plain_linear
from narrowcast.runtime.dispatch import record_kernels
from narrowcast.runtime.selection import usable_entries
from narrowcast.targets import TARGETS


@pytest.mark.parametrize("shape", [(70,), (1, 70), (2, 3, 70), (9, 70)])
def test_it_is_torchs_product_also_when_replayed(shape):
    weight, bias = randn(33, 70, seed=9), randn(66)[::2]
    for seed in range(4):
        x = randn(*shape, seed=seed)
        with record_kernels() as kernels:
            y = plain_linear(x, weight, bias if seed == 0 else None)
        assert_close(y, F.linear(x.double(), weight.double(), bias.double() if seed == 0 else None))
        assert [not entry.is_reference for entry in kernels] == [is_faster_on_cpu(x, weight)]


@pytest.mark.parametrize("name", ["amx", "avx512_bf16", "avx512", "avx2", "neon"])
def test_many_rows_are_left_to_torch_unless_there_is_only_avx2(name):
    best = next(entry for entry in usable_entries("plain_linear", ("bf16",), TARGETS[name]) if entry.max_rows > 8)
    assert best.name == ("avx2" if name == "avx2" else "reference")


def test_what_a_kernel_would_misread_is_left_to_torch():
    x, weight = randn(2, 64), randn(8, 64)
    assert plain_linear(x[:0], weight).shape == (0, 8)
    assert_close(plain_linear(x, weight.T.contiguous().T), x.double() @ weight.double().T)
    for operands in [(x, weight.half()), (x[:, :32], weight), (x, weight, randn(7))]:
        with pytest.raises(RuntimeError):
            plain_linear(*operands)
    assert not is_faster_on_cpu(x.to(torch.float32), weight.float())
