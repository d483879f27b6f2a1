import copy
import io

import pytest
import torch
from helpers import ALL_FORMATS, GOLDEN, assert_equal, assert_same_parts, randn

import narrowcast as nc
from narrowcast.formats import windows
from narrowcast.formats.layouts import fragments, in_layout
from narrowcast.tensor import stored_parts, wrap


def in_fragment_order(q):
    return wrap(in_layout(stored_parts(q), fragments.FRAGMENTS), -1, q.dtype)


def reloaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_canonical_parts():
    q = nc.quantize(randn(8, 64), "NVFP4")
    assert (q.format, q.codes.dtype, q.codes.shape) == ("nvfp4", torch.uint8, (8, 32))
    assert (q.scales.dtype, q.scales.shape, q.global_scale.shape) == (torch.float8_e4m3fn, (8, 4), ())
    assert q.nbytes == 8 * 64 * 9 // 16 + 4
    assert nc.quantize(randn(8, 64), "mxfp4").scales.dtype == torch.float8_e8m0fnu


def test_from_parts_copies_nothing():
    q = nc.quantize(randn(8, 64), "nvfp4")
    again = nc.QTensor.from_parts("nvfp4", q.codes.view(torch.float4_e2m1fn_x2), q.scales, global_scale=q.global_scale)
    for part in ("codes", "scales", "global_scale"):
        assert getattr(again, part).data_ptr() == getattr(q, part).data_ptr()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scales": torch.zeros(8, 3, dtype=torch.uint8)}, r"scales of shape \(8, 4\)"),
        ({"scales": torch.zeros(8, 4)}, "torch.float8_e4m3fn or torch.uint8"),
        ({"codes": torch.zeros(8, 32, dtype=torch.int8)}, "codes must be"),
        ({"shape": (8, 70)}, r"codes of shape \(8, 35\)"),
        ({"global_scale": torch.ones(3)}, "global_scale has shape"),
        ({"scales": torch.zeros(8, 4, dtype=torch.uint8, device="meta")}, "on meta"),
    ],
)
def test_from_parts_names_what_does_not_fit(change, message):
    parts = {"codes": torch.zeros(8, 32, dtype=torch.uint8), "scales": torch.zeros(8, 4, dtype=torch.uint8)}
    with pytest.raises(nc.NarrowcastError, match=message):
        nc.QTensor.from_parts("nvfp4", **(parts | change))


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_moves_casts_and_copies_keep_the_parts(format, device):
    q = nc.quantize(randn(9, 71), format)
    for other in (
        q.to(device),
        q.half(),
        q.float().to(device).cpu(),
        q.clone(),
        q.detach(),
        copy.deepcopy(q),
        reloaded(q),
    ):
        assert isinstance(other, nc.QTensor)
        assert_same_parts(other, q)
    assert q.half().dequantize().dtype == torch.float16
    assert q.to("meta").dequantize().shape == q.shape


def test_transposing_is_free():
    x = randn(64, 96)
    q = nc.quantize(x, "mxfp8", dim=0)
    for flipped in (q.t(), q.T, q.mT):
        assert flipped.codes.data_ptr() == q.codes.data_ptr()
        assert_same_parts(flipped, nc.quantize(x.T, "mxfp8"))


def test_works_in_inference_mode():
    q = nc.quantize(randn(8, 32), "mxfp4")
    with torch.inference_mode():
        assert_same_parts(q.half().t().t().detach(), q)
        assert_equal(randn(3, 32) @ q.T, nc.linear(randn(3, 32), q))


def test_other_ops_raise_rather_than_expand():
    q = nc.quantize(randn(8, 32), "mxfp4")
    for op in (lambda: q + 1, lambda: q.mul_(2), lambda: q.view(-1, 16), q.double, lambda: q.copy_(randn(8, 32))):
        with pytest.raises(nc.UnsupportedError):
            op()
    with pytest.raises(ValueError, match="cannot copy"):
        q.copy_(nc.quantize(randn(8, 32), "nvfp4"))


