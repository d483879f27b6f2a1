import copy

import peft
import pytest
import torch
from adapter_helpers import HELD_OUT, MIXTURES, SAMPLES, adapt, narrow_model, values, with_adapter, with_expert_adapters
from checkpoint_helpers import CHECKPOINTS, logits, packed, tiny
from helpers import TOLERANCE, assert_equal, assert_same_parts, randn, relative_error
from safetensors.torch import load_file
from torch import nn

import narrowcast as nc


def distance(merged, adapted, bare):
    return nc.evaluate(merged, HELD_OUT, adapted).kl / nc.evaluate(bare, HELD_OUT, adapted).kl


def test_case_27_a_small_delta_works_while_separate_and_a_merge_that_would_erase_it_is_refused(device):
    base = nn.Sequential(nn.Linear(32, 16, bias=False, device=device))
    nn.init.ones_(base[0].weight)
    model = peft.get_peft_model(
        nc.quantize_model(base, "nvfp4"), peft.LoraConfig(r=1, lora_alpha=1, target_modules=["0"])
    )
    delta = torch.tensor([0.02, 0.0], device=device).repeat(16)
    base[0].lora_A["default"].weight.data.copy_(delta)
    base[0].lora_B["default"].weight.data.fill_(1)
    x = torch.eye(32, device=device)
    with pytest.raises(nc.UnsupportedError, match=r"lose 100% .* samples, keep the adapter apart, merge with dense"):
        nc.merge_lora(model)
    torch.testing.assert_close(model(x), (1 + delta)[:, None].expand(32, 16))

    merged, report = nc.merge_lora(model, max_loss=2)
    assert report.lost == report.layers["0"] == report.distance == pytest.approx(1, rel=1e-4)
    assert (merged[0].weight.format, len(values(merged[0]).unique())) == ("nvfp4", 1)


@pytest.mark.parametrize(
    ("format", "size", "samples"),
    [("nvfp4", 0.02, SAMPLES), ("nvfp4", 0.02, None), ("mxfp4", 0.03, SAMPLES), ("fp8_e4m3:128x128", 0.005, SAMPLES)],
    ids=["nvfp4", "its own samples", "mxfp4", "fp8"],
)
def test_a_merge_keeps_an_adapter_that_plain_rounding_loses(format, size, samples, device):
    bare = nc.quantize_model(narrow_model(max_position_embeddings=32), format).to(device)
    adapted, seed = adapt(copy.deepcopy(bare), size), torch.get_rng_state()
    merged, report = nc.merge_lora(copy.deepcopy(adapted), samples)
    assert torch.equal(torch.get_rng_state(), seed)
    assert {each.format for each in packed(merged.state_dict()).values()} == {format}
    found = distance(merged, adapted, bare)
    assert found < 0.35
    assert report.distance == pytest.approx(found, rel=0.4)
    assert abs(report.lost) < 0.2
    assert len(report.layers) == 7
    assert max(report.layers.values()) < 0.7

    plain = copy.deepcopy(bare)
    plain.load_state_dict(nc.merge_lora(copy.deepcopy(adapted), dense=True)[0].state_dict())
    assert distance(plain, adapted, bare) > 2 * found


def test_rounded_activations_keep_their_scales_and_are_not_counted_as_loss():
    bare = nc.calibrate(narrow_model(), "nvfp4", SAMPLES, "nvfp4")
    merged, report = nc.merge_lora(adapt(copy.deepcopy(bare), 0.02), SAMPLES)
    assert report.distance < 0.35
    new, old = (each.model.layers[0].mlp.down_proj for each in (merged, bare))
    assert (new.activations, new.activation_scale) == ("nvfp4", old.activation_scale)


@pytest.mark.parametrize("size", [0.02, 0.3, 30], ids=["kept", "doubled", "chosen afresh"])
@pytest.mark.parametrize("fuse", [False, True])
def test_fused_layers_keep_one_global_scale(size, fuse, tmp_path):
    bare = nc.quantize_model(narrow_model(), "nvfp4", fuse=fuse)
    merged, _ = nc.merge_lora(adapt(bare, size, target_modules=["q_proj", "v_proj", "up_proj"]), SAMPLES)
    nc.save(merged, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for owner, layers in (("self_attn", ("q", "k", "v")), ("mlp", ("gate", "up"))):
        assert len({tensors[f"model.layers.0.{owner}.{each}_proj.weight_global_scale"].item() for each in layers}) == 1
    assert relative_error(logits(nc.load(tmp_path, "cpu")), logits(merged)) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "fp8_e4m3", "fp8_e4m3:row", "fp8_e4m3:128x128"])
