import copy
import re
import runpy
import sys

import peft
import pytest
import torch
from checkpoint_helpers import CHECKPOINTS, dense_twin, logits, packed
from helpers import ROOT, TOLERANCE, assert_equal, assert_same_parts, randn, relative_error
from torch import nn

import narrowcast as nc

EXAMPLE = str(ROOT / "examples" / "lora.py")


def values(layer):
    return layer.weight.dequantize(torch.float32)


def with_adapter(format="nvfp4", size=0.05, device="cpu", bias=True, **config):
    """Two quantized layers and a dense one, each with a random adapter."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 48, bias), nn.Linear(48, 32), nn.Linear(32, 8)).to(device)
    nc.quantize_model(model, format, skip=["2"])
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules=["0", "1", "2"], **config))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data = randn(*parameter.shape, dtype=torch.float32, device=device) * size
    return model


def test_case_27_a_small_delta_works_while_separate_and_merging_reports_its_loss(device):
    base = nn.Sequential(nn.Linear(32, 16, bias=False, device=device))
    nn.init.ones_(base[0].weight)
    model = peft.get_peft_model(
        nc.quantize_model(base, "nvfp4"), peft.LoraConfig(r=1, lora_alpha=1, target_modules=["0"])
    )
    delta = torch.tensor([0.05, 0.0], device=device).repeat(16)
    base[0].lora_A["default"].weight.data.copy_(delta)
    base[0].lora_B["default"].weight.data.fill_(1)
    x = torch.eye(32, device=device)
    torch.testing.assert_close(model(x), (1 + delta)[:, None].expand(32, 16))

    for safe_merge in (False, True):
        with pytest.raises(nc.UnsupportedError, match="merge_lora"):
            model.merge_and_unload(safe_merge=safe_merge)
    torch.testing.assert_close(model(x), (1 + delta)[:, None].expand(32, 16))

    with pytest.warns(UserWarning, match="rounding error of 100%"):
        merged, report = nc.merge_lora(model)
    assert report.lost == report.layers["0"] == pytest.approx(1, rel=1e-4)
    assert (merged[0].weight.format, len(values(merged[0]).unique())) == ("nvfp4", 1)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "fp8_e4m3", "fp8_e4m3:128x128"])
def test_the_report_is_the_true_error(format, device):
    model = with_adapter(format, 1.0, device)
    layers = list(model.get_base_model())[:2]
    deltas = [layer.get_delta_weight("default").detach() for layer in layers]
    exact = [values(layer.base_layer) + delta for layer, delta in zip(layers, deltas, strict=True)]
    merged, report = nc.merge_lora(model)
    errors = [(values(merged[at]) - exact[at]).norm() for at in range(2)]
    assert report.layers == pytest.approx({str(at): float(errors[at] / deltas[at].norm()) for at in range(2)})
    assert report.lost == pytest.approx(float(torch.hypot(*errors) / torch.hypot(*(each.norm() for each in deltas))))
    assert 0 < report.lost < 0.15
    assert [type(layer).__name__ for layer in merged] == ["QuantizedLinear", "QuantizedLinear", "Linear"]


def test_a_dense_merge_keeps_the_outputs():
    model, x = with_adapter(lora_bias=True), randn(5, 64).float()
    expected = model(x)
    merged, report = nc.merge_lora(model, dense=True)
    assert relative_error(merged(x), expected) < TOLERANCE[torch.float32]
    assert report.lost < TOLERANCE[torch.float32]
    assert all(type(layer) is nn.Linear for layer in merged)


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
    model.get_base_model()[1].lora_B["default"].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="adapter of 1 holds inf or NaN"):
        nc.merge_lora(model)
    assert isinstance(model.get_base_model()[0], peft.tuners.lora.Linear)
    scaled = nc.quantize_model(nn.Sequential(nn.Linear(32, 32)), "nvfp4")
    with pytest.raises(nc.UnsupportedError, match="only plain LoRA"):
        nc.merge_lora(peft.get_peft_model(scaled, peft.IA3Config(target_modules=["0"], feedforward_modules=[])))


def test_gradients_equal_those_through_the_dequantized_model(device):
    model, x = with_adapter(device=device), randn(5, 64, device=device).float()
    twin = copy.deepcopy(model)
    for layer in list(twin.get_base_model())[:2]:
        dense = nn.Linear(layer.in_features, layer.out_features)
        dense.weight, dense.bias = nn.Parameter(values(layer.base_layer), False), layer.base_layer.bias
        layer.base_layer = dense
    ours, theirs = (
        torch.autograd.grad(each(x).square().sum(), [p for p in each.parameters() if p.requires_grad])
        for each in (model, twin)
    )
    assert len(ours) == 6
    for actual, expected in zip(ours, theirs, strict=True):
        assert relative_error(actual, expected) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("activations", [None, "checkpoint"])
@pytest.mark.parametrize("name", ["ct_nvfp4", "ct_nvfp4_qwen3moe"])
def test_a_quantized_checkpoint_trains_and_its_adapter_reloads(name, activations, device, tmp_path):
    def load():
        return nc.load(CHECKPOINTS / name, device=device, activations=activations)

    torch.manual_seed(0)
    model = peft.get_peft_model(load(), peft.LoraConfig(r=4, target_modules="all-linear"))
    model.gradient_checkpointing_enable()
    tokens = torch.arange(24, device=device)[None]
    optimizer = torch.optim.AdamW([each for each in model.train().parameters() if each.requires_grad], lr=1e-2)
    losses = []
    for _ in range(8):
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.9 * losses[0]
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    with torch.no_grad():
        assert_equal(peft.PeftModel.from_pretrained(load(), tmp_path)(tokens).logits, model.eval()(tokens).logits)


MIXTURES = ["ct_nvfp4_qwen3moe", "hf_fp8_ue8m0_qwen3moe", "gptoss_mxfp4"]
TOKENS = torch.arange(9)[None]


def with_expert_adapters(base, size=0.05, targets=("experts.gate_up_proj", "experts.down_proj")):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=[], target_parameters=list(targets))
    model = peft.get_peft_model(base, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.detach().normal_(std=size)
    return model


@pytest.mark.parametrize("name", MIXTURES)
def test_adapters_on_experts_equal_those_on_dense_experts(name, device):
    base, tokens = nc.load(CHECKPOINTS / name, device, torch.float32, None), TOKENS.to(device)
    theirs, ours = with_expert_adapters(dense_twin(base)), with_expert_adapters(base)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        actual = ours(tokens, labels=tokens)
    stacks = {weight.numel() for weight in packed(ours.state_dict()).values() if weight.ndim == 3}
    assert all(isinstance(each, nc.QTensor) for each in saved if each.ndim == 3 and each.numel() in stacks)
    expected = theirs(tokens, labels=tokens)
    assert relative_error(actual.logits, expected.logits) < TOLERANCE[torch.float32]
    gradients = (
        torch.autograd.grad(output.loss, [p for p in model.parameters() if p.requires_grad])
        for model, output in ((ours, actual), (theirs, expected))
    )
    for found, wanted in zip(*gradients, strict=True):
        assert relative_error(found, wanted) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.parametrize("targets", [["experts.down_proj"], ["experts.gate_up_proj", "experts.down_proj"]])
def test_adapters_on_experts_merge(name, targets, device, tmp_path):
    def adapted():
        return with_expert_adapters(nc.load(CHECKPOINTS / name, device, torch.float32, None), 1.0, targets)

    expected = logits(adapted())
    dense, _ = nc.merge_lora(adapted(), dense=True)
    assert relative_error(logits(dense), expected) < TOLERANCE[torch.float32]
    assert not packed(dense.model.layers[0].mlp.experts.state_dict())

    merged, report = nc.merge_lora(adapted())
    before = nc.load(CHECKPOINTS / name, device, torch.float32, None)
    assert len(report.layers) == len(targets) * len(before.model.layers)
    for key, lost in report.layers.items():
        exact, new, old = dense.get_parameter(key), merged.get_parameter(key), before.get_parameter(key)
        assert (new.format, new.block_dim) == (old.format, old.block_dim)
        assert lost == pytest.approx(float((new.dequantize() - exact).norm() / (old.dequantize() - exact).norm()), 1e-3)
    nc.save(merged, tmp_path, "gpt-oss" if "gptoss" in name else "compressed-tensors")
    assert relative_error(logits(nc.load(tmp_path, device, activations=None)), logits(merged)) < 1e-5


@pytest.mark.parametrize("name", MIXTURES)
def test_adapted_experts_run_twice_before_one_backward_pass(name):
    model = with_expert_adapters(nc.load(CHECKPOINTS / name, "cpu", torch.float32))
    factors = [each for each in model.parameters() if each.requires_grad]
    once = torch.autograd.grad(model(TOKENS, labels=TOKENS).loss, factors)
    twice = torch.autograd.grad(sum(model(TOKENS, labels=TOKENS).loss for _ in range(2)), factors)
    torch.testing.assert_close(twice, [2 * each for each in once])


def test_the_sum_that_peft_makes_is_never_expanded():
    weight, left, right = nc.quantize(randn(2, 8, 32), "nvfp4"), randn(2, 8, 1), randn(2, 1, 32)
    with pytest.raises(nc.UnsupportedError, match="dequantize"):
        torch.baddbmm(weight, left, right).sum()
    with pytest.raises(nc.UnsupportedError, match="dequantize"):
        torch.baddbmm(weight, left, right, beta=2)


def test_the_example_lowers_smollm2s_loss(monkeypatch, capsys, tmp_path):
    arguments = ["HuggingFaceTB/SmolLM2-135M-Instruct", str(tmp_path), "--steps=3", "--device=cpu"]
    monkeypatch.setattr(sys, "argv", [EXAMPLE, *arguments])
    runpy.run_path(EXAMPLE, run_name="__main__")
    out = capsys.readouterr().out
    first, *_, trained, merged = map(float, re.findall(r"loss ([\d.]+)", out))
    assert max(trained, merged) < 0.8 * first
    assert "same logits after reloading: True" in out
