import copy
import re
import runpy
import sys

import peft
import pytest
import torch
from adapter_helpers import MIXTURES, values, with_adapter, with_expert_adapters
from checkpoint_helpers import CHECKPOINTS, dense_twin, logits, packed, tiny
from helpers import ROOT, TOLERANCE, assert_equal, randn, relative_error
from torch import nn

import narrowcast as nc

EXAMPLE = str(ROOT / "examples" / "lora.py")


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


TOKENS = torch.arange(9)[None]


@pytest.mark.parametrize("name", MIXTURES)
def test_adapters_on_experts_equal_those_on_dense_experts(name, device):
    base, tokens = nc.load(CHECKPOINTS / name, device, torch.float32, None), TOKENS.to(device)
    theirs, ours = with_expert_adapters(dense_twin(base)), with_expert_adapters(base)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        actual = ours(tokens, labels=tokens)
    stacks = {weight.numel() for weight in packed(ours.state_dict()).values() if weight.ndim == 3}
    assert all(each.dtype == torch.uint8 for each in saved if each.ndim == 3 and each.numel() in stacks)
    expected = theirs(tokens, labels=tokens)
    assert relative_error(actual.logits, expected.logits) < TOLERANCE[torch.float32]
    gradients = (
        torch.autograd.grad(output.loss, [p for p in model.parameters() if p.requires_grad])
        for model, output in ((ours, actual), (theirs, expected))
    )
    for found, wanted in zip(*gradients, strict=True):
        assert relative_error(found, wanted) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("name", MIXTURES)
def test_adapted_experts_run_twice_before_one_backward_pass(name):
    model = with_expert_adapters(nc.load(CHECKPOINTS / name, "cpu", torch.float32))
    factors = [each for each in model.parameters() if each.requires_grad]
    once = torch.autograd.grad(model(TOKENS, labels=TOKENS).loss, factors)
    twice = torch.autograd.grad(sum(model(TOKENS, labels=TOKENS).loss for _ in range(2)), factors)
    torch.testing.assert_close(twice, [2 * each for each in once])


def test_adapters_on_experts_compile_and_need_no_stand_in(fresh_dynamo):
    model = with_expert_adapters(nc.load(CHECKPOINTS / MIXTURES[0], "cpu", torch.float32, None))
    block, x = model.get_base_model().model.layers[0].mlp.experts, randn(5, model.config.hidden_size).float()
    routing = torch.arange(10).view(5, 2) % 2, torch.rand(5, 2)

    def results(module):
        out = module(x, *routing)
        return out, *torch.autograd.grad(
            out.square().sum(), [each for each in module.parameters() if each.requires_grad]
        )

    expected, bare = results(block), copy.deepcopy(block)
    for wrapper in (bare, bare.base_layer):
        del wrapper._activate_lora
    is_one_graph = torch.__version__ >= "2.13"  # 2.11 cannot trace the deleting of an attribute
    for found in map(results, (bare, torch.compile(block, fullgraph=is_one_graph, backend="aot_eager"))):
        assert max(map(relative_error, found, expected)) < 1e-5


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


@pytest.mark.filterwarnings("ignore:PiSSA", "ignore:OLoRA")
@pytest.mark.parametrize(("kind", "start"), [("llama", "pissa"), ("gpt2", "pissa_niter_2"), ("llama", "olora")])
def test_pissa_and_olora_start_from_the_packed_weights(kind, start, tmp_path):
    def base():
        return nc.quantize_model(tiny(kind), "nvfp4")

    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=start, fan_in_fan_out=kind == "gpt2")
    model, twin = (peft.get_peft_model(each, copy.deepcopy(config)) for each in (base(), dense_twin(base())))
    assert relative_error(logits(model), logits(base())) < TOLERANCE[torch.float32]
    for each in (model, twin):
        optimizer = torch.optim.SGD([weight for weight in each.parameters() if weight.requires_grad], 0.05)
        each(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    assert relative_error(logits(model), logits(base())) > 1e-3
    if "niter" not in start:  # which is random
        assert relative_error(logits(model), logits(twin)) < 1e-4
    with model.disable_adapter():
        assert_equal(logits(model), logits(base()))
    model.save_pretrained(tmp_path / "ours")
    assert_equal(logits(peft.PeftModel.from_pretrained(base(), tmp_path / "ours")), logits(model))
    trained = logits(model)
    assert relative_error(logits(nc.merge_lora(model, dense=True)[0]), trained) < TOLERANCE[torch.float32]

    twin.save_pretrained(tmp_path / "theirs")
    with pytest.raises(nc.UnsupportedError, match="started from dense weights"):
        peft.PeftModel.from_pretrained(base(), tmp_path / "theirs")
    model = base()
    with pytest.raises(nc.UnsupportedError, match="started from dense weights"):
        model.load_adapter(str(tmp_path / "theirs"))
