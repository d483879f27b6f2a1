"""The gated delta rule and Mamba 2 run on our ops, where those compute what the model does."""

import copy
import weakref

import generation_helpers
import model_sweep
import pytest
import torch
from generation_helpers import assert_generates_alike, build, generated, graphs_of, like_a_gpu, plan_of, prompt
from helpers import relative_error
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import narrowcast as nc
from narrowcast.integrations.transformers.generation import mixers
from narrowcast.models import patches
from narrowcast.ops import recurrent
from narrowcast.targets import TARGETS

FALCON = model_sweep.MAMBA2 | {"mamba_d_ssm": 128, "mamba_n_groups": 2, "ssm_in_multiplier": 0.5}
FALCON |= {"ssm_multipliers": [0.5, 1.5, 0.7, 1.2, 0.9]}
NEMOTRON = {"layers_block_type": ["mamba", "mlp", "attention", "mamba"], "mamba_num_heads": 4, "n_groups": 2}
DENSE = model_sweep.LINEAR_THEN_FULL | {"mlp_only_layers": [0, 1]}
CASES = {
    "qwen3_5": ("qwen3_5_text", model_sweep.LINEAR_THEN_FULL, 1),
    "qwen3_next": ("qwen3_next", DENSE | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}, 1),
    "nemotron_h": ("nemotron_h", NEMOTRON | {"time_step_min": 0.02}, 2),
    "granite": ("granitemoehybrid", model_sweep.MAMBA2 | {"layer_types": ["mamba", "attention"]}, 1),
    "falcon_h1": ("falcon_h1", FALCON, 2),
    "falcon_h1 with a norm": ("falcon_h1", FALCON | {"mamba_rms_norm": True, "mamba_norm_before_gate": False}, 2),
}


def hybrid(case, monkeypatch):
    model_type, settings, _ = CASES[case]
    monkeypatch.setitem(generation_helpers.SETTINGS, model_type, settings)
    return build(model_type)


@pytest.mark.parametrize("case", CASES)
def test_rows_of_any_lengths_share_padded_passes(case, device, monkeypatch):
    like_a_gpu(monkeypatch, budget=24)
    ordinary = hybrid(case, monkeypatch).to(device)
    fast = nc.optimize(copy.deepcopy(ordinary), speculate=False)
    lengths = (21,) if "norm" in case else (21, 2, 6)  # with that norm, transformers 5.17 fails on a batch
    assert_generates_alike(ordinary, fast, **prompt(*lengths, device=device), eos_token_id=None)
    assert (plan_of(fast).fused["mixers"], plan_of(fast).model.rows) == (CASES[case][2], "ragged")
    assert graphs_of(fast)


@pytest.mark.parametrize("case", ["qwen3_5", "nemotron_h"])
def test_in_bf16(case, device, monkeypatch):
    ordinary = hybrid(case, monkeypatch).to(device, torch.bfloat16)
    fast = nc.optimize(copy.deepcopy(ordinary))
    result = generated(fast, **prompt(40, device=device), eos_token_id=None, max_new_tokens=1)
    assert plan_of(fast).fused["mixers"] == CASES[case][2]
    with torch.no_grad():
        assert relative_error(result.logits[0], ordinary(result.sequences[:, :-1]).logits[:, -1]) < 0.03


def test_an_adapter_on_the_projections(device, monkeypatch):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["in_proj_qkv", "in_proj_a", "out_proj"], init_lora_weights=False)
    ordinary = peft.get_peft_model(hybrid("qwen3_5", monkeypatch).to(device), config).eval()
    fast = nc.optimize(copy.deepcopy(ordinary))
    assert_generates_alike(ordinary, fast, **prompt(7, 3, device=device), eos_token_id=None)
    assert plan_of(fast.get_base_model()).fused["mixers"] == 1


def without_l2norm(ordinary, monkeypatch):
    monkeypatch.setattr(qwen, "l2norm", lambda x, dim, eps: x)


def with_another_activation(ordinary, monkeypatch):
    ordinary.model.layers[0].linear_attn.activation = "gelu"


def with_another_gate(ordinary, monkeypatch):
    ordinary.model.layers[0].linear_attn.norm.activation = "relu"


@pytest.mark.parametrize("change", [without_l2norm, with_another_activation, with_another_gate])
def test_a_mixer_that_computes_something_else_is_left_as_it_is(change, monkeypatch):
    ordinary = hybrid("qwen3_5", monkeypatch)
    change(ordinary, monkeypatch)
    if change is with_another_gate and "activation" not in qwen.Qwen3_5RMSNormGated.forward.__code__.co_names:
        pytest.skip("this version's gate has no setting")
    fast = nc.optimize(copy.deepcopy(ordinary))
    assert_generates_alike(ordinary, fast, **prompt(7, 3), eos_token_id=None)
    assert (plan_of(fast).fused["mixers"], plan_of(fast).model.rows) == (0, "even")


def test_a_device_without_our_kernels_keeps_the_models_own_code(monkeypatch):
    monkeypatch.setattr(recurrent, "target_of", lambda device: TARGETS["cpu"].without(*TARGETS["cpu"].features))
    assert plan_of(nc.optimize(hybrid("qwen3_5", monkeypatch))).fused["mixers"] == 0


def test_a_text_goes_on_from_either_paths_states(device, monkeypatch):
    ordinary = hybrid("nemotron_h", monkeypatch).to(device)
    fast, settings = nc.optimize(copy.deepcopy(ordinary)), {"eos_token_id": None, "max_new_tokens": 3}
    ours, theirs = assert_generates_alike(ordinary, fast, **prompt(5, device=device), **settings)
    more = {"input_ids": torch.cat([ours.sequences, ours.sequences[:, :2]], 1), **settings}
    expected = generated(ordinary, **more, past_key_values=copy.deepcopy(theirs.past_key_values))
    for model, earlier in ((fast, theirs), (ordinary, ours)):
        actual = generated(model, **more, past_key_values=earlier.past_key_values)
        assert relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-4


def test_mixers_of_one_kind_are_confirmed_once(monkeypatch):
    confirmed, agrees = [], mixers._agrees
    monkeypatch.setattr(mixers, "_agrees", lambda *args: confirmed.append(args) or agrees(*args))
    assert plan_of(nc.optimize(hybrid("nemotron_h", monkeypatch))).fused["mixers"] == 2
    assert len(confirmed) == 1


def test_the_dry_run_keeps_nothing_that_a_mixer_makes(monkeypatch):
    """At Nemotron-H's size, that is gigabytes for each layer."""
    made, alive, segment_sum = [], [], nemotron.segment_sum

    def watched(x):
        alive.append(sum(each() is not None for each in made))
        made.append(weakref.ref((result := segment_sum(x)).untyped_storage()))
        return result

    monkeypatch.setattr(nemotron, "segment_sum", watched)
    monkeypatch.setattr(patches, "_KNOWN_PACKAGES", patches._KNOWN_PACKAGES | {__name__})  # as if transformers had it
    fast = nc.optimize(hybrid("nemotron_h", monkeypatch))
    generated(fast, **prompt(5))
    assert alive
    assert not any(alive)
