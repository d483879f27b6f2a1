import hashlib
import json
import random

import pytest
import torch
from checkpoint_helpers import (
    CHECKPOINTS,
    LAYER,
    QUANTIZED,
    copy_of,
    dense_twin,
    edit_config,
    edit_settings,
    expected_of,
    logits,
    packed,
)
from helpers import assert_equal, assert_same_parts, randn, raw, relative_error
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import narrowcast as nc
from narrowcast.checkpoints import dialects
from narrowcast.checkpoints.contents import Recipe

COMFY = CHECKPOINTS / "comfy"


@pytest.mark.parametrize("name", QUANTIZED)
def test_golden_weights(name):
    with safe_open(CHECKPOINTS / name / "expected.st", "pt") as file:
        hashes = json.loads(file.metadata()["sha256"])
    weights, stored = packed(nc.load_tensors(CHECKPOINTS / name)), load_file(CHECKPOINTS / name / "model.safetensors")
    assert weights.keys() == hashes.keys()
    for key, weight in weights.items():
        values = weight.dequantize(torch.bfloat16)
        if f"{key}_global_scale" in stored:  # the exporter divides where we multiply, which can move a last bit
            divisor = stored[f"{key}_global_scale"]
            assert_equal(weight.global_scale, 1 / divisor[0])
            elements = nc.QTensor.from_parts("nvfp4", weight.codes, torch.ones_like(weight.scales))
            ours, values = values, elements.dequantize() * (weight.scales.float() / divisor).repeat_interleave(16, 1)
            torch.testing.assert_close(ours, values.bfloat16(), rtol=2**-7, atol=0)
        values = (values.mT if values.ndim == 3 else values).bfloat16() + 0.0
        assert hashlib.sha256(raw(values).numpy().tobytes()).hexdigest()[:16] == hashes[key]


@pytest.mark.parametrize("name", QUANTIZED)
def test_golden_logits(name, device):
    expected = expected_of(name)["logits_weight_only"]
    model = nc.load(CHECKPOINTS / name, device, torch.float32, activations=None)
    # Those logits come from weights rounded to bf16, where our kernels keep them exact.
    assert relative_error(logits(dense_twin(model, torch.bfloat16), name), expected) < 1e-5
    assert relative_error(logits(model, name), logits(dense_twin(model), name)) < 1e-5
    assert relative_error(logits(nc.load(CHECKPOINTS / name, device, activations=None), name), expected) < 0.03


RECIPES = {
    "ct_fp8_dynamic": ("fp8_e4m3:row", None),
    "ct_fp8_static_kv": ("fp8_e4m3:tensor", "input_scale"),
    "ct_fp8_block": ("fp8_e4m3:1x128", None),
    "ct_mxfp4": ("mxfp4", None),
    "ct_mxfp8": ("mxfp8", None),
    "modelopt_fp8_kv": ("fp8_e4m3:tensor", "input_scale"),
    "modelopt_nvfp4": ("nvfp4", "input_scale"),
    "quark_fp8_kv": ("fp8_e4m3:tensor", "input_scale"),
    "quark_mxfp4": ("mxfp4", None),
    "hf_fp8_block": ("fp8_e4m3:1x128", None),
}


@pytest.mark.parametrize("name", RECIPES)
def test_golden_recipes(name, device):
    (format, scale), expected = RECIPES[name], expected_of(name)["logits_weight_only"]
    model = nc.load(CHECKPOINTS / name, device, activations="checkpoint")
    layer = model.get_submodule(LAYER)
    assert layer.activations == format
    if scale:
        stored = load_file(CHECKPOINTS / name / "model.safetensors")[f"{LAYER}.{scale}"]
        assert layer.activation_scale.item() == stored.item()
    else:
        assert layer.activation_scale is None
    # The exporters' own simulations lie 0.06 to 0.09 (FP8) and 0.11 to 0.25 (FP4) from these logits.
    assert 0.02 < relative_error(logits(model, name), expected) < (0.3 if "fp4" in format else 0.1)
    is_native = nc.supports("linear", format, layer.weight.format, target=device).level == "native"
    assert nc.load(CHECKPOINTS / name, device).get_submodule(LAYER).activations == (format if is_native else None)


