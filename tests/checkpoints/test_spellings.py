"""Files laid out as each writer's source lays them out. The values are known, so they are compared exactly."""

import json
import math

import pytest
import torch
from checkpoint_helpers import LAYER, copy_of, edit_settings, edit_tensors, settings_of, write_checkpoint
from helpers import assert_equal, assert_same_parts, randn, relative_error
from safetensors.torch import save_file
from torch import nn

import narrowcast as nc
from narrowcast.checkpoints import dialects, files
from narrowcast.checkpoints.contents import Recipe

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
BLOCKS, BY_128, ROWS, ONE = "fp8_e4m3:128x128", "fp8_e4m3:1x128", "fp8_e4m3:row", "fp8_e4m3:tensor"
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
HALF = torch.tensor(0.5)


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | more


def stored(q, scale="weight_scale", **more):
    codes = q.codes.view(torch.float8_e4m3fn) if "fp8" in q.format else q.codes
    scales = q.scales.view(torch.uint8) if q.format.startswith("mx") else q.scales
    return {"weight": codes, scale: scales} | ({"weight_scale_2": q.global_scale} if q.format == "nvfp4" else {}) | more


QUARK_BLOCKS = {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [128, 128]}}
MIXED = modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "FP8_BLOCK_SCALES"}})
SPELLINGS = {
    "MiniMax-M2": (BLOCKS, FP8 | {"fmt": "float8_e4m3fn"}, "weight_scale_inv", {}, (BY_128, None)),
    "MiniMax-M3": ("mxfp8", {"quant_method": "mxfp8"}, "weight_scale_inv", {}, ("mxfp8", None)),
    "DeepSeek-V4": (BLOCKS, FP8 | {"scale_fmt": "ue8m0"}, "scale", {}, (BY_128, None)),
    "Mistral": (BLOCKS, FP8, "qscale_weight", {}, (BY_128, None)),
    "FBGEMM": (
        ROWS,
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
        "weight_scale",
        {},
        (ROWS, None, 1200),
    ),
    "Quark": (BLOCKS, {"quant_method": "quark", "global_quant_config": QUARK_BLOCKS}, "weight_scale", {}, None),
    "MXFP4": ("mxfp4", modelopt("MXFP4", group_size=32), "weight_scale", {}, ("mxfp4", None)),
    "W4A16_MXFP4": ("mxfp4", modelopt("W4A16_MXFP4"), "weight_scale", {}, None),
    "W4A8_MXFP4_FP8": ("mxfp4", modelopt("W4A8_MXFP4_FP8"), "weight_scale", {"input_scale": HALF}, (ONE, HALF)),
    "W4A8_NVFP4_FP8": ("nvfp4", modelopt("W4A8_NVFP4_FP8"), "weight_scale", {"input_scale": HALF}, (ONE, HALF)),
    "FP8_BLOCK_SCALES": (BLOCKS, MIXED | {"quant_method": "modelopt_mixed"}, "weight_scale_inv", {}, (BY_128, None)),
    "weights-only NVFP4": ("nvfp4", modelopt("NVFP4", config_groups={"g": {"weights": {}}}), "weight_scale", {}, None),
}


@pytest.mark.parametrize(("format", "settings", "scale", "more", "recipe"), SPELLINGS.values(), ids=SPELLINGS)
def test_published_spellings(format, settings, scale, more, recipe, tmp_path):
    q = nc.quantize(randn(160, 256), format)
    tensors = {f"a.{part}": tensor for part, tensor in stored(q, scale, **more).items()}
    contents = dialects.read(write_checkpoint(tmp_path, tensors | {"norm.scale": HALF}, settings))
    assert contents.tensors.keys() == {"a.weight", "norm.scale"}
    assert_same_parts(contents.tensors["a.weight"], q)
    assert contents.recipes.get("a.weight") == (recipe and Recipe(*recipe))


def test_deepseek_v4_says_fp4_beside_the_settings(tmp_path):
    q = nc.quantize(randn(8, 64), "mxfp4")
    tensors = {"w1.weight": q.codes.view(torch.int8), "w1.scale": q.scales}
    assert_same_parts(nc.load_tensors(write_checkpoint(tmp_path, tensors, FP8, expert_dtype="fp4"))["w1.weight"], q)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu, torch.float32])
