import copy

import pytest
import torch
import transformers
from checkpoint_helpers import CHECKPOINTS
from generation_helpers import (
    generated,
    on_the_fast_path,
    pair,
    prompt,
    small,
)
from helpers import relative_error

import narrowcast as nc
from narrowcast.bench.cache_quality import cache_costs


class RoundingCache(transformers.DynamicCache):
    """The specification: transformers' own path, with each key and value rounded as it comes in."""

    def __init__(self, rounded):
        super().__init__()
        self.rounded = rounded

    def update(self, keys, values, layer_idx, *args, **kwargs):
        return super().update(self.rounded(keys, layer_idx, "k"), self.rounded(values, layer_idx, "v"), layer_idx)


def each_head_alone(format):
    def rounded(x, *_):
        heads = x.reshape(-1, x.shape[-1])
        return torch.stack([nc.quantize(head, format).dequantize() for head in heads]).view(x.shape)

    return rounded


def logits_error(actual, expected):
    return relative_error(torch.stack(actual.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("format", ["fp8_e4m3", "FP8_E5M2", "nvfp4"])
def test_it_is_the_ordinary_path_with_rounded_keys_and_values(format):
    ordinary, fast = pair("qwen3", kv_cache=format)
    inputs = prompt(5, 2) | {"max_new_tokens": 3}
    expected = generated(ordinary, **inputs, past_key_values=RoundingCache(each_head_alone(format)))
    with on_the_fast_path():
        assert logits_error(generated(fast, **inputs), expected) < 1e-4
    assert logits_error(generated(ordinary, **inputs), expected) > 1e-3


def test_a_checkpoints_scales_are_used_but_only_on_request():
    ordinary = nc.load(CHECKPOINTS / "modelopt_fp8_kv", "cpu", dtype=torch.float32)
    scales = [layer.self_attn.kv_scales for layer in ordinary.model.layers]

    def rounded(x, layer, kind):
        return nc.quantize(x, "fp8_e4m3", scale=scales[layer][f"{kind}_scale"].float()).dequantize()

    inputs = prompt(5) | {"max_new_tokens": 3}
    expected = generated(ordinary, **inputs, past_key_values=RoundingCache(rounded))
    assert logits_error(generated(nc.optimize(copy.deepcopy(ordinary), "fp8_e4m3"), **inputs), expected) < 1e-4
    assert logits_error(generated(nc.optimize(copy.deepcopy(ordinary)), **inputs), generated(ordinary, **inputs)) < 1e-4


@pytest.mark.parametrize("format", ["fp8_e4m3", "nvfp4"])
def test_each_head_keeps_its_own_scale(format, device):
    ordinary, scales = small(device=device, num_key_value_heads=2), torch.tensor([1e-4, 0.5])
    for layer in ordinary.model.layers:
        layer.self_attn.kv_scales = {"k_scale": scales, "v_scale": scales.flip(0)}

    def rounded(x, _, kind):
        own = zip(x.unbind(1), (scales if kind == "k" else scales.flip(0)).tolist(), strict=True)
        return torch.stack([nc.quantize(head, format, scale=scale).dequantize() for head, scale in own], 1)

    inputs = prompt(5, 2, device=device) | {"max_new_tokens": 3}
    expected = generated(ordinary, **inputs, past_key_values=RoundingCache(rounded))
    assert logits_error(generated(nc.optimize(ordinary, format), **inputs), expected) < 1e-3


@pytest.mark.parametrize("format", ["fp8_e4m3", "nvfp4"])
def test_a_returned_cache_stays_packed_until_it_is_read(format, device):
    ordinary, fast = pair("gemma3_text", device, format)
    whole = generated(fast, **prompt(6, device=device), max_new_tokens=7)
    cache = generated(fast, **prompt(6, device=device), max_new_tokens=5).past_key_values
    cache.crop(-2)
    ids = whole.sequences[:, :9]
    rest = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 4}
    plain = copy.deepcopy(cache)
    with on_the_fast_path():
        continued = generated(fast, **rest, past_key_values=cache)
    assert relative_error(torch.stack(continued.logits), torch.stack(whole.logits[3:])) < 1e-4
    assert {layer.packed[0].format.partition(":")[0] for layer in cache.layers} == {format}

    assert relative_error(generated(ordinary, **rest, past_key_values=plain).logits[0], whole.logits[3]) < 0.1
    assert (type(plain.layers[0].keys), plain.get_seq_length()) == (torch.Tensor, 12)


def test_a_plain_cache_is_quantized_as_it_comes_in(device):
    ordinary, fast = pair("mistral", device, "fp8_e4m3")
    first = generated(ordinary, **prompt(8, device=device))
    inputs = {"input_ids": first.sequences, "attention_mask": torch.ones_like(first.sequences), "max_new_tokens": 1}
    with on_the_fast_path():
        continued = generated(fast, **inputs, past_key_values=first.past_key_values)
    assert 1e-4 < logits_error(continued, generated(ordinary, **inputs)) < 0.1
    assert not continued.past_key_values.layers[0].values[:, :, :9].any()  # behind the window


def test_the_measured_cost_grows_as_the_format_narrows():
    costs = cache_costs(small(format=None), prompt(24, 24)["input_ids"])
    assert 0 < costs["fp8_e4m3"][0] < costs["fp8_e5m2"][0] < costs["nvfp4"][0] < 0.1
