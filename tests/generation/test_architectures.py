"""Other architectures than the fused families: whichever path one takes, it must generate what it did before.

`make test-architectures` runs every causal language model of transformers that can be built small.
"""

import copy
import os
import warnings

import pytest
import torch
from generation_helpers import assert_same_output, generated, prompt
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import narrowcast as nc
from narrowcast.generation import session
from narrowcast.generation.optimize import engine_of

FAST = ["gemma3", "gemma4_unified", "gpt2", "gpt_neox", "granite", "llama4_text", "olmo2", "phi3", "starcoder2"]
ORDINARY = ["bloom", "mamba2", "diffllama", "moshi"]
SWEEP = os.environ.get("ALL_ARCHITECTURES") == "1"
MOST_PARAMETERS = 3e7

SIZES = {
    64: "hidden_size n_embd d_model embed_dim intermediate_size ffn_dim n_inner decoder_ffn_dim word_embed_proj_dim "
    "intermediate_size_mlp shared_intermediate_size ffn_hidden_size vocab_size vocab_size_per_layer_input "
    "shared_expert_intermediate_size dense_intermediate_size",
    32: "moe_intermediate_size kv_lora_rank q_lora_rank expert_ffn_hidden_size image_size attention_chunk_size",
    16: "head_dim v_head_dim kv_channels hidden_size_per_layer_input global_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim num_heads state_size chunk_size",
    5: "sliding_window",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_attention_heads n_head n_heads "
    "decoder_attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts",
    2: "num_experts_per_tok num_kv_shared_layers",
    1: "n_group topk_group n_groups first_k_dense_replace",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}


def shrunk(config):
    settings = {name: size for name, size in SIZE_OF.items() if isinstance(vars(config).get(name), int)}
    if settings.get("num_key_value_heads") and "kv_lora_rank" not in settings:
        settings["num_key_value_heads"] = 2
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    if vars(config).get("head_dim", 0) is None:
        settings["head_dim"] = 16
    if not vars(config).get("num_kv_shared_layers"):
        settings.pop("num_kv_shared_layers", None)
    if kinds := sorted(set(vars(config).get("layer_types") or ()), reverse=True):
        settings["layer_types"] = (kinds * 4)[:4]
    for name in config.sub_configs:
        if getattr(config, name) is not None:
            inner = getattr(config, name)
            settings[name] = {"model_type": inner.model_type} | shrunk(inner)
    return settings | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "is_decoder": True}


def build(model_type):
    config = AutoConfig.for_model(model_type, **shrunk(AutoConfig.for_model(model_type)))
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(config).num_parameters()
    assert size < MOST_PARAMETERS, f"{size} parameters"
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():  # large enough for attention to matter
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.1)
    return model


@pytest.mark.parametrize("model_type", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if SWEEP else FAST + ORDINARY)
def test_it_generates_what_it_did_before(model_type, device, monkeypatch):
    monkeypatch.setattr(session, "_CHUNK_TOKENS", 6)
    calls = [each | {"eos_token_id": None} for each in (prompt(9, device=device), prompt(8, 3, device=device))]
    try:
        ordinary = build(model_type).to(device)
        expected = [generated(ordinary, **each) for each in calls]
        assert all(each.logits[-1].isfinite().all() for each in expected)
    except Exception as error:
        if model_type in FAST + ORDINARY:
            raise
        pytest.skip(f"transformers cannot run it at these sizes: {error!r:.100}")
    fast = nc.optimize(copy.deepcopy(ordinary))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for call, wanted in zip(calls, expected, strict=True):
            assert_same_output(generated(fast, **call), wanted)
    reasons = [str(each.message) for each in said if "ordinary path" in str(each.message)]
    print(model_type, reasons[0] if reasons else f"fast; {engine_of(fast).plan(fast).why_no_graph or 'graph'}")
    if model_type in FAST + ORDINARY:
        assert len(reasons) == (model_type in ORDINARY)
