"""Layers that do not hold keys and values for the whole text."""

import pytest
import torch
import transformers
from generation_helpers import (
    assert_generates_alike,
    generated,
    like_a_gpu,
    on_the_fast_path,
    pair,
    prompt,
)
from helpers import relative_error

from narrowcast.integrations.transformers.generation.optimize import fast_path_of


@pytest.fixture
def small_buffers(monkeypatch):
    like_a_gpu(monkeypatch)


def pages(model):
    """By window."""
    return {window: pool.size for window, pool in fast_path_of(model).idle.cache.pools.items()}


def going_on(result, first, **more):
    ids = torch.cat([result.sequences, first["input_ids"][:, -2:]], 1)
    mask = torch.nn.functional.pad(first["attention_mask"], (0, ids.shape[1] - first["input_ids"].shape[1]), value=1)
    return {"input_ids": ids, "attention_mask": mask, **more}


@pytest.mark.usefixtures("small_buffers")
def test_a_layer_with_a_window_holds_little_more_than_that(device):
    ordinary, fast = pair("gpt_oss", device)
    first = prompt(37, 2, device=device)
    ours, theirs = assert_generates_alike(ordinary, fast, **first, max_new_tokens=90)
    assert pages(fast) == {4: 5, None: 14}
    for actual, expected in zip(ours.past_key_values.layers, theirs.past_key_values.layers, strict=True):
        assert (actual.get_seq_length(), actual.keys.shape) == (expected.get_seq_length(), expected.keys.shape)

    more = going_on(ours, first, max_new_tokens=16)
    with on_the_fast_path():
        actual = generated(fast, **more, past_key_values=ours.past_key_values)
    expected = generated(ordinary, **more, past_key_values=theirs.past_key_values)
    assert relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-4
    assert relative_error(actual.past_key_values.layers[0].keys, expected.past_key_values.layers[0].keys) < 1e-4


@pytest.mark.usefixtures("small_buffers")
@pytest.mark.parametrize("kv_cache", [None, "nvfp4"])
def test_a_callers_cache_that_keeps_every_token_gets_them_all(kv_cache, device):
    fast, inputs = pair("mistral", device, kv_cache)[1], prompt(30, 9, device=device) | {"max_new_tokens": 64}
    with on_the_fast_path():
        trimmed = fast.generate(**inputs)
        assert pages(fast) == {5: 5}
        whole = fast.generate(**inputs, past_key_values=(cache := transformers.DynamicCache()))
    assert (whole.tolist(), cache.layers[0].keys.shape[2]) == (trimmed.tolist(), 93)


@pytest.mark.usefixtures("small_buffers")
@pytest.mark.parametrize("lengths", [(5, 2), (14, 3)])
def test_llama_4_attends_within_chunks_that_begin_after_the_padding(lengths, device):
    sizes = {"attention_chunk_size": 6, "floor_scale": 4, "intermediate_size_mlp": 64, "num_local_experts": 2}
    models = pair("llama4_text", device, no_rope_layers=[1, 0], **sizes)
    assert_generates_alike(*models, **prompt(*lengths, device=device), max_new_tokens=16)