def test_blocks_of_32_by_32(dtype, tmp_path):
    codes, exponents = randn(40, 64).to(torch.float8_e4m3fn), torch.tensor([[120, 125], [127, 130]], dtype=torch.uint8)
    factors = 2.0 ** (exponents.float() - 127)
    tensors = {"a.weight": codes, "a.scale": factors if dtype == torch.float32 else exponents.view(dtype)}
    folder = write_checkpoint(tmp_path, tensors, FP8 | {"weight_block_size": [32, 32]})
    expected = codes.float() * factors.repeat_interleave(32, 0).repeat_interleave(32, 1)[:40]
    assert_equal(nc.load_tensors(folder)["a.weight"].dequantize(torch.float32), expected)
    edit_tensors(folder, lambda tensors: tensors.update({"a.scale": factors * 1.5}))
    with pytest.raises(nc.CheckpointError, match=r"a\.scale must hold powers of two"):
        nc.load_tensors(folder)


def test_mistrals_own_layout(tmp_path):
    q = nc.quantize(randn(8, 32), ONE)
    tensors = {f"wq.{part}": tensor for part, tensor in stored(q, "qscale_weight", qscale_act=HALF).items()}
    save_file(tensors, tmp_path / "consolidated.safetensors")
    (tmp_path / "params.json").write_text(json.dumps({"quantization": {"qformat_weight": "fp8_e4m3"}}))
    contents = dialects.read(tmp_path)
    assert_same_parts(contents.tensors["wq.weight"], q)
    assert contents.recipes == {"wq.weight": Recipe(ONE, HALF)}


STACKS = [
    (BLOCKS, FP8, "_scale_inv"),
    (ROWS, {"quant_method": "fbgemm_fp8"}, "_scale"),
    ("nvfp4", modelopt("W4A16_NVFP4"), "_weight_scale"),
]


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("hidden", "inner"), [(256, 128), (128, 128), (384, 128)])  # two have a square stack
@pytest.mark.parametrize(("format", "settings", "suffix"), STACKS)
def test_stacks_in_either_order(format, settings, suffix, hidden, inner, is_transposed, tmp_path):
    shapes = {"e.gate_up_proj": (2, 2 * inner, hidden), "e.down_proj": (2, hidden, inner)}
    weights, tensors = {name: nc.quantize(randn(*shape), format) for name, shape in shapes.items()}, {}
    for name, q in weights.items():
        codes, scales = (part.mT if is_transposed else part for part in list(stored(q).values())[:2])
        tensors |= {name: codes, name + suffix: scales}
        tensors |= {f"{name}_weight_scale_2": q.global_scale} if format == "nvfp4" else {}
    found = nc.load_tensors(write_checkpoint(tmp_path, tensors, settings))
    assert found.keys() == weights.keys()
    for name, q in weights.items():
        assert_equal(found[name].dequantize(), q.dequantize())


def test_an_attention_group_and_scales_by_head_survive_a_conversion(cli, tmp_path):
    folder, attention = copy_of("ct_fp8_dynamic", tmp_path), "model.layers.0.self_attn"
    inputs = {"num_bits": 8, "type": "float", "strategy": "attn_head"}
    group = {"targets": ["LlamaAttention"], "weights": None, "input_activations": inputs}
    scales = {f"{attention}.{part}_scale": torch.tensor([1.0, 2 + at]).view(2, 1, 1) for at, part in enumerate("qkv")}
    zeros = torch.zeros(2, 1, 1, dtype=torch.float8_e4m3fn)
    edit_settings(folder, lambda settings: settings["config_groups"].update(attention=group))
    edit_tensors(folder, lambda tensors: tensors.update(scales | {f"{attention}.q_zero_point": zeros}))
    assert cli("convert", folder, tmp_path / "out").code == 0
    assert settings_of(tmp_path / "out")["kv_cache_scheme"]["strategy"] == "attn_head"
    nc.save(nc.load(tmp_path / "out"), tmp_path / "saved")
    for name, scale in scales.items():
        assert_equal(nc.load_tensors(tmp_path / "saved")[name], scale.flatten())


def test_input_factors_are_applied_and_saved_or_refused(tmp_path):
    q, factors, x = nc.quantize(randn(16, 32), "nvfp4"), torch.rand(32) + 0.5, randn(3, 32, dtype=torch.float32)
    tensors = {f"0.{part}": tensor for part, tensor in stored(q, input_scale=HALF, pre_quant_scale=factors).items()}
    source = write_checkpoint(tmp_path / "awq", tensors, modelopt("NVFP4_AWQ", pre_quant_scale=True))
    model = nc.load_into(nn.Sequential(nn.Linear(32, 16, bias=False)), source)
    assert relative_error(model(x), (x * factors) @ q.dequantize(torch.float32).T) < 1e-5
    nc.save(model, tmp_path / "again", "modelopt")
    assert settings_of(tmp_path / "again")["quant_algo"] == "NVFP4_AWQ"
    assert_equal(nc.load_into(nn.Sequential(nn.Linear(32, 16, bias=False)), tmp_path / "again")(x), model(x))
    with pytest.raises(nc.UnsupportedError, match=r"no place for 0\.pre_quant_scale"):
        nc.save(model, tmp_path / "other")


