import pytest
import torch
from attention_helpers import ATTENTION_TOLERANCE, exact_attention, filled_cache, int32, random_problem
from helpers import ALL_FORMATS, PLAIN_DTYPES, assert_close, assert_equal, needs_gpu, randn

import narrowcast as nc
from narrowcast.kernels.reference import attention as twin

CACHE_FORMATS = [None, None, "fp8_e4m3", "fp8_e4m3:row", "nvfp4"]


def assert_attends(problem):
    out = nc.attention(**problem)
    assert out.dtype == problem["q"].dtype
    assert_close(out.cpu(), exact_attention(**problem), ATTENTION_TOLERANCE[out.dtype])


def simple_problem(device="cpu", tokens=1, lengths=(20, 7), format=None):
    k, v = (filled_cache((len(lengths), 2, 32, 64), format, torch.bfloat16, lengths, seed=seed) for seed in (1, 2))
    q = randn(len(lengths), 4, tokens, 64, device=device)
    return {"q": q, "k": k.to(device), "v": v.to(device), "lengths": int32(lengths, device)}


@pytest.mark.parametrize("seed", range(24))
def test_random_problems(seed, device):
    assert_attends(random_problem(seed, PLAIN_DTYPES, CACHE_FORMATS, device))


@pytest.mark.parametrize("seed", range(12))
def test_the_twin_of_devices_that_hide_their_lengths(seed, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(twin, "_SCORES_AT_ONCE", 2000)
    assert_attends(random_problem(seed, PLAIN_DTYPES, CACHE_FORMATS))


def test_a_long_prompt_goes_in_slices(monkeypatch):
    monkeypatch.setattr(twin, "_SCORES_AT_ONCE", 200)
    assert_attends(simple_problem(tokens=15, lengths=(30, 15)) | {"window": 6})


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_every_format(format):
    problem = simple_problem(lengths=(32, 32), format=format)
    assert_close(nc.attention(**problem), exact_attention(**problem), 6e-3)  # 128x128 blocks pass through bf16


def test_a_prompt_that_fills_its_cache(device):
    assert_attends(simple_problem(device, tokens=32, lengths=(32, 32)))


def test_tokens_that_see_nothing_give_zeros(device):
    problem = simple_problem(device, tokens=4, lengths=(9, 20)) | {"starts": int32([9, 18], device)}
    out = nc.attention(**problem)
    assert not out[0].any()
    assert not out[1, :, :2].any()
    assert_attends(problem)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_nan_in_use_shows(name, device):
    problem = simple_problem(device)
    problem[name][0, 0, 0, 0] = torch.nan
    assert nc.attention(**problem).isnan().flatten(1).any(1).tolist() == [True, False]


def test_no_tokens(device):
    assert nc.attention(**simple_problem(device, tokens=0)).shape == (2, 4, 0, 64)


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_compiles_whole(format, fresh_dynamo):
    problem = simple_problem(format=format)
    assert_equal(torch.compile(nc.attention, backend="aot_eager", fullgraph=True)(**problem), nc.attention(**problem))


@needs_gpu
@pytest.mark.parametrize("format", [None, "fp8_e4m3:row", "mxfp8"])
def test_a_graph_follows_the_lengths(format):
    problem = simple_problem("cuda", format=format)
    nc.attention(**problem)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = nc.attention(**problem)
    problem["lengths"] -= 3
    graph.replay()
    assert_equal(out, nc.attention(**problem))


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"q": randn(2, 4, 64)}, ValueError, r"q must be \[batch"),
        ({"q": randn(2, 3, 1, 64)}, ValueError, "3 heads are not a multiple"),
        ({"q": randn(2, 4, 1, 32)}, ValueError, "one head size"),
        ({"q": randn(2, 4, 33, 64)}, ValueError, "33 tokens do not fit"),
        ({"q": randn(2, 4, 1, 64).requires_grad_()}, NotImplementedError, "no backward pass"),
        ({"k": randn(2, 2, 32, 64).float()}, TypeError, "k is torch.float32"),
        ({"k": randn(2, 2, 32, 64, device="meta")}, ValueError, "k is on meta"),
        ({"v": randn(2, 2, 31, 64)}, ValueError, "same heads and capacity"),
        ({"v": None}, TypeError, "v must be a tensor"),
        ({"lengths": [20, 7]}, TypeError, "lengths must be an int32 tensor, not list"),
        ({"lengths": torch.tensor([20, 7])}, TypeError, "not torch.int64"),
        ({"lengths": int32([20])}, ValueError, r"lengths must be \(2,\)"),
        ({"lengths": int32([33, 7])}, ValueError, "and the capacity, 32"),
        ({"lengths": int32([20, 0])}, ValueError, "between q's 1 tokens"),
        ({"starts": int32([0])}, ValueError, "starts must be"),
        ({"window": 0}, ValueError, "window must be positive"),
        ({"window": 2.5}, TypeError, "window must be a Python int"),
        ({"scale": float("nan")}, ValueError, "scale must be positive"),
        ({"softcap": -1.0}, ValueError, "softcap must be positive"),
        ({"sinks": randn(2)}, ValueError, "one a head"),
    ],
)
def test_bad_input(change, error, text):
    with pytest.raises(error, match=text) as raised:
        nc.attention(**simple_problem() | change)
    assert isinstance(raised.value, nc.NarrowcastError)