def test_functions_that_reach_for_storage(tmp_path):
    from safetensors.torch import save_file

    q = nc.quantize(randn(8, 32), "nvfp4")
    assert q.share_memory_().codes.is_shared()
    with pytest.raises(TypeError, match=r"save it with torch\.save"):
        save_file({"weight": q}, tmp_path / "model.safetensors")
    assert not list(tmp_path.iterdir())


def test_files_saved_by_the_first_release_open():
    saved = torch.load(GOLDEN / "state_dict_v1.pt", weights_only=True)
    assert len(saved["quantized"]) == len(saved["values"]) == 24
    for name, q in saved["quantized"].items():
        assert isinstance(q, nc.QTensor)
        assert_equal(q.dequantize(torch.float32), saved["values"][name])
    assert isinstance(saved["quantized"]["parameter"], torch.nn.Parameter)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
@pytest.mark.parametrize("shape", [(1, 1), (64, 64), (200, 333)])
def test_fragment_order_is_lossless_and_invisible(format, shape, device, monkeypatch):
    monkeypatch.setattr(windows, "CPU_WINDOW", 1)
    q = nc.quantize(randn(*shape, device=device), format)
    generator = torch.Generator().manual_seed(0)
    low, high = (0, 128) if format == "nvfp4" else (231, 256)  # zero, subnormals and NaN among them
    q.scales.view(torch.uint8).copy_(torch.randint(low, high, q.scales.shape, generator=generator))
    ordered = in_fragment_order(q)
    assert stored_parts(ordered).layout == fragments.FRAGMENTS
    assert ordered.nbytes == q.nbytes
    assert_same_parts(ordered, q)
    assert_equal(ordered.dequantize(), q.dequantize())
    assert stored_parts(reloaded(ordered)).layout == stored_parts(ordered.to("meta")).layout == "canonical"
    assert_same_parts(reloaded(ordered), q)


def test_weights_that_fragment_order_cannot_hold_stay_canonical():
    negative = nc.quantize(randn(4, 64), "nvfp4")
    negative.scales.view(torch.uint8)[0, 0] |= 0x80
    x = randn(4, 64)
    x[1, :32] *= 2.0**-30
    with_nan = nc.quantize(randn(4, 64), "mxfp8")
    with_nan.codes[2, 5] = 0xFF
    for q in (negative, nc.quantize(x, "mxfp4"), nc.quantize(x, "mxfp8"), with_nan):
        assert stored_parts(in_fragment_order(q)).layout == "canonical"
    x[1, :32] = 0
    assert stored_parts(in_fragment_order(nc.quantize(x, "mxfp4"))).layout == fragments.FRAGMENTS


def test_copying_into_fragment_order():
    target, source = in_fragment_order(nc.quantize(randn(70, 64), "nvfp4")), nc.quantize(randn(70, 64, seed=1), "nvfp4")
    addresses = [part.data_ptr() for part in stored_parts(target).tensors]
    target.copy_(source)
    assert_same_parts(target, source)
    assert [part.data_ptr() for part in stored_parts(target).tensors] == addresses

    source.scales.view(torch.uint8)[0, 0] |= 0x80
    with pytest.warns(UserWarning, match="capture CUDA graphs again"):
        target.copy_(source)
    assert_same_parts(target, source)


def test_assigning_data_takes_the_parts_too():
    q, other = nc.quantize(randn(8, 32), "mxfp4"), nc.quantize(randn(4, 64), "nvfp4").float()
    q.data = other
    assert_same_parts(q, other)
    assert q.dtype == torch.float32
    with pytest.raises(nc.UnsupportedError, match="only be another QTensor"):
        q.data = randn(4, 64)


def test_flattening_gives_nothing_that_could_be_misread():
    q = nc.quantize(randn(8, 32), "mxfp4")
    assert_same_parts(q.view(-1, 32), q)
    with pytest.raises(nc.UnsupportedError, match="before flattening"):
        q.flatten().sum()