def test_without_samples_the_report_is_of_the_weights(format, device):
    model = with_adapter(format, 0.5, device)
    layers = list(model.get_base_model())[:2]
    deltas = [layer.get_delta_weight("default").detach() for layer in layers]
    exact = [values(layer.base_layer) + delta for layer, delta in zip(layers, deltas, strict=True)]
    merged, report = nc.merge_lora(model)
    errors = [exact[at] - values(merged[at]) for at in range(2)]
    shares = {str(at): float((errors[at] * deltas[at]).sum() / deltas[at].square().sum()) for at in range(2)}
    assert report.layers == pytest.approx(shares, abs=1e-6)
    error, delta = (sum(each.square().sum() for each in tensors) for tensors in (errors, deltas))
    assert report.distance == pytest.approx(float(error / delta), rel=1e-3)
    assert report.distance < 0.03
    assert [type(layer).__name__ for layer in merged] == ["QuantizedLinear", "QuantizedLinear", "Linear"]


def test_the_report_prefers_the_merge_that_keeps_a_change_smaller_than_its_noise():
    torch.manual_seed(0)
    model = nc.quantize_model(nn.Sequential(nn.Linear(256, 256, bias=False, dtype=torch.bfloat16)), "nvfp4")
    model = adapt(model, 3e-4, target_modules=["0"])
    rounded, dense = (nc.merge_lora(copy.deepcopy(model), dense=each, max_loss=2)[1] for each in (False, True))
    assert rounded.lost > 0.9 > 0.5 > dense.lost


@pytest.mark.parametrize("config", [{"lora_bias": True}, {"use_dora": True}, {"use_rslora": True}])
def test_a_dense_merge_keeps_the_outputs(config):
    model, x = with_adapter(**config), randn(5, 64).float()
    expected = model(x)
    merged, report = nc.merge_lora(model, [{"input": x}], dense=True)
    assert relative_error(merged(x), expected) < TOLERANCE[torch.float32]
    assert abs(report.lost) < TOLERANCE[torch.float32]
    assert all(type(layer) is nn.Linear for layer in merged)


def test_a_checkpoints_input_factors_do_not_reach_the_adapter():
    model, x = with_adapter(), randn(5, 64).float()
    layer = model.get_base_model()[0].base_layer
    layer.register_buffer("pre_quant_scale", torch.linspace(0.5, 2, 64))
    layer.register_forward_pre_hook(lambda layer, args: args[0] * layer.pre_quant_scale)
    expected = model(x)
    assert relative_error(nc.merge_lora(model, dense=True)[0](x), expected) < TOLERANCE[torch.float32]


def test_an_untrained_adapter_changes_no_byte():
    model = with_adapter(size=0)
    before = model.get_base_model()[0].base_layer.weight.clone()
    merged, report = nc.merge_lora(model)
    assert_same_parts(merged[0].weight, before)
    assert report.lost == 0


@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_a_refused_merge_leaves_the_model_whole():
    with pytest.raises(TypeError, match="must be a PeftModel"):
        nc.merge_lora(nn.Linear(4, 4))
    with pytest.raises(nc.UnsupportedError, match="has a bias"):
        nc.merge_lora(with_adapter(bias=False, lora_bias=True))
    model = with_adapter()
    model.get_base_model()[2].lora_B["default"].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="adapter of 2 holds inf or NaN"):
        nc.merge_lora(model)
    assert isinstance(model.get_base_model()[0], peft.tuners.lora.Linear)
    scaled = nc.quantize_model(nn.Sequential(nn.Linear(32, 32)), "nvfp4")
    with pytest.raises(nc.UnsupportedError, match="only plain LoRA"):
        nc.merge_lora(peft.get_peft_model(scaled, peft.IA3Config(target_modules=["0"], feedforward_modules=[])))

    model = adapt(nc.quantize_model(tiny("llama"), "nvfp4", "mxfp8"), 1e-4)
    before, trainable = logits(model), [each.requires_grad for each in model.parameters()]
    with pytest.raises(nc.UnsupportedError, match="Give more samples"):
        nc.merge_lora(model, SAMPLES)
    assert_equal(logits(model), before)
    assert [each.requires_grad for each in model.parameters()] == trainable


