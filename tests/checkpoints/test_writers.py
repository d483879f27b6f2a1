"""Files that torchao, AutoRound and ModelOpt wrote themselves, and files in which two writers' work is mixed."""

import itertools
import json
import shutil
import warnings

import pytest
import torch
from checkpoint_helpers import (
    LAYER,
    copy_of,
    edit_config,
    edit_settings,
    edit_tensors,
    logits,
    packed,
    tiny,
    write_checkpoint,
)
from helpers import GOLDEN, assert_equal, assert_same_parts, randn, relative_error
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import narrowcast as nc
from narrowcast.checkpoints import dialects, rotations, shards
from narrowcast.checkpoints.contents import Contents
from narrowcast.checkpoints.dialects.auto_round_rotations import look_rotated, look_trained
from narrowcast.checkpoints.writing import Encoder, ModelFacts, dialect_to_write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
WRITTEN = GOLDEN / "writers"
NAMES = sorted(path.parent.name for path in WRITTEN.glob("*/expected.st"))
NORM = "model.layers.0.input_layernorm.weight"
GPT_OSS_MATRICES = [
    ("gate_proj", "gate_up_proj", slice(0, None, 2)),
    ("up_proj", "gate_up_proj", slice(1, None, 2)),
    ("down_proj", "down_proj", slice(None)),
]
HALF = torch.tensor(0.5)
INPLACE_ROTATION = {"hadamard_type": "hadamard", "block_size": 32, "backend": "inplace"}


def edit_header(folder, change):
    (path,) = folder.glob("*.safetensors")
    with safe_open(path, "pt") as file:
        metadata, tensors = file.metadata(), {name: each.clone() for name, each in file.get_tensors().items()}
    change(metadata, tensors)
    save_file(tensors, path, metadata)


@pytest.mark.parametrize("name", NAMES)
def test_we_read_the_values_that_the_writer_reads(name):
    expected, weights = load_file(WRITTEN / name / "expected.st"), packed(nc.load_tensors(WRITTEN / name))
    assert weights.keys() == expected.keys()
    for key, weight in weights.items():
        # They round to bf16, some of them twice.
        torch.testing.assert_close(weight.dequantize()[..., ::16, :], expected[key], rtol=2**-6, atol=0)
    assert dialects.read(WRITTEN / name, headers_only=True).packed.keys() == expected.keys()


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith(("auto_round", "torchao_model"))])
def test_their_models_run_packed_and_can_be_saved(name, tmp_path):
    model = nc.load(WRITTEN / name, "cpu", torch.float32, activations=None)
    assert isinstance(model.get_submodule(LAYER).weight, nc.QTensor)
    nc.save(model, tmp_path)
    assert_equal(logits(nc.load(tmp_path, "cpu", torch.float32)), logits(model))
    assert relative_error(logits(model), logits(nc.dequantize_model(model))) < 1e-5


def test_autorounds_rotation_gives_back_the_model_that_it_was_made_from():
    rotated, plain = (
        nc.load(WRITTEN / f"auto_round_{name}", "cpu", torch.float32) for name in ("rotated", "fp8_tensor")
    )
    # Two roundings to e4m3, of about 0.03 each. Without the rotation the error is over 1.
    for name, weight in nc.dequantize_model(rotated).named_parameters():
        assert relative_error(weight, nc.dequantize_model(plain).get_parameter(name)) < 0.06