@pytest.mark.parametrize(
    ("name", "stored"),
    [("ct_fp8_static_kv", "v_scale"), ("modelopt_fp8_kv", "v_proj.v_scale"), ("quark_fp8_kv", "v_proj.output_scale")],
)
def test_kv_scales_are_kept(name, stored):
    attention = "model.layers.1.self_attn"
    expected = load_file(CHECKPOINTS / name / "model.safetensors")[f"{attention}.{stored}"].item()
    assert nc.load_tensors(CHECKPOINTS / name)[f"{attention}.v_scale"].item() == expected
    assert nc.load(CHECKPOINTS / name).half().get_submodule(attention).kv_scales["v_scale"].item() == expected


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("ct_nvfp4", "ignore"),
        ("modelopt_nvfp4", "ignore"),
        ("hf_fp8_block", "modules_to_not_convert"),
        ("quark_mxfp4", "exclude"),
    ],
)
def test_ignoring_gate_leaves_gate_proj_its_scale(name, key, tmp_path):
    folder, weight = copy_of(name, tmp_path), "model.layers.0.mlp.gate_proj.weight"
    edit_settings(folder, lambda settings: settings[key].extend(["gate", "mlp.gate", "model.layers.0.mlp.gate"]))
    assert_same_parts(nc.load(folder, "cpu").get_parameter(weight), nc.load_tensors(CHECKPOINTS / name)[weight])


def spoil(scale):
    if scale.element_size() == 1:
        scale.view(torch.uint8).view(-1)[-1] = 0xFF
    else:
        scale.view(-1)[-1] = torch.nan


@pytest.mark.parametrize("name", QUANTIZED)
def test_every_kind_of_scale_is_checked(name):
    folder = CHECKPOINTS / name
    stored, (config, settings) = load_file(folder / "model.safetensors"), dialects.read_config(folder)
    kinds = {key.rpartition(".")[2]: key for key in sorted(stored) if "scale" in key}

    def refused(culprit, change):
        tensors = {key: tensor.clone() for key, tensor in stored.items()}
        change(tensors)
        with pytest.raises(nc.CheckpointError, match=culprit):
            dialects.interpret(folder, config, settings, tensors)

    assert kinds
    for kind, key in kinds.items():
        refused(key, lambda tensors, key=key: spoil(tensors[key]))
        if kind not in ("k_scale", "v_scale", "output_scale"):  # these are optional, and of any shape
            refused(key, lambda tensors, key=key: tensors.pop(key))
            refused(key, lambda t, key=key: t.update({key: torch.cat([torch.atleast_1d(t[key])] * 2)}))
            refused(f"stray.{kind}", lambda t, key=key, kind=kind: t.update({f"stray.{kind}": t[key]}))


@pytest.mark.filterwarnings("ignore:.*(are dropped|unknown quantization settings)")
@pytest.mark.parametrize("name", QUANTIZED)
def test_any_damage_to_the_settings_is_refused_or_harmless(name):
    folder, rng = CHECKPOINTS / name, random.Random(name)
    stored, clean = load_file(folder / "model.safetensors"), packed(nc.load_tensors(folder))
    key = min(clean)
    for _ in range(40):
        config, settings = dialects.read_config(folder)
        holder, step = settings, rng.choice(list(settings))
        while isinstance(holder[step], dict) and holder[step] and rng.random() < 0.8:
            holder, step = holder[step], rng.choice(list(holder[step]))
        holder[step] = rng.choice([None, 3, "x", [], {}, [[]], {"a": 1}, ["re:("], True, [64, 64]])
        try:
            contents = dialects.interpret(folder, config, settings, dict(stored))
        except nc.CheckpointError:
            continue
        assert_equal(contents.tensors[key].dequantize(), clean[key].dequantize())


def shouted(value):
    if isinstance(value, dict):
        return {key: each if key == "targets" else shouted(each) for key, each in value.items()}
    return value.swapcase() if isinstance(value, str) else value


