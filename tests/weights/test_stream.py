"""Every way to packed weights gives the same bytes, and ties what was tied."""

import copy

import pytest
import torch
from checkpoint_helpers import packed, tiny
from helpers import assert_equal, assert_same_parts, randn
from torch import nn

import narrowcast as nc
from narrowcast.checkpoints.contents import Contents
from narrowcast.integrations.transformers.converting import convert
from narrowcast.models.weights import Rounding
from narrowcast.weights.sources import Source, sources_of, tie_roots, with_ties
from narrowcast.weights.stream import stream

EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize(("model_type", "sizes"), [("llama", {}), ("qwen3_moe", EXPERTS)])
@pytest.mark.parametrize("ends", [{}, {"lm_head": "mxfp8"}, {"lm_head": "mxfp8", "embed_tokens": "mxfp8"}])
def test_all_ways_give_the_same_weights_and_ties(model_type, sizes, ends, tmp_path):
    dense = tiny(model_type, tie_word_embeddings=True, **sizes)
    dense.save_pretrained(tmp_path / "dense")
    convert(tmp_path / "dense", tmp_path / "packed", "nvfp4", formats=ends, device="cpu")
    expected = nc.quantize_model(copy.deepcopy(dense), "nvfp4", formats=ends)
    for model in (
        expected,
        nc.load(tmp_path / "dense", "cpu", format="nvfp4", formats=ends),
        nc.load(tmp_path / "packed", "cpu"),
        nc.load_into(tiny(model_type, seed=1, tie_word_embeddings=True, **sizes), tmp_path / "packed"),
    ):
        state = model.state_dict()
        assert packed(state).keys() == packed(expected.state_dict()).keys()
        for key, tensor in expected.state_dict().items():
            if isinstance(tensor, nc.QTensor):
                assert_equal(state[key].dequantize(torch.float32), tensor.dequantize(torch.float32))
            else:
                assert_equal(state[key], tensor)
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == (len(ends) != 1)


def tied_layers():
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(3)))
    model[2].weight = model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("stored", "groups"),
    [
        ({"1": 0}, [["0", "1", "2"]]),
        ({"0": 0, "2": 0}, [["0", "1", "2"]]),
        ({"0": 0, "2": 1}, [["0", "1"], ["2"]]),
    ],
)
def test_a_tied_tensor_is_rounded_once_under_whichever_names_it_is_stored(stored, groups):
    model = tied_layers()
    contents = Contents({f"{layer}.weight": randn(32, 32, seed=seed) for layer, seed in stored.items()})
    sources = with_ties(sources_of(model, contents), tie_roots(model.state_dict(keep_vars=True)))
    weights = list(stream(sources, dict.fromkeys(sources, Rounding("mxfp4", -1))))
    assert [[key[0] for key in weight.keys] for weight in weights] == groups
    assert_same_parts(weights[0].tensor, nc.quantize(randn(32, 32, seed=0), "mxfp4"))


def test_a_weight_is_read_only_when_its_turn_comes():
    model, read = tied_layers(), []
    contents = Contents({key: randn(32, 32) for key in model.state_dict()})
    sources = {
        key: Source(model, key, contents, [key], convert=lambda tensors, key=key: read.append(key) or tensors[key])
        for key in contents.tensors
    }
    for count, _ in enumerate(stream(sources, dict.fromkeys(sources, Rounding("nvfp4", -1))), 1):
        assert read == list(sources)[:count]


def test_a_layer_under_two_names_is_packed_under_both():
    layer = nn.Linear(32, 32)
    expected = nc.quantize(layer.weight.detach(), "mxfp8")
    model = nc.quantize_model(nn.Sequential(layer, layer), "mxfp8")
    other = nn.Linear(32, 32)
    for each in (model, nc.load_into(nn.Sequential(other, other), model.state_dict())):
        assert_same_parts(each[1].weight, expected)


@pytest.mark.parametrize("skip", [3, [1], b"lm_head"])
def test_a_skip_that_is_no_list_of_names_is_refused(skip):
    with pytest.raises(TypeError, match="skip must be a list"):
        nc.quantize_model(tied_layers(), "mxfp4", skip=skip)
    with pytest.raises(TypeError, match="skip must be a list"):
        nc.QuantizationConfig("mxfp4", skip=skip)
