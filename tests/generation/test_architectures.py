"""Other architectures than the fused families: whichever path one takes, it must generate what it did before.

`make test-architectures` runs the sweep's models that generate, and every other causal language model of
transformers that can be built small.
"""

import copy
import os
import warnings

import model_sweep
import pytest
import torch
import transformers
from generation_helpers import assert_same_output, generated, prompt
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import narrowcast as nc
from narrowcast.generation import session
from narrowcast.generation.optimize import engine_of

FAST = ["gemma3", "gemma4_unified", "gpt2", "gpt_neox", "granitemoe", "llama4_text", "olmo2", "phi3"]
ORDINARY = ["bloom", "mamba2", "deepseek_v3", "moshi", "t5"]
GENERATING_KINDS = ("Dense", "Mixture of experts", "Hybrid and state-space", "Vision and language", "Encoder-decoder")
EVERY = sorted(
    {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *(name for kind in GENERATING_KINDS for name in model_sweep.KINDS[kind][1])}
)
# Besides the sweep's own sizes. The window is shorter than the prompts.
SMALLER = {"sliding_window": 5, "vocab_size_per_layer_input": 80, "global_head_dim": 32}
MOST_PARAMETERS = 3e7


def build(model_type):
    auto, known = model_sweep.KINDS[model_sweep.KIND_OF.get(model_type, "Dense")]
    settings = model_sweep.small_settings(transformers.AutoConfig.for_model(model_type), known.get(model_type, {}))
    settings |= {"is_decoder": True} if auto == "AutoModelForCausalLM" else {}  # for BERT and its like
    config, auto = transformers.AutoConfig.for_model(model_type, **settings), getattr(transformers, auto)
    with torch.device("meta"):
        size = auto.from_config(config).num_parameters()
    assert size < MOST_PARAMETERS, f"{size} parameters"
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():  # large enough for attention to matter
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.1)
    return nc.quantize_model(model, "nvfp4")


@pytest.mark.parametrize("model_type", EVERY if os.environ.get("ALL_ARCHITECTURES") == "1" else FAST + ORDINARY)
def test_it_generates_what_it_did_before(model_type, device, monkeypatch):
    monkeypatch.setattr(session, "_CHUNK_TOKENS", 6)
    monkeypatch.setattr(model_sweep, "SMALL", model_sweep.SMALL | SMALLER)
    calls = [each | {"eos_token_id": None} for each in (prompt(9, device=device), prompt(8, 3, device=device))]
    try:
        ordinary = build(model_type).to(device)
        expected = [generated(ordinary, **each) for each in calls]
        assert all(each.logits[-1].isfinite().all() for each in expected)
    except Exception as error:
        if model_type in FAST + ORDINARY:
            raise
        pytest.skip(f"{model_type} does not run at these sizes: {error!r:.100}")
    fast = nc.optimize(copy.deepcopy(ordinary))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for call, wanted in zip(calls, expected, strict=True):
            assert_same_output(generated(fast, **call), wanted)
    reasons = [str(each.message) for each in said if "ordinary path" in str(each.message)]
    print(model_type, reasons[0] if reasons else f"fast; {engine_of(fast).plan(fast).why_no_graph or 'graph'}")
    if model_type in FAST + ORDINARY:
        assert len(reasons) == (model_type in ORDINARY)