def gpt_oss_by_expert(folder, format):
    """As AutoRound writes it, and the dense model of the same values. The second layer's experts stay dense."""
    model = tiny("gpt_oss", num_local_experts=3, num_experts_per_tok=2, num_hidden_layers=2)
    files = {key: each for key, each in model.state_dict().items() if ".experts." not in key}
    for at, expert in itertools.product(range(2), range(3)):
        experts = model.model.layers[at].mlp.experts.requires_grad_(False)
        for name, stack, rows in GPT_OSS_MATRICES:
            weight, bias = getattr(experts, stack)[expert].T[rows], getattr(experts, f"{stack}_bias")[expert][rows]
            layer = f"model.layers.{at}.mlp.experts.{expert}.{name}"
            files |= {f"{layer}.weight": weight if at else nc.quantize(weight, format), f"{layer}.bias": bias}
            weight.copy_(weight if at else files[f"{layer}.weight"].dequantize())
    folder.mkdir()
    encoder = Encoder(dialect_to_write("compressed-tensors"))
    with warnings.catch_warnings(action="ignore"):  # of what vLLM alone would make of it
        shards.write(folder, encoder, Contents({}, config=model.config.to_dict()), files.items(), ModelFacts())
    return model


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_e4m3:tensor", "fp8_e4m3:128x128"])
def test_gpt_oss_with_three_linear_layers_an_expert(format, tmp_path):
    dense = gpt_oss_by_expert(folder := tmp_path / "by expert", format)
    model = nc.load(folder, "cpu", torch.float32)
    assert isinstance(model.model.layers[0].mlp.experts.gate_up_proj, nc.QTensor)
    assert relative_error(logits(model), logits(dense)) < 1e-5
    assert len(dialects.read(folder, headers_only=True).packed) == 2
    edit_tensors(folder, lambda tensors: tensors.pop("model.layers.1.mlp.experts.1.up_proj.weight"))
    with pytest.raises(nc.CheckpointError, match=r"experts\.1\.up_proj\.weight"):
        nc.load(folder)


def like_trained(seed):
    """Its columns differ in size, as little as in the most even layer of SmolLM2."""
    return randn(256, 1024, dtype=torch.float32, seed=seed) * (0.05 * randn(1024, seed=seed + 1).float()).exp()


def exported_by_autoround(folder, layer, weight, format, others=None):
    """Its llm_compressor exports are compressed-tensors' own but for the provider."""
    model = torch.nn.ModuleDict({"mlp": torch.nn.ModuleDict({layer: torch.nn.Linear(1024, 256, bias=False)})})
    model.mlp[layer].weight.data = weight
    nc.save(nc.quantize_model(model, format), folder)
    edit_settings(folder, lambda settings: settings.update(provider="auto-round"))
    edit_tensors(folder, lambda tensors: tensors.update(others or {}))
    return folder


@pytest.mark.parametrize(("format", "size"), [("mxfp8", 32), ("mxfp4", 32), ("nvfp4", 16), ("nvfp4", 128)])
def test_a_rotation_that_autoround_leaves_out_of_its_config_is_found(format, size, tmp_path):
    rotated = rotations.rotate(like_trained(0), rotations.sylvester(size))
    with pytest.raises(nc.CheckpointError, match=r"mlp\.down_proj\.weight .* mixed by a Hadamard rotation"):
        nc.load_tensors(exported_by_autoround(tmp_path / "at run time", "down_proj", rotated, format))
    folder = exported_by_autoround(tmp_path / "after a norm", "q_proj", rotated, format, {NORM: randn(1024)})
    with pytest.raises(nc.CheckpointError, match=r"mlp\.q_proj\.weight .* mixed by a Hadamard rotation"):
        nc.load_tensors(folder)


@pytest.mark.parametrize("seed", range(3))
def test_weights_that_were_never_rotated_do_not_look_so(seed):
    gaussian = randn(256, 1024, dtype=torch.float32, seed=seed)
    for weight in (like_trained(seed), gaussian, gaussian.abs(), gaussian[:8, :32], gaussian * 0, gaussian * 0 + 1):
        assert not look_rotated([nc.quantize(weight, "mxfp4")])
    assert not any(look_trained([nc.quantize(gaussian[:, :width], "mxfp4")]) for width in (32, 64, 1024))


def test_autorounds_export_of_fp8_blocks_is_known_by_its_repeated_groups(tmp_path):
    rotated = rotations.rotate(like_trained(0), rotations.sylvester(32))
    folder = exported_by_autoround(tmp_path, "down_proj", rotated, "fp8_e4m3:128x128")
    edit_settings(folder, lambda settings: settings.pop("provider"))
    assert packed(nc.load_tensors(folder))
    edit_settings(folder, lambda settings: settings["config_groups"].update(again=settings["config_groups"]["group_0"]))
    with pytest.raises(nc.CheckpointError, match="mixed by a Hadamard rotation"):
        nc.load_tensors(folder)


def test_a_random_rotation_of_a_trained_model_is_known_by_its_folded_norms(tmp_path):
    untrained = randn(256, 1024, dtype=torch.float32)
    trained = untrained * (0.2 * randn(256, 1, seed=1).float()).exp()
    for name, weight, gains in [("untrained", untrained, torch.ones(1024)), ("plain", trained, randn(1024))]:
        assert packed(nc.load_tensors(exported_by_autoround(tmp_path / name, "q_proj", weight, "mxfp8", {NORM: gains})))
    folder = exported_by_autoround(tmp_path / "folded", "q_proj", trained, "mxfp8", {NORM: torch.ones(1024)})
    with pytest.raises(nc.CheckpointError, match="norms are folded"):
        nc.load_tensors(folder)


