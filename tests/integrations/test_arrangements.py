"""However a model keeps its weights, `convert` and `save` write the same ones, and say what vLLM will make of them."""

import re

import pytest
import torch
from checkpoint_helpers import edit_tensors, packed, settings_of, tiny
from helpers import assert_equal

import narrowcast as nc
from narrowcast.checkpoints import dialects
from narrowcast.integrations.transformers import fitting
from narrowcast.integrations.transformers.converting import convert
from narrowcast.integrations.transformers.tensor_names import FromFiles
from narrowcast.weights.sources import unused_names

MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL = {"num_local_experts": 3, "num_experts_per_tok": 2}


def qwen3_vl_moe():
    import transformers

    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = tiny("qwen3_moe", **MOE).config.to_dict() | {"rope_parameters": rope, "model_type": "qwen3_vl_moe_text"}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    return transformers.Qwen3VLMoeForConditionalGeneration(config)


def nomic_bert():
    import transformers

    sizes = {"vocab_size": 48, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    return transformers.NomicBertModel(transformers.NomicBertConfig(**sizes, num_hidden_layers=1))


MODELS = {
    "one matrix each": lambda: tiny("mixtral", **LOCAL),
    "transposed in the model": lambda: tiny("llama4_text", **LOCAL, intermediate_size_mlp=64),
    "transposed in the file": qwen3_vl_moe,
    "renamed stacks": lambda: tiny("granitemoe", **LOCAL),
    "interleaved, with biases": lambda: tiny("gpt_oss", **LOCAL),
    "Conv1D": lambda: tiny("gpt2"),
    "q, k and v joined in the file": nomic_bert,
}


def values_for(model, folder):
    """Each quantized weight in the folder, dequantized, as the model's parameter."""
    contents = dialects.read(folder)
    sources = fitting.fit(FromFiles(model), contents)
    assert not unused_names(contents, *sources.values())
    return {key: source.packed().dequantize(torch.float32) for key, source in sources.items() if source.format}


@pytest.mark.filterwarnings("ignore:(vLLM|modelopt cannot say)")
@pytest.mark.parametrize(("format", "dialect"), [("nvfp4", "compressed-tensors"), ("fp8", "modelopt")])
@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_convert_and_save_write_the_models_weights(make, format, dialect, tmp_path):
    model = make()
    model.save_pretrained(tmp_path / "dense")
    layers = convert(tmp_path / "dense", tmp_path / "converted", format, dialect, device="cpu")
    assert all(0 < layer.error < 0.12 for layer in layers)
    nc.save(nc.quantize_model(model, format), tmp_path / "saved", dialect)
    weights = packed(model.state_dict())
    assert all(name in weights for name, weight in model.named_parameters() if weight.ndim == 3)
    for values in (values_for(model, tmp_path / name) for name in ("converted", "saved")):
        assert values.keys() == weights.keys()
        for name, weight in weights.items():
            assert_equal(values[name], weight.dequantize(torch.float32))


def test_experts_whose_rows_end_inside_a_block(tmp_path):
    model = tiny("qwen3_moe", **MOE | {"moe_intermediate_size": 48})
    model.save_pretrained(tmp_path / "dense")
    with pytest.warns(UserWarning, match="only narrowcast can open"):
        convert(tmp_path / "dense", tmp_path / "out", "mxfp4")
    with pytest.warns(UserWarning, match="stay unquantized.*down_proj has 48 inputs"):
        convert(tmp_path / "dense", tmp_path / "other", "mxfp8", "modelopt")
    assert not any("experts" in name for name in packed(nc.load_tensors(tmp_path / "other")))
    ours, name = nc.load(tmp_path / "out", "cpu"), "model.layers.0.mlp.experts.down_proj"
    assert_equal(*(each.get_parameter(name).dequantize() for each in (ours, nc.quantize_model(model, "mxfp4"))))


@pytest.mark.parametrize("model_type", ["llama4_text", "mixtral"])
def test_a_missing_expert_is_named(model_type, tmp_path):
    nc.save(nc.quantize_model(tiny(model_type, **LOCAL, intermediate_size_mlp=64), "mxfp4"), folder := tmp_path / "a")
    edit_tensors(folder, lambda tensors: [tensors.pop(name) for name in list(tensors) if ".experts.1." in name])
    with pytest.raises(nc.CheckpointError, match=r"expert 1 of .* lacks a weight"):
        convert(folder, tmp_path / "b")


def test_the_gpt_oss_dialect_keeps_any_stack_whole(tmp_path):
    model = nc.quantize_model(MODELS["transposed in the model"](), None, formats={"experts": "mxfp4"})
    nc.save(model, tmp_path, "gpt-oss")
    values, weights = values_for(model, tmp_path), packed(model.state_dict())
    assert packed(nc.load_tensors(tmp_path)).keys() == weights.keys()
    for name, weight in weights.items():
        assert_equal(values[name], weight.dequantize(torch.float32))


def test_load_into_stacks_separate_experts(tmp_path):
    model = nc.quantize_model(tiny("qwen3_moe", **MOE), "nvfp4")
    nc.save(model, tmp_path)
    loaded = nc.load_into(tiny("qwen3_moe", seed=1, **MOE), tmp_path)
    assert_equal(*(each(torch.arange(6)[None]).logits for each in (loaded, model)))


def is_listed(name, entries):
    """As vLLM matches compressed-tensors' lists."""
    return any(re.match(entry[3:], name) if entry.startswith("re:") else entry == name for entry in entries)


@pytest.mark.parametrize(("model_type", "owner"), [("llama4_text", "feed_forward"), ("granitemoe", "block_sparse_moe")])
def test_dense_stacks_are_ignored(model_type, owner, tmp_path):
    model = nc.quantize_model(tiny(model_type, **LOCAL, intermediate_size_mlp=64), "nvfp4", skip=["lm_head", owner])
    nc.save(model, tmp_path / "a")
    nc.save(model, tmp_path / "b", "modelopt")
    experts, ignore = f"model.layers.0.{owner}.experts", settings_of(tmp_path / "a")["ignore"]
    assert all(is_listed(f"{experts}.{part}", ignore) for part in ("0.gate_proj", "0.w2", "2.down_proj"))
    assert not is_listed("model.layers.0.self_attn.q_proj", ignore)
    assert experts in settings_of(tmp_path / "b")["ignore"]


@pytest.fixture(scope="module")
def dense_moe(tmp_path_factory):
    tiny("qwen3_moe", **MOE).save_pretrained(folder := tmp_path_factory.mktemp("moe"))
    return folder


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("nvfp4", None),
        ("fp8:row --activations fp8:row --formats lm_head=fp8:row", None),
        ("nvfp4 --dialect modelopt", None),
        ("fp8:row", "FP8 experts need quantized inputs"),
        ("fp8:1x128", "no method for fp8_e4m3:1x128"),
        ("mxfp6_e2m3", "no method for MXFP6 experts"),
        ("nvfp4 --activations fp8:row", "nvfp4 weights need"),
        ("nvfp4 --skip k_proj", "multiplies as one need one format (first at model.layers.0.self_attn.q_proj)"),
        ("nvfp4 --formats embed_tokens=fp8:row", "quantized embedding"),
        ("fp8:row --dialect modelopt", "FP8 experts need one scale a tensor"),
    ],
)
def test_convert_says_when_vllm_cannot_open_its_output(options, reason, dense_moe, cli, tmp_path):
    result = cli("convert", dense_moe, tmp_path, "--format", *options.split())
    said = [line for line in result.err.splitlines() if "vLLM" in line]
    assert (result.code, len(said)) == (0, reason is not None)
    assert reason is None or reason in said[0]