@pytest.mark.parametrize("method", ["merge_and_unload", "merge_adapter"])
def test_pefts_own_merge_is_refused_before_it_touches_a_dense_layer(method):
    model = nc.quantize_model(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), "nvfp4", skip=["0"])
    model = copy.deepcopy(adapt(model, 0.1, target_modules=["0", "1"]))
    first = model.get_base_model()[0]
    before = first.weight.clone()
    with pytest.raises(nc.UnsupportedError, match="merge_lora"):
        getattr(model, method)()
    assert model.get_base_model()[0] is first
    assert_equal(first.weight, before)


def test_diffusers_own_merge_is_refused_before_it_rescales_an_adapter():
    from diffusers import FluxTransformer2DModel

    sizes = {"in_channels": 16, "attention_head_dim": 16, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    model = FluxTransformer2DModel(num_layers=1, num_single_layers=1, num_attention_heads=2, **sizes)
    nc.quantize_model(model, "nvfp4").add_adapter(peft.LoraConfig(r=4, lora_alpha=4, target_modules=["to_q"]))
    with pytest.raises(nc.UnsupportedError, match="merge_lora"):
        model.fuse_lora(lora_scale=0.5)
    assert {each.scaling["default"] for each in model.modules() if hasattr(each, "scaling")} == {1}
    nc.dequantize_model(nc.merge_lora(model)[0]).add_adapter(peft.LoraConfig(target_modules=["to_q"]))
    model.fuse_lora()
    assert model.transformer_blocks[0].attn.to_q.merged


@pytest.mark.parametrize("name", MIXTURES)
def test_adapters_on_experts_merge(name, device, tmp_path):
    targets = ["experts.down_proj"] + ["experts.gate_up_proj"] * ("fp8" not in name)
    bare = nc.load(CHECKPOINTS / name, device, torch.float32, None)
    adapted = with_expert_adapters(copy.deepcopy(bare), 0.3, targets)
    dense, _ = nc.merge_lora(copy.deepcopy(adapted), dense=True)
    assert relative_error(logits(dense), logits(adapted)) < TOLERANCE[torch.float32]
    assert not packed(dense.model.layers[0].mlp.experts.state_dict())

    merged, report = nc.merge_lora(copy.deepcopy(adapted), SAMPLES)
    assert distance(merged, adapted, bare) < 0.25
    assert len(report.layers) == len(targets) * len(bare.model.layers)
    for key in report.layers:
        new, old = merged.get_parameter(key), bare.get_parameter(key)
        assert (new.format, new.block_dim) == (old.format, old.block_dim)
    nc.save(merged, tmp_path, "gpt-oss" if "gptoss" in name else "compressed-tensors")
    assert relative_error(logits(nc.load(tmp_path, device, activations=None)), logits(merged)) < 1e-5


@pytest.mark.filterwarnings("error:too few samples")
def test_an_adapter_on_a_tied_quantized_head_sees_every_token_and_leaves_the_embedding(tmp_path):
    bare = nc.quantize_model(
        tiny("llama", tie_word_embeddings=True), None, formats={"lm_head": "nvfp4", "embed_tokens": "nvfp4"}
    )
    (model := copy.deepcopy(bare)).add_adapter(peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    merged, _ = nc.merge_lora(copy.deepcopy(model), SAMPLES)
    nc.save(merged, tmp_path)
    loaded = nc.load(tmp_path, "cpu")
    assert distance(loaded, model, bare) < 0.1
    assert_same_parts(loaded.model.embed_tokens.weight, bare.model.embed_tokens.weight)


@pytest.mark.filterwarnings("ignore:.*ordinary path")
def test_a_model_that_has_generated_on_the_fast_path_generates_with_its_merged_weights():
    def generated(model):
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        output = model.generate(HELD_OUT[:1, :8], **options)
        assert relative_error(torch.cat(output.logits), model(output.sequences).logits[0, 7:-1]) < 1e-4

    generated(model := nc.optimize(adapt(nc.quantize_model(tiny("llama"), "nvfp4"), 0.2)))
    generated(nc.merge_lora(model, SAMPLES)[0])
