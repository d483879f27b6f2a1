"""What a checkpoint has a layer do besides its matmul: rotations as the model runs, and a bound on inputs."""

import copy
import pickle

import pytest
import torch
from checkpoint_helpers import edit_settings, edit_tensors, logits, settings_of, tiny, write_checkpoint
from compressed_tensors.transform import TransformArgs, TransformConfig, TransformScheme, apply_transform_config
from compressed_tensors.transform.utils.hadamard import deterministic_hadamard_matrix
from helpers import GOLDEN, assert_equal, randn, relative_error
from torch import nn

import narrowcast as nc
from narrowcast.checkpoints import dialects

DOWN = "model.layers.0.mlp.down_proj"
SIDES = ("input", "output")
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FP8_ROWS = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}


def pair(targets, side, **more):
    """A rotation as the model runs, and the folded one that undoes it."""
    running, folded = {"targets": targets, "location": side}, {"targets": targets, "location": f"weight_{side}"}
    return [
        TransformArgs(**running, inverse=side == "output", **more),
        TransformArgs(**folded, inverse=side == "input", **more),
    ]


def rotated_by_the_peer(folder, groups, dense=("lm_head",)):
    """The logits that compressed-tensors' own hooks give with the weights that are written."""
    model = tiny("qwen2", intermediate_size=128, num_hidden_layers=2).requires_grad_(False)
    before, config = logits(model), TransformConfig(config_groups=groups)
    apply_transform_config(model, config)
    assert relative_error(logits(model), before) < 1e-4
    tensors = dict(model.state_dict())
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and not name.endswith(dense):
            q = nc.quantize(layer.weight.data, "fp8:row")
            tensors |= {f"{name}.weight": q.codes.view(torch.float8_e4m3fn), f"{name}.weight_scale": q.scales}
            layer.weight.data = q.dequantize()
    settings = {"quant_method": "compressed-tensors", "config_groups": {"a": FP8_ROWS}}
    settings["transform_config"] = config.model_dump(mode="json")
    write_checkpoint(folder, tensors, settings, **model.config.to_dict() | {"architectures": ["Qwen2ForCausalLM"]})
    return logits(model)


def spinquant(kind="hadamard", **more):
    return {"R4": TransformScheme(type=kind, apply=pair(["re:.*down_proj$"], "input"), **more)}


def quip(kind, size=16):
    return {
        name: TransformScheme(type=kind, head_dim=size, apply=pair(["Linear"], side, ignore=["lm_head"]))
        for name, side in {"v": "input", "u": "output"}.items()
    }


@pytest.mark.parametrize(
    "groups",
    [spinquant(head_dim=16), spinquant("random-hadamard"), quip("random-hadamard"), quip("random-hadamard", 32)],
)  # the last is not Sylvester's
def test_rotations_are_applied_saved_and_folded(groups, tmp_path, device):
    expected = rotated_by_the_peer(tmp_path / "theirs", groups, dense=("lm_head", "1.mlp.down_proj", "k_proj"))
    model = nc.load(tmp_path / "theirs", device, torch.float32)
    assert relative_error(logits(model), expected) < 1e-5
    assert all(buffer.is_contiguous() for buffer in model.buffers())
    nc.save(model, tmp_path / "ours")
    assert_equal(logits(nc.load(tmp_path / "ours", device, torch.float32)), logits(model))
    assert "transformers_misreads" in str(settings_of(tmp_path / "ours"))
    assert_equal(logits(pickle.loads(pickle.dumps(model))), logits(model))
    assert relative_error(logits(nc.optimize(copy.deepcopy(model))), expected) < 1e-5
    assert relative_error(logits(nc.dequantize_model(model)), expected) < 1e-5
    assert not any("rotation" in name for name in model.state_dict())