@pytest.mark.parametrize(
    ("left", "are_norms_folded", "opens"),
    [
        (["R2_head"], False, False),  # "quarot"
        (["R2_head"], True, False),
        (["R1", "R2_head"], False, False),  # a random or learnt R1 as the model runs
        (["R1", "R2_head", "R4_had_K"], True, False),
        (["R1", "R2_head", "R3_head"], True, True),
    ],
)
def test_spinquant_is_known_by_the_tensors_that_it_leaves(left, are_norms_folded, opens, tmp_path):
    others = {f"spinquant_{name}": torch.eye(32) for name in left}
    others[NORM] = torch.ones(1024) if are_norms_folded else randn(1024)
    folder = exported_by_autoround(tmp_path, "q_proj", randn(256, 1024), "mxfp8", others)
    if opens:
        assert packed(nc.load_tensors(folder))
    else:
        with pytest.raises(nc.CheckpointError, match="SpinQuant has rotated"):
            nc.load_tensors(folder)


def test_autorounds_inplace_rotation_is_known_by_its_folded_norms(tmp_path):
    settings = json.loads((WRITTEN / "auto_round_rotated/config.json").read_text())["quantization_config"]
    weight = nc.quantize(rotations.rotate(like_trained(0), rotations.sylvester(32)), "mxfp8")
    tensors = {f"{LAYER}.weight": weight.codes.view(torch.float8_e4m3fn)}
    tensors[f"{LAYER}.weight_scale"] = weight.scales.view(torch.uint8)
    usual = nc.load_tensors(write_checkpoint(tmp_path / "usual", tensors | {NORM: randn(1024)}, settings))
    assert f"{LAYER}.input_rotation" in usual
    with pytest.raises(nc.CheckpointError, match="inplace_hadamard"):
        nc.load_tensors(write_checkpoint(tmp_path / "inplace", tensors | {NORM: torch.ones(1024)}, settings))


@pytest.mark.parametrize(
    ("name", "layer", "format", "scale"),
    [
        ("auto_round_fp8_static", LAYER, "fp8_e4m3:tensor", lambda stored: stored[f"{LAYER}.input_scale"]),
        ("auto_round_fp8_block", LAYER, "fp8_e4m3:1x128", None),
        ("auto_round_mx", LAYER, "mxfp4", None),
        ("auto_round_mx", "model.layers.0.mlp.down_proj", "mxfp8", None),
        ("auto_round_nvfp4", LAYER, "nvfp4", lambda stored: 1 / stored[f"{LAYER}.input_global_scale"]),
        ("torchao_layers", "tensor", "fp8_e4m3:tensor", None),
        ("torchao_layers", "row", "fp8_e4m3:row", None),
        ("torchao_layers", "mxfp8", "mxfp8", None),
        ("torchao_layers", "nvfp4_swizzled", "nvfp4", lambda stored: torch.tensor(0.01)),
    ],
)
def test_their_recipes(name, layer, format, scale):
    recipe = dialects.read(WRITTEN / name).recipes[f"{layer}.weight"]
    assert recipe.format == format
    assert recipe.scale == (scale and scale(load_file(WRITTEN / name / "model.safetensors")).item())


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("auto_round_mx", {"data_type": "int"}, "4-bit int, an integer scheme"),
        ("auto_round_mx", {"data_type": "mx_int"}, "an integer scheme"),  # its tensors look like MXFP4's
        ("auto_round_mx", {"extra_config": {LAYER: {"data_type": "int"}}}, "an integer scheme"),
        ("auto_round_nvfp4", {"data_type": "nvfp4_v2"}, "as nvfp4_v2"),  # with e5m3 scales
        ("auto_round_mx", {"rotation_config": {"hadamard_type": "hadamard"}}, "rotation_config"),
        ("auto_round_mx", {"spinquant_config": {"r1": True, "online_r1_rotation": True}}, "online_r1_rotation"),
        ("auto_round_mx", {"rotation_config": INPLACE_ROTATION}, "inplace"),
        ("auto_round_mx", {"spinquant_config": {"r4": True}}, "has r4"),
        ("torchao_model", {"quant_type": {"default": {"_type": "Int4WeightOnlyConfig"}}}, "an integer scheme"),
    ],
)
def test_their_other_schemes_are_refused(name, change, message, tmp_path):
    folder = shutil.copytree(WRITTEN / name, tmp_path / name)
    edit_settings(folder, lambda settings: settings.update(change))
    with pytest.raises(nc.CheckpointError, match=message):
        nc.load_tensors(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, tensors: header.pop("mxfp8.weight"), r"does not describe mxfp8\._weight_qdata"),
        (lambda header, tensors: header.clear(), "_weight_"),
        (lambda header, tensors: tensors.pop("nvfp4_swizzled._weight_per_tensor_scale"), "per_tensor_scale is missing"),
        (lambda header, tensors: tensors.update({"row._weight_zero_point": HALF}), "_weight_zero_point belongs to no"),
        (lambda header, tensors: tensors.update({"block._weight_scale": torch.ones(1, 128)}), "only FP8 by tensor"),
        (lambda header, tensors: tensors.update({"row._weight_scale": torch.ones(1, 1)}), "only FP8 by tensor"),
    ],
)
def test_a_damaged_torchao_file_is_refused(change, message, tmp_path):
    folder = shutil.copytree(WRITTEN / "torchao_layers", tmp_path / "copy")
    edit_header(folder, change)
    with pytest.raises(nc.CheckpointError, match=message):
        nc.load_tensors(folder)


