"""Whichever path an architecture takes, it must generate what it did before.

`make test-architectures` runs the sweep's models that generate, and every other causal or vision-language
model of transformers that can be built small.
"""

import copy
import os
import re
import warnings

import model_sweep
import pytest
import torch
from generation_helpers import (
    assert_generates_alike,
    assert_same_output,
    build,
    generated,
    like_a_gpu,
    on_the_fast_path,
    plan_of,
    prompt,
)
from helpers import ROOT, relative_error
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as WITH_IMAGES

import narrowcast as nc

FAST = ["gemma3", "gemma4_unified", "gpt2", "gpt_neox", "granitemoe", "llama4_text", "olmo2", "phi3"]
FAST += ["deepseek_v3", "falcon_h1", "qwen3_5"]
ORDINARY = ["bloom", "mamba2", "moshi", "paligemma", "recurrent_gemma", "t5"]
ALL = os.environ.get("ALL_ARCHITECTURES") == "1"
GENERATING_KINDS = ("Dense", "Mixture of experts", "Hybrid and state-space", "Vision and language", "Encoder-decoder")
EVERY = sorted({*CAUSAL, *WITH_IMAGES, *(name for kind in GENERATING_KINDS for name in model_sweep.KINDS[kind][1])})
# Besides the sweep's own sizes. The window is shorter than the prompts.
SMALLER = {"sliding_window": 5, "vocab_size_per_layer_input": 80, "global_head_dim": 32}


def documented():
    """The manual's model types, by their path."""
    (block,) = re.findall(r"```text\n(Fused .*?)```", (ROOT / "docs" / "generation.md").read_text("utf-8"), re.S)
    return {path: names.split() for path, names in re.findall(r"^(\S+(?: fused)?)  +(.*(?:\n .*)*)", block, re.M)}


def assert_either_path_continues(ordinary, fast, call, ours, theirs):
    ids = torch.cat([ours.sequences, call["input_ids"][:, -2:]], 1)
    mask = torch.nn.functional.pad(call["attention_mask"], (0, ids.shape[1] - call["input_ids"].shape[1]), value=1)
    more = call | {"input_ids": ids, "attention_mask": mask, "max_new_tokens": 2}
    expected = generated(ordinary, **more, past_key_values=copy.deepcopy(theirs.past_key_values))
    for model, earlier in ((fast, theirs), (ordinary, ours)):
        actual = generated(model, **more, past_key_values=earlier.past_key_values)
        assert relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-4


@pytest.mark.usefixtures("drafts_are_free")
@pytest.mark.parametrize("model_type", EVERY if ALL else FAST + ORDINARY)
def test_it_generates_what_it_did_before(model_type, device, monkeypatch):
    like_a_gpu(monkeypatch)
    monkeypatch.setattr(model_sweep, "SMALL", model_sweep.SMALL | SMALLER)
    calls = [each | {"eos_token_id": None} for each in (prompt(19, device=device), prompt(8, 3, device=device))]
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
            assert_same_output(actual := generated(fast, **call), wanted)
    reasons = [str(each.message) for each in said if "ordinary path" in str(each.message)]
    if not reasons:
        with on_the_fast_path():
            assert_either_path_continues(ordinary, fast, call, actual, wanted)
    fused = {} if reasons else dict(plan_of(fast).fused)
    print(model_type, reasons[0] if reasons else f"fast; {plan_of(fast).why_no_graph or fused}")
    if device.type == "cpu":  # a GPU joins only larger layers
        path = "Ordinary" if reasons else "Fused" if "norms" in fused else "Partly fused" if fused else "Not fused"
        assert model_type in documented()[path]
    if model_type in FAST + ORDINARY:
        assert len(reasons) == (model_type in ORDINARY)


def test_a_model_that_leaves_generating_to_its_text_model(monkeypatch):
    monkeypatch.setattr(model_sweep, "SMALL", model_sweep.SMALL | {"num_query_tokens": 4, "encoder_hidden_size": 64})
    ordinary, image = build("blip-2"), torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    fast = nc.optimize(copy.deepcopy(ordinary))
    assert_generates_alike(ordinary, fast, pixel_values=image, eos_token_id=None)
    assert fast.language_model._fast_path._snapshot is not None


@pytest.mark.parametrize("model_type", model_sweep.KINDS["Vision and language"][1] if ALL else ["gemma3", "qwen3_vl"])
def test_after_a_prompt_with_an_image_the_answer_takes_the_fast_path(model_type, device, monkeypatch):
    like_a_gpu(monkeypatch)
    ordinary = build(model_type).to(device)
    inputs = {name: each.to(device) for name, each in model_sweep.inputs(ordinary).items()}
    if model_type == "gemma3":
        inputs["token_type_ids"] = (inputs["input_ids"] == ordinary.config.image_token_id).long()
    assert_generates_alike(ordinary, nc.optimize(copy.deepcopy(ordinary)), **inputs, eos_token_id=None)