@pytest.mark.parametrize("name", QUANTIZED)
def test_settings_in_another_case_as_windows_saves_them(name, tmp_path):
    folder = copy_of(name, tmp_path)
    edit_settings(folder, lambda settings: settings.update(shouted(settings)))
    text = json.dumps(json.loads((folder / "config.json").read_text()), indent=2)
    (folder / "config.json").write_text(text, "utf-8-sig", newline="\r\n")
    ours, clean = dialects.read(folder), dialects.read(CHECKPOINTS / name)
    assert (ours.recipes, ours.kv_scales) == (clean.recipes, clean.kv_scales)
    for key, weight in clean.packed.items():
        assert_same_parts(ours.tensors[key], weight)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ct_nvfp4", {"quant_method": "awq"}, "'awq', an integer scheme"),
        ("ct_fp8_dynamic", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse weights"),
        ("modelopt_nvfp4", {"quant_algo": "NVFP4_SVD"}, "quant_algo 'NVFP4_SVD'"),
        ("modelopt_nvfp4", {"group_size": 32}, "group_size 32"),
        ("hf_fp8_block_ragged", {"weight_block_size": [96, 128]}, "weight_block_size"),
        ("quark_mxfp4", {"global_quant_config": {"weight": {"dtype": "int4", "qscheme": "per_group"}}}, "int4"),
    ],
)
def test_schemes_we_refuse(name, change, message, tmp_path):
    folder = copy_of(name, tmp_path)
    edit_settings(folder, lambda settings: settings.update(change))
    with pytest.raises(nc.CheckpointError, match=message):
        nc.load_tensors(folder)


def test_modelopt_with_only_its_own_settings_file(tmp_path):
    folder = copy_of("modelopt_nvfp4", tmp_path)
    edit_config(folder, lambda config: config.pop("quantization_config"))
    assert_equal(logits(nc.load(folder)), logits(nc.load(CHECKPOINTS / "modelopt_nvfp4")))