@pytest.mark.parametrize("name", ["modelopt_nvfp4_marked", "modelopt_nvfp4_swizzled", "modelopt_fp8_marked"])
def test_a_modelopt_image_model_reads_the_same_alone_and_after_a_conversion(name, cli, tmp_path):
    expected = packed(nc.load_tensors(WRITTEN / name))
    lone = shutil.copy(WRITTEN / name / "diffusion_pytorch_model.safetensors", tmp_path / "lone.safetensors")
    assert cli("convert", lone, tmp_path / "again", "--dialect", "modelopt").code == 0
    assert cli("convert", lone, tmp_path / "comfy.safetensors").code == 0
    for source in (lone, tmp_path / "again", tmp_path / "comfy.safetensors"):
        for key, weight in packed(nc.load_tensors(source)).items():
            assert_same_parts(weight, expected[key])


def image_export(folder, q, scales, header=("quantization_config", "_quantization_metadata")):
    settings = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}
    write_checkpoint(folder, {}, settings)
    entries = {"quantization_config": settings, "_quantization_metadata": {"layers": {"a": {"format": "nvfp4"}}}}
    tensors = {"a.weight": q.codes, "a.weight_scale": scales, "a.weight_scale_2": q.global_scale}
    save_file(tensors, folder / "model.safetensors", {key: json.dumps(entries[key]) for key in header})
    return folder


@pytest.mark.parametrize("is_swizzled", [False, True])
def test_an_order_of_scales_that_no_shape_shows_must_be_stated(is_swizzled, tmp_path):
    q = nc.quantize(randn(256, 128), "nvfp4")
    folder = image_export(tmp_path, q, nc.swizzle_scales(q.scales).view(256, 8) if is_swizzled else q.scales)
    with pytest.raises(nc.CheckpointError, match="may or may not be swizzled"):
        nc.load_tensors(folder)
    edit_settings(folder, lambda settings: settings.update(swizzled_scales=is_swizzled))
    assert_same_parts(nc.load_tensors(folder)["a.weight"], q)
    edit_config(folder, lambda config: config.update(quantization_config={"swizzled_scales": is_swizzled}))
    assert_same_parts(nc.load_tensors(folder)["a.weight"], q)


@pytest.mark.parametrize("is_swizzled", [False, True])
def test_scales_padded_to_16_columns(is_swizzled, tmp_path):
    q = nc.quantize(randn(48, 64), "nvfp4")
    scales = torch.nn.functional.pad(q.scales.view(torch.uint8), (0, 12)).view(torch.float8_e4m3fn)
    folder = image_export(tmp_path, q, nc.swizzle_scales(scales).view(128, 16) if is_swizzled else scales)
    assert_same_parts(nc.load_tensors(folder)["a.weight"], q)