def network():
    return nn.Sequential(nn.Linear(32, 48), nn.LayerNorm(48), nn.Linear(48, 8))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("scale", [None, "weight_scale", "scale_weight"])
def test_fp8_files_without_a_marker(scale, dtype, tmp_path):
    model, tensors, x = network(), {}, randn(3, 32, dtype=torch.float32)
    for name, weight in model.state_dict().items():
        tensors[name] = weight.to(dtype)
        weight.copy_(tensors[name].float())
        if scale and weight.ndim == 2:
            tensors[name.replace("weight", scale)] = HALF.clone()
            weight.mul_(HALF)
    save_file(tensors, path := tmp_path / "one.safetensors")
    loaded = nc.load_into(network(), path)
    assert isinstance(loaded[2].weight, nc.QTensor)
    assert relative_error(loaded(x), model(x)) < 1e-5


@pytest.mark.parametrize(
    ("name", "beside", "message"),
    [
        ("one", {"a.weight_scale": HALF}, r"b\.weight_scale is missing"),
        ("one", {"a.scale": HALF}, r"a\.scale lies beside"),
        ("one", {"a.weight_scale_inv": HALF}, r"a\.weight_scale_inv lies beside"),
        ("model-00001-of-00002", {}, "does not explain"),  # its scales may be in the other shard
    ],
)
def test_fp8_is_not_taken_for_a_plain_cast_if_it_may_have_scales(name, beside, message, tmp_path):
    tensors = {f"{layer}.weight": randn(8, 8).to(torch.float8_e4m3fn) for layer in "ab"}
    save_file(tensors | beside, tmp_path / f"{name}.safetensors")
    with pytest.raises(nc.CheckpointError, match=message):
        nc.load_tensors(tmp_path / f"{name}.safetensors")


def test_transformers_spelling_of_infinity(tmp_path):
    files.write_json(tmp_path / "config.json", {"limit": [0.0, math.inf]})
    assert json.loads((tmp_path / "config.json").read_text()) == {"limit": [0.0, {"__float__": "Infinity"}]}
    assert dialects.read_config(tmp_path)[0] == {"limit": [0.0, math.inf]}


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "message"),
    [
        ("quark_mxfp4", {}, {"a.input_rotation": torch.ones(2, 2, dtype=torch.int8)}, r"a\.input_rotation"),
        ("quark_mxfp4", {}, {"shared_input_rotation_2": torch.ones(2, 2)}, "shared_input_rotation_2"),
        ("quark_mxfp4", {"algo_config": [{"name": "rotation", "r4": True}]}, {}, "has r4"),
        ("ct_mxfp4", {}, {f"{LAYER}.weight_zero_point": torch.ones(1)}, "weight_zero_point is not zero"),
        ("hf_fp8_block", {"hadamard_size": 32}, {}, "hadamard_size"),
        ("modelopt_nvfp4", {"lora_rank": 32}, {}, "lora_rank"),
        ("ct_nvfp4", {"moe_sparsity_config": {"method": "prune"}}, {}, "moe_sparsity_config"),
    ],
)
def test_what_changes_a_layer_is_refused_by_name(name, settings, tensors, message, tmp_path):
    folder = copy_of(name, tmp_path)
    edit_settings(folder, lambda own: own.update(settings))
    edit_tensors(folder, lambda own: own.update(tensors))
    with pytest.raises(nc.CheckpointError, match=message):
        nc.load_tensors(folder)


def test_what_is_left_unused_is_named(tmp_path):
    folder = copy_of("modelopt_nvfp4", tmp_path)
    edit_settings(folder, lambda settings: settings.update(quant_algo="W4A16_NVFP4", novelty=1))
    with pytest.warns(UserWarning) as caught:
        nc.load_tensors(folder)
    assert "'novelty'" in str(caught[0].message)
    assert "input_scale and its like (14 in all) are dropped" in str(caught[1].message)


@pytest.mark.parametrize(("name", "format"), [("fp8", ONE), ("FP8:Row", ROWS)])
def test_fp8_means_e4m3(name, format):
    assert nc.quantize(randn(4, 32), name).format == format


def test_a_scale_rule_in_capitals():
    x = randn(8, 64)
    assert_same_parts(nc.quantize(x, "nvfp4", scale_rule="MSE"), nc.quantize(x, "nvfp4", scale_rule="mse"))