def test_an_index_that_promises_more_than_its_shards_hold(tmp_path):
    save_file({"a": torch.ones(1)}, tmp_path / "one.safetensors")
    index = {"weight_map": dict.fromkeys("ab", "one.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(nc.CheckpointError, match=r"b is missing from .*one\.safetensors"):
        nc.load_tensors(tmp_path)


def quark(weight, inputs=None):
    return {"quant_method": "quark", "global_quant_config": {"weight": weight, "input_tensors": inputs}}


def as_fp8(q):
    return q.codes.view(torch.float8_e4m3fn)


QUARK_NVFP4 = [
    {"dtype": "fp4", "qscheme": "per_group", "group_size": 16, "is_dynamic": True},
    {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False},
]
HALF = torch.tensor(0.5)


@pytest.mark.parametrize(
    ("format", "settings", "parts", "recipe"),
    [
        (
            "fp8_e4m3:row",
            {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
            lambda q: {"weight": as_fp8(q), "weight_scale": q.scales[:, 0]},
            ("fp8_e4m3:row", None),
        ),
        (
            "fp8_e4m3:128x128",
            {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
            lambda q: {"weight": as_fp8(q), "weight_scale": q.scales.view(2, 1, 3, 1)},
            None,
        ),
        (
            "mxfp8",
            {
                "quant_method": "modelopt",
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"a": {"quant_algo": "MXFP8"}},
            },
            lambda q: {"weight": as_fp8(q), "weight_scale": q.scales.view(torch.uint8)},
            ("mxfp8", None),
        ),
        (
            "fp8_e4m3",
            {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"},
            lambda q: {"weight": as_fp8(q), "weight_scale_inv": q.scales, "activation_scale": HALF},
            ("fp8_e4m3:tensor", HALF),
        ),
        (
            "fp8_e4m3",
            {"quant_method": "fp8", "activation_scheme": "static"},
            lambda q: {"weight": as_fp8(q), "weight_scale": q.scales, "input_scale": HALF},
            ("fp8_e4m3:tensor", HALF),
        ),
        (
            "mxfp4",
            {"quant_method": "fp8", "weight_block_size": [128, 128], "expert_dtype": "fp4"},
            lambda q: {"weight": q.codes.view(torch.int8), "weight_scale_inv": q.scales},
            ("fp8_e4m3:1x128", None),
        ),
        (
            "fp8_e4m3:row",
            quark({"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0}),
            lambda q: {"weight": as_fp8(q), "weight_scale": q.scales[:, 0]},
            None,
        ),
        (
            "mxfp6_e3m2",
            quark({"dtype": "fp6_e3m2", "qscheme": "per_group", "group_size": 32}),
            lambda q: {"weight": q.codes, "weight_scale": q.scales.view(torch.uint8)},
            None,
        ),
        (
            "nvfp4",
            quark(QUARK_NVFP4, QUARK_NVFP4),
            lambda q: {
                "weight": q.codes,
                "weight_scale": q.scales,
                "weight_scale_2": q.global_scale,
                "input_scale_2": HALF,
            },
            ("nvfp4", HALF),
        ),
    ],
)
def test_schemes_without_a_golden_file(format, settings, parts, recipe, tmp_path):
    q = nc.quantize(randn(256, 384), format)
    save_file({f"a.{name}": part.contiguous() for name, part in parts(q).items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    contents = dialects.read(tmp_path)
    assert list(contents.tensors) == ["a.weight"]
    assert_same_parts(contents.tensors["a.weight"], q)
    assert contents.recipes.get("a.weight") == (recipe and Recipe(*recipe))


def comfy_model(device="cpu"):
    blocks = [nn.ModuleDict({"linear": nn.Linear(k, n, bias=False, device=device)}) for k, n in ((64, 48), (48, 32))]
    return nn.ModuleDict({"blocks": nn.ModuleList(blocks)})


@pytest.mark.parametrize("name", ["fp8", "fp8_legacy", "nvfp4"])
def test_comfyui_files(name, device):
    expected, tensors = load_file(COMFY / "expected.st"), nc.load_tensors(COMFY / f"{name}.safetensors")
    assert tensors.keys() == packed(tensors).keys() == comfy_model().state_dict().keys()
    for key, weight in tensors.items():
        # comfy-kitchen dequantizes in bf16, so it rounds up to three times.
        torch.testing.assert_close(weight.dequantize(), expected[f"{name.split('_')[0]}/{key}"], rtol=2**-6, atol=0)
    for source, home in ((tensors, device), (COMFY / f"{name}.safetensors", "meta")):
        layer = nc.load_into(comfy_model(home), source, None).to(device).blocks[1].linear
        x, weight = randn(3, 48, dtype=torch.float32, device=device), tensors["blocks.1.linear.weight"]
        assert_same_parts(layer.weight, weight)
        assert relative_error(layer(x), x.cpu() @ weight.dequantize(torch.float32).T) < 1e-5


@pytest.mark.parametrize(("format", "block"), [("nvfp4", 16), ("mxfp8", 32)])
def test_comfyui_padding_bias_and_input_factors(format, block, tmp_path):
    w, bias, factors, x = (randn(*shape, dtype=torch.float32) for shape in ((21, 41), (21,), (41,), (3, 41)))
    q = nc.quantize(nn.functional.pad(w, (0, -41 % block, 0, -21 % block)), format)
    tensors = {
        "0.weight_scale": nc.swizzle_scales(q.scales).view(128, -1),
        "0.bias": bias,
        "0.pre_quant_scale": factors,
    }
    if format == "nvfp4":
        tensors |= {"0.weight": q.codes % 16 * 16 + q.codes // 16, "0.weight_scale_2": q.global_scale}
    else:
        tensors["0.weight"] = as_fp8(q)
    metadata = {"_quantization_metadata": json.dumps({"layers": {"0": {"format": format}}})}
    save_file(tensors, path := tmp_path / "one.safetensors", metadata)
    model = nc.load_into(nc.load_into(nn.Sequential(nn.Linear(41, 21)), path), path)  # twice changes nothing
    assert relative_error(model(x), (x * factors) @ q.dequantize()[:21, :41].T + bias) < 1e-5
    with pytest.raises(nc.CheckpointError, match=r"0\.weight has shape"):
        nc.load_into(nn.Sequential(nn.Linear(40, 21)), path)


def test_load_into_checks_names_before_it_changes_anything():
    model, tensors = comfy_model(), nc.load_tensors(COMFY / "fp8.safetensors")
    with pytest.raises(nc.CheckpointError, match="the model has no extra"):
        nc.load_into(model, tensors | {"extra": torch.ones(1)})
    del tensors["blocks.1.linear.weight"]
    with pytest.raises(nc.CheckpointError, match=r"lacks blocks\.1\.linear\.weight"):
        nc.load_into(model, tensors)
    assert not packed(model.state_dict())
    assert packed(nc.load_into(model, tensors, strict=False).state_dict()).keys() == tensors.keys()


def test_a_lone_file_is_not_guessed_at(tmp_path):
    """ModelOpt's NVFP4 has ComfyUI's names and other bytes."""
    path = (CHECKPOINTS / "modelopt_nvfp4" / "model.safetensors").read_bytes()
    (tmp_path / "lone.safetensors").write_bytes(path)
    with pytest.raises(nc.CheckpointError, match="checkpoint's scheme"):
        nc.load_tensors(tmp_path / "lone.safetensors")
    assert len(packed(nc.load_tensors(CHECKPOINTS / "modelopt_nvfp4" / "model.safetensors"))) == 14
