"""Our bytes against those of other packages."""

import pytest
import torch
from helpers import assert_equal, golden, raw

import narrowcast as nc
from narrowcast.formats import elements
from narrowcast.formats.packing import unpack

ELEMENTS = {
    "e4m3fn": elements.E4M3,
    "e5m2": elements.E5M2,
    "e4m3fnuz": elements.E4M3FNUZ,
    "e5m2fnuz": elements.E5M2FNUZ,
    "e2m3": elements.E2M3,
    "e3m2": elements.E3M2,
    "e2m1": elements.E2M1,
}
MX_FORMATS = {"e4m3": "mxfp8", "e5m2": "mxfp8_e5m2", "e2m3": "mxfp6_e2m3", "e3m2": "mxfp6_e3m2", "e2m1": "mxfp4"}
INPUTS = golden("inputs")
MX, NVFP4, PEERS = golden("mx_torchao"), golden("nvfp4_torchao"), golden("other_peers")


@pytest.mark.parametrize("name", ELEMENTS)
def test_elements(name, device):
    data, element = golden("elements"), ELEMENTS[name]
    codes = torch.arange(2**element.bits, device=device).to(torch.uint8)
    assert_equal(elements.decode(codes, element), data[f"{name}/decode"])
    inputs = data[f"{name}/round_in"]
    rounded, is_number = elements.encode(inputs.to(device), element).cpu(), ~inputs.isnan()
    assert_equal(rounded[is_number], data[f"{name}/round_sat"][is_number])
    assert elements.decode(rounded[~is_number], element).isnan().all() or element.specials == "none"


def test_e8m0(device):
    codes = torch.arange(256, device=device).to(torch.uint8)
    assert_equal(elements.decode_e8m0(codes), golden("elements")["e8m0/decode"])


def unpacked(data, element):
    return unpack(data, 4) if element == "e2m1" else data


@pytest.mark.parametrize("rule", ["floor", "ceil", "even", "rceil"])
@pytest.mark.parametrize("element", MX_FORMATS)
def test_mx(element, rule, device):
    described = ELEMENTS.get(element, elements.E4M3)
    for case, x in INPUTS.items():
        data, scales = (MX[f"{case}/{element}/{rule}/{part}"] for part in ("data", "scale"))
        q = nc.quantize(x.to(device), MX_FORMATS[element], scale_rule=rule)
        ours = q.scales.view(torch.uint8).cpu()
        amax = x.double().unflatten(-1, (-1, 32)).abs().amax(-1)
        # torchao's rceil takes a float32 log2, which can fall one short; the formula is the judge there.
        if rule == "rceil":
            formula = (127 + (amax / described.max).log2().ceil()).clamp(0, 254)
            assert_equal(ours[amax.isfinite()].double(), formula[amax.isfinite()])
        comparable = ~amax.isinf() & ((ours == scales) if (case, rule) == ("edge", "rceil") else True)
        assert_equal(ours[comparable], scales[comparable])
        # It also divides by the wrong number under scale byte 0.
        comparable &= ((scales != 0) | (amax == 0)) & (scales != 255)
        mask = comparable.repeat_interleave(32, -1)
        assert_equal(unpack(q.codes.cpu(), described.bits)[mask], unpacked(data, element)[mask])


@pytest.mark.parametrize("element", MX_FORMATS)
def test_mx_decoding(element, device):
    from narrowcast.formats.packing import pack

    for key in [key.removesuffix("/data") for key in MX if f"/{element}/" in key and key.endswith("/data")]:
        codes = pack(MX[f"{key}/data"], 6) if element in ("e2m3", "e3m2") else MX[f"{key}/data"]
        q = nc.QTensor.from_parts(MX_FORMATS[element], codes, MX[f"{key}/scale"]).to(device)
        assert_equal(q.dequantize(torch.float32), MX[f"{key}/dequant"].float())


@pytest.mark.parametrize("levels", ["single", "two_level"])
@pytest.mark.parametrize("case", INPUTS)
def test_nvfp4(case, levels, device):
    data, scales, values = (NVFP4[f"{case}/{levels}/{part}"] for part in ("data", "scale", "dequant"))
    q = nc.quantize(INPUTS[case].to(device), "nvfp4", scale=1.0 if levels == "single" else None)
    has_inf = INPUTS[case].unflatten(-1, (-1, 16)).isinf().any(-1)  # which torchao turns into an ordinary number
    scales, values = scales.masked_fill(has_inf, 0x7F), values.masked_fill(has_inf.repeat_interleave(16, -1), torch.nan)
    assert_equal(q.global_scale, NVFP4.get(f"{case}/{levels}/global", torch.tensor(1.0)))
    assert_equal(q.scales.view(torch.uint8), scales)
    under_a_number = (scales != 0x7F).repeat_interleave(8, -1)
    assert_equal(q.codes.cpu()[under_a_number], data[under_a_number])
    assert_equal(q.dequantize(torch.float32), values.float())


@pytest.mark.parametrize("reach", ["tensor", "row", "1x128"])
@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_fp8(name, reach, device):
    data = golden("fp8_torchao")
    q = nc.quantize(data["input"].to(device), f"fp8_{ELEMENTS[name].name}:{reach}")
    assert_equal(q.codes, data[f"{name}/{reach}/data"])
    assert_equal(q.scales.flatten(), data[f"{name}/{reach}/scale"].flatten())


@pytest.mark.parametrize("peer", ["nvfp4_modelopt", "mxfp4_modelopt", "mxfp4_ct", "mxfp8_ct"])
def test_decoding_other_producers(peer, device):
    """They write zero and subnormal block scales, which torchao never does."""
    keys = [key.removesuffix("/data") for key in PEERS if key.endswith(f"/{peer}/data")]
    assert keys
    for key in keys:
        codes, expected = PEERS[f"{key}/data"], PEERS[f"{key}/dequant"]
        scales = PEERS[f"{key}/scale"].reshape(len(codes), -1)
        q = nc.QTensor.from_parts(peer.partition("_")[0], codes, scales, PEERS.get(f"{key}/global")).to(device)
        assert_equal(q.dequantize(expected.dtype), expected)


@pytest.mark.parametrize("shape", ["1x1", "128x4", "130x5", "256x12"])
def test_swizzle(shape, device):
    data = golden("swizzle_torchao")
    plain, swizzled = data[f"{shape}/linear"].to(device), data[f"{shape}/swizzled"].to(device)
    assert_equal(nc.swizzle_scales(plain), swizzled)
    assert_equal(nc.unswizzle_scales(swizzled, *plain.shape), plain)
    batch = torch.stack([plain, plain.flip(0)])
    assert_equal(nc.swizzle_scales(batch)[0], swizzled)
    assert_equal(nc.unswizzle_scales(nc.swizzle_scales(batch), *plain.shape), batch)


@pytest.mark.parametrize(("key", "format", "rule"), [("mxfp4_floor", "mxfp4", "floor"), ("nvfp4", "nvfp4", None)])
def test_swizzled_scales_of_a_quantized_tensor(key, format, rule):
    data = golden("swizzle_torchao")
    q = nc.quantize(data["input"], format, scale_rule=rule)
    assert nc.swizzle_scales(q.scales).dtype == q.scales.dtype
    assert_equal(raw(nc.swizzle_scales(q.scales)), raw(data[f"{key}/scale"]))
    assert_equal(nc.unswizzle_scales(data[f"{key}/scale"], *q.scales.shape), q.scales.view(torch.uint8))