def test_marks_of_both_comfyui_and_modelopt_leave_the_nibbles_open(tmp_path):
    q = nc.quantize(randn(128, 64), "nvfp4")
    with pytest.raises(nc.CheckpointError, match="both as ComfyUI's and as ModelOpt's"):
        nc.load_tensors(image_export(tmp_path, q, q.scales, ["_quantization_metadata"]))


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"experts": {"quant_algo": "NVFP4", "group_size": 16}}}


@pytest.mark.parametrize("spelling", ["scale", "weight_scale_inv"])
@pytest.mark.parametrize(
    ("settings", "apart"),
    [
        (FP8 | MIXED | {"moe_quant_algo": "NVFP4", "ignore": ["attn"]}, None),  # NVIDIA's DeepSeek V4
        (FP8 | {"moe_quant_algo": "NVFP4"}, None),
        (FP8, MIXED),
        (MIXED | {"quant_method": "modelopt"}, None),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, None),
    ],
)
def test_nvfp4_beside_the_fp8_of_the_model_that_was_requantized(settings, apart, spelling, tmp_path):
    four, eight = nc.quantize(randn(8, 64), "nvfp4"), nc.quantize(randn(256, 128), "fp8:128x128")
    parts = {
        "weight": four.codes,
        "weight_scale": four.scales,
        "weight_scale_2": four.global_scale,
        "input_scale": HALF,
    }
    tensors = {f"experts.0.w1.{part}": tensor for part, tensor in parts.items()}
    tensors |= {"attn.weight": eight.codes.view(torch.float8_e4m3fn), f"attn.{spelling}": eight.scales}
    write_checkpoint(tmp_path, tensors, settings, expert_dtype="fp4")
    if apart:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": apart}))
    contents = dialects.read(tmp_path)
    assert_same_parts(contents.tensors["experts.0.w1.weight"], four)
    assert_same_parts(contents.tensors["attn.weight"], eight)
    assert {name: each.format for name, each in contents.recipes.items()} == {
        "experts.0.w1.weight": "nvfp4",
        "attn.weight": "fp8_e4m3:1x128",
    }


@pytest.mark.parametrize("name", ["ct_nvfp4", "ct_fp8_dynamic", "ct_mxfp8", "modelopt_fp8_kv", "quark_mxfp4"])
def test_a_head_that_any_writer_left_in_block_fp8(name, tmp_path):
    folder, q = copy_of(name, tmp_path), nc.quantize(randn(256, 256), "fp8:128x128")
    left = {"mtp.weight": q.codes.view(torch.float8_e4m3fn), "mtp.weight_scale_inv": q.scales}
    edit_tensors(folder, lambda tensors: tensors.update(left))
    assert_same_parts(nc.load_tensors(folder)["mtp.weight"], q)


def test_an_fp8_layer_under_modelopts_label_for_nvfp4(tmp_path):
    folder, q = copy_of("modelopt_nvfp4", tmp_path), nc.quantize(randn(8, 32), "fp8")
    layer = {"a.weight": q.codes.view(torch.float8_e4m3fn), "a.weight_scale": q.scales, "a.input_scale": HALF}
    edit_tensors(folder, lambda tensors: tensors.update(layer))
    contents = dialects.read(folder)
    assert_same_parts(contents.tensors["a.weight"], q)
    assert contents.recipes["a.weight"].format == "fp8_e4m3:tensor"


FOLDED = [{"targets": ["Linear"], "location": side, "inverse": False} for side in ("weight_input", "weight_output")]


@pytest.mark.parametrize(
    ("name", "folded"),
    [
        ("ct_nvfp4", {"transform_config": {"config_groups": {"R1": {"type": "hadamard", "apply": FOLDED}}}}),
        ("ct_mxfp4", {"spinquant_config": {"r1": True, "r2": True, "online_r1_rotation": False, "rotation_size": 32}}),
        ("quark_mxfp4", {"algo_config": [{"name": "rotation", "r1": False, "r2": True, "online_r1_rotation": True}]}),
    ],
)
def test_a_rotation_that_is_folded_into_the_weights_needs_nothing(name, folded, tmp_path):
    folder = copy_of(name, tmp_path)
    expected = nc.load_tensors(folder)[f"{LAYER}.weight"]
    edit_settings(folder, lambda settings: settings.update(folded))
    assert_same_parts(nc.load_tensors(folder)[f"{LAYER}.weight"], expected)