def test_the_peer_applies_the_rotations_that_we_write(cli, tmp_path):
    expected = rotated_by_the_peer(tmp_path / "theirs", quip("random-hadamard"))
    assert cli("convert", tmp_path / "theirs", tmp_path / "ours").code == 0
    assert cli("inspect", tmp_path / "ours").code == 0
    model = tiny("qwen2", intermediate_size=128, num_hidden_layers=2)
    apply_transform_config(model, TransformConfig(**settings_of(tmp_path / "ours")["transform_config"]))
    tensors, _ = dialects.files.read_file(tmp_path / "ours" / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_scale")]:
        tensors[name.removesuffix("_scale")] = tensors[name.removesuffix("_scale")].float() * tensors.pop(name)
    model.load_state_dict({name: each.float() for name, each in tensors.items()}, assign=True)
    assert relative_error(logits(model), expected) < 1e-5
    assert "no place for" in cli("convert", tmp_path / "theirs", tmp_path / "other", "--dialect", "modelopt").err


@pytest.mark.parametrize("kind", ["hadamard", "random-hadamard"])
def test_one_matrix_may_stand_for_its_equals(kind, tmp_path):
    expected = rotated_by_the_peer(tmp_path, spinquant(kind, head_dim=32))
    edit_tensors(tmp_path, lambda tensors: tensors.pop(f"{DOWN}.R4_input.weight"))
    assert relative_error(logits(nc.load(tmp_path, "cpu", torch.float32)), expected) < 1e-5


def without_matrices(tensors):
    for name in [name for name in tensors if "R4" in name]:
        del tensors[name]


@pytest.mark.parametrize(
    ("settings", "place", "change", "message"),
    [
        ({"type": "random-matrix"}, {}, None, "no Hadamard matrix"),
        ({"randomize": True}, {}, None, "permuted"),
        ({"head_dim": 24}, {}, None, "does not divide"),
        ({"head_dim": 32}, {}, None, "a 32 by 32 matrix, is missing"),
        ({}, {"location": "k_cache"}, None, "differs between 'q_attn' and 'k_cache'"),
        ({}, {"targets": [DOWN]}, None, "belongs to no layer"),
        ({}, {"targets": ["Linear"]}, without_matrices, "leaves open whether lm_head"),
        ({}, {}, without_matrices, "is missing"),
        ({}, {}, lambda tensors: tensors[f"{DOWN}.R4_input.weight"][3, 5].mul_(2), "only ones"),
    ],
)
def test_other_rotations_are_refused(settings, place, change, message, tmp_path):
    rotated_by_the_peer(tmp_path, spinquant("random-hadamard", head_dim=16))
    edit_settings(tmp_path, lambda own: own["transform_config"]["config_groups"]["R4"].update(settings))
    edit_settings(tmp_path, lambda own: own["transform_config"]["config_groups"]["R4"]["apply"][0].update(place))
    edit_tensors(tmp_path, change or (lambda tensors: None))
    with pytest.raises(nc.CheckpointError, match=message):
        nc.load_tensors(tmp_path)


def network():
    return nn.Sequential(nn.Linear(64, 16, bias=False))


@pytest.mark.parametrize("dialect", ["compressed-tensors", "modelopt"])
def test_fbgemms_bound_is_applied_and_kept(dialect, tmp_path):
    q, x = nc.quantize(randn(16, 64), "fp8:row"), randn(5, 64, dtype=torch.float32)
    x[0] *= 0.1  # this row stays below the bound
    tensors = {"0.weight": q.codes.view(torch.float8_e4m3fn), "0.weight_scale": q.scales}
    source = write_checkpoint(tmp_path / "theirs", tensors, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1.5})
    scales = x.abs().amax(1, keepdim=True).clamp(max=1.5) / 448
    rounded = (x / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales
    weight = q.dequantize(torch.float32)

    model, weights_only = nc.load_into(network(), source, "checkpoint"), nc.load_into(network(), source)
    assert relative_error(model(x), rounded @ weight.T) < 1e-5
    assert relative_error(weights_only(x), x @ weight.T) < 1e-5
    assert not model(x.index_fill(1, torch.tensor(0), torch.inf)).isfinite().any()
    nc.save(weights_only, tmp_path / "ours", dialect)
    assert settings_of(tmp_path / "ours")["activation_scale_ub"] == 1.5
    assert_equal(nc.load_into(network(), tmp_path / "ours", "checkpoint")(x), model(x))
    assert relative_error(nc.dequantize_model(model)(x), x @ weight.T) < 1e-5


def test_experts_keep_and_apply_a_bound(tmp_path):
    model = nc.quantize_model(tiny("mixtral", num_local_experts=3), "fp8:row", "fp8:row", skip=["lm_head", "self_attn"])
    nc.save(model, tmp_path / "a")
    edit_settings(tmp_path / "a", lambda settings: settings.update(activation_scale_ub=1e-6))
    bounded = nc.load(tmp_path / "a", "cpu", activations="checkpoint")
    experts = bounded.model.layers[0].mlp.experts
    assert experts(torch.ones(1, 64), torch.tensor([[0]]), torch.ones(1, 1)).abs().max() < 1e-9
    nc.save(bounded, tmp_path / "b")
    assert settings_of(tmp_path / "b")["activation_scale_ub"] == 1e-6


def test_torchaos_bound_is_each_layers_own():
    recipes = dialects.read(GOLDEN / "writers" / "torchao_layers").recipes
    assert (recipes["bounded.weight"].bound, recipes["row.weight"].bound) == (1200, None)


def with_rotated_experts(folder, sides):
    """A checkpoint, and a dense model that computes the same, with each rotation multiplied into its weight."""
    model = nc.quantize_model(tiny("qwen3_moe", **EXPERTS), "fp8:row", skip=["lm_head", "self_attn"])
    nc.save(model, folder)
    group = {
        "type": "hadamard",
        "head_dim": 16,
        "apply": [{"targets": [f"re:.*{at}$"], "location": side} for at, side in sides],
    }
    edit_settings(folder, lambda settings: settings.update(transform_config={"config_groups": {"r": group}}))
    experts = nc.dequantize_model(model).requires_grad_(False).model.layers[0].mlp.experts
    for at, side in sides:
        stack = experts.down_proj if at == "down_proj" else experts.gate_up_proj
        size = stack.shape[-1 if side == "input" else -2]
        matrix = torch.block_diag(*[deterministic_hadamard_matrix(16, torch.float32) / 4] * (size // 16))
        stack.copy_(stack @ matrix.T if side == "input" else matrix.T @ stack)
    return model


@pytest.mark.parametrize(
    "sides", [[("down_proj", "input")], [(at, side) for at in ("(gate|up)_proj", "down_proj") for side in SIDES]]
)
def test_experts_are_rotated_saved_and_folded(sides, tmp_path, device):
    dense = with_rotated_experts(tmp_path / "theirs", sides)
    expected, model = logits(dense), nc.load(tmp_path / "theirs", device, torch.float32)
    assert relative_error(logits(model), expected) < 1e-5
    nc.save(model, tmp_path / "ours")
    assert_equal(logits(nc.load(tmp_path / "ours", device, torch.float32)), logits(model))
    for source in (tmp_path / "ours", model.state_dict()):
        assert relative_error(logits(nc.load_into(tiny("qwen3_moe", 1, **EXPERTS), source)), expected) < 1e-5
    prompt, greedy = torch.tensor([[3, 14, 15]]), {"max_new_tokens": 4, "do_sample": False}
    tokens = nc.optimize(copy.deepcopy(model)).generate(prompt.to(device), **greedy)
    assert_equal(tokens.cpu(), dense.generate(prompt, **greedy))
    assert relative_error(logits(nc.dequantize_model(model)), expected) < 1e-5
    assert model.state_dict().keys() == dense.state_dict().keys()


def test_an_adapter_on_rotated_experts_sees_unrotated_rows(tmp_path):
    from peft import LoraConfig, get_peft_model

    dense, adapted = with_rotated_experts(tmp_path, [("down_proj", side) for side in SIDES]), []
    for model in (dense, nc.load(tmp_path, "cpu", torch.float32)):
        torch.manual_seed(0)
        config = LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
        adapted.append(get_peft_model(model, config))
    assert relative_error(logits(adapted[1]), logits(adapted[0])) < 1e-5
    with pytest.raises(nc.UnsupportedError, match="rotated"):
        nc.merge_lora(adapted[1])


def test_experts_that_are_rotated_differently_are_refused(tmp_path):
    with_rotated_experts(tmp_path, [("1.down_proj", "input")])
    with pytest.raises(nc.UnsupportedError, match="experts that all have the same"):
        nc.load(tmp_path, "cpu")


def test_a_rotation_of_both_queries_and_keys_cancels(tmp_path):
    places = [TransformArgs(targets=["re:.*self_attn$"], location=at) for at in ("q_attn", "k_cache")]
    expected = rotated_by_the_peer(tmp_path, {"R3": TransformScheme(type="random-hadamard", head_dim=16, apply=places)})
    assert relative_error(logits(nc.load(tmp_path, "cpu", torch.float32)), expected) < 1e-5

    attention = "model.layers.0.self_attn"
    edit_settings(tmp_path, lambda settings: settings.update(kv_cache_scheme={"type": "float", "num_bits": 8}))
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"{attention}.k_scale": torch.ones(1)}))
    with pytest.warns(UserWarning, match="for rotated keys"):
        assert not dialects.read(tmp_path).kv_scales
    edit_tensors(tmp_path, lambda tensors: tensors[f"{attention}.R3_k_cache.weight"][0].neg_())
    with pytest.raises(nc.CheckpointError, match="the same for queries and keys"):
        nc.load_tensors(tmp_path)
