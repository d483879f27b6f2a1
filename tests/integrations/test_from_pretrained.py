import copy
import io
import json
import re
import subprocess
import sys

import model_sweep
import pytest
import torch
import transformers
from checkpoint_helpers import CHECKPOINTS, LAYER, QUANTIZED, copy_of, edit_config, edit_tensors, logits, packed, tiny
from helpers import GOLDEN, assert_equal, assert_same_parts, relative_error
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import narrowcast as nc
from narrowcast.integrations import config as registry

pytestmark = pytest.mark.usefixtures("registered")
ENDS = {"lm_head": "fp8_e4m3:row", "embed_tokens": "fp8_e4m3:row"}


def opened(path, *args, config=None, **options):
    config = nc.QuantizationConfig(*args, **config or {}) if args or config else None
    return AutoModelForCausalLM.from_pretrained(path, quantization_config=config, **options)


def assert_same_model(model, expected):
    assert packed(model.state_dict()).keys() == packed(expected.state_dict()).keys()
    assert_equal(logits(model), logits(expected))


def test_importing_and_making_a_config_change_nothing_and_using_it_needs_no_register():
    code = f"""
import logging, sys
from transformers import AutoModelForCausalLM, LlamaForCausalLM, modeling_utils
from transformers.quantizers import auto
state = lambda: (dict(auto.AUTO_QUANTIZER_MAPPING), modeling_utils.get_hf_quantizer, logging.getLogRecordFactory())
before = state()
import narrowcast as nc
config = nc.QuantizationConfig("nvfp4")
assert "diffusers" not in sys.modules
from diffusers.quantizers.auto import AUTO_QUANTIZER_MAPPING
repr(nc.QuantizationConfig("mxfp4").to_dict())
assert state() == before and "narrowcast" not in AUTO_QUANTIZER_MAPPING
for kind, name in ((LlamaForCausalLM, "base_bf16"), (AutoModelForCausalLM, "ct_nvfp4")):
    model = kind.from_pretrained({str(CHECKPOINTS)!r} + "/" + name, quantization_config=config)
    assert model.get_submodule({LAYER!r}).weight.format == "nvfp4"
    auto.AUTO_QUANTIZER_MAPPING.pop("narrowcast")  # as in a new process
    modeling_utils.get_hf_quantizer = before[1]
    sys.modules["narrowcast.integrations.transformers.hf_quantizer"].introduce.cache_clear()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", QUANTIZED)
def test_every_dialect_opens_packed(name):
    model = opened(CHECKPOINTS / name)
    assert packed(model.state_dict())
    assert_same_model(model, nc.load(CHECKPOINTS / name, "cpu"))


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "gptq", "bits": 4},
        {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"type": "int", "num_bits": 4}}}},
        {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "uint4"}}},
    ],
)
def test_integer_schemes_stay_with_their_own_quantizers(settings):
    assert not registry.are_ours(settings)


def test_settings_only_in_modelopts_own_file(tmp_path):
    folder = copy_of("modelopt_nvfp4", tmp_path)
    edit_config(folder, lambda config: config.pop("quantization_config"))
    assert_same_model(opened(folder), nc.load(folder, "cpu"))


def test_a_config_chooses_the_recipe_and_needs_no_register(monkeypatch):
    monkeypatch.setattr(registry, "is_registered", False)
    assert opened(CHECKPOINTS / "ct_nvfp4", None, "checkpoint").get_submodule(LAYER).activations == "nvfp4"
    with pytest.raises(ValueError, match="round it twice"):
        opened(CHECKPOINTS / "ct_nvfp4", "mxfp4")


@pytest.mark.parametrize("formats", [ENDS, {"lm_head": "mxfp8"}, {"embed_tokens": "mxfp8"}])
@pytest.mark.parametrize("is_tied", [True, False])
def test_quantized_ends_on_load_and_through_save_pretrained(formats, is_tied, tmp_path):
    expected = tiny("llama", tie_word_embeddings=is_tied)
    expected.save_pretrained(tmp_path / "dense")
    settings = {"formats": formats, "scale_rule": "mse", "skip": ["lm_head", "o_proj"]}
    nc.quantize_model(expected, "nvfp4", **settings)
    opened(tmp_path / "dense", "nvfp4", config=settings).save_pretrained(tmp_path / "packed")
    saved_as_tied = json.loads((tmp_path / "packed/config.json").read_text())["tie_word_embeddings"]
    assert saved_as_tied == (is_tied and formats is ENDS)
    for model in (nc.load(tmp_path / "dense", "cpu", format="nvfp4", **settings), opened(tmp_path / "packed")):
        model.tie_weights()
        assert_same_model(model, expected)
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == saved_as_tied


def test_an_encoder_and_a_decoder_keep_their_one_embedding(tmp_path):
    model = model_sweep.build("t5")
    nc.quantize_model(model, None, formats={"lm_head": "mxfp8"}).save_pretrained(tmp_path / "head")
    again = nc.load(tmp_path / "head", "cpu")
    assert again.shared.weight is again.encoder.embed_tokens.weight is again.decoder.embed_tokens.weight
    again = nc.load(tmp_path / "head", "cpu", formats={"shared": "nvfp4"})
    assert again.shared.weight is again.encoder.embed_tokens.weight
    assert (again.shared.weight.format, again.lm_head.weight.format) == ("nvfp4", "mxfp8")


def test_saving_twice_and_then_dense(tmp_path):
    model = tiny("mixtral")
    other = type(model)(model.config)
    nc.quantize_model(model, "fp8_e4m3:row", "fp8_e4m3:row")
    for name in "ab":
        model.save_pretrained(tmp_path / name, max_shard_size="20KB")
        assert_same_model(nc.load(tmp_path / name, "cpu", activations="checkpoint"), model)
    nc.save(model, tmp_path / "c")
    assert nc.load_tensors(tmp_path / "c").keys() == nc.load_tensors(tmp_path / "a").keys()
    assert not hasattr(other.config, "quantization_config")
    nc.dequantize_model(model).save_pretrained(tmp_path / "dense")
    assert nc.load_tensors(tmp_path / "dense").keys() == nc.load_tensors(tmp_path / "a").keys()
    assert_same_model(opened(tmp_path / "dense"), model)


def test_a_loaded_model_copies_pickles_and_dequantizes():
    model, file = opened(CHECKPOINTS / "ct_nvfp4_qwen3moe", dtype=torch.float32), io.BytesIO()
    torch.save(model, file)
    assert_same_model(torch.load(io.BytesIO(file.getvalue()), weights_only=False), model)
    dense = copy.deepcopy(model).dequantize()
    assert not packed(dense.state_dict())
    assert relative_error(logits(dense), logits(model)) < 1e-5


@pytest.mark.parametrize("load", [opened, nc.load])
def test_no_tensor_is_ignored(load, tmp_path):
    folder = copy_of("ct_nvfp4a16", tmp_path)
    edit_tensors(folder, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(4, 4)}))
    with pytest.warns(UserWarning, match=r"mtp\.fc\.weight"):
        load(folder).save_pretrained(tmp_path / "again")
    assert_equal(load_file(tmp_path / "again/model.safetensors")["mtp.fc.weight"], torch.ones(4, 4))
    edit_config(folder, lambda config: config.update(num_hidden_layers=1))
    with pytest.raises(nc.CheckpointError, match=r"layers\.1\..* no such layer"):
        load(folder)


def test_another_head_on_a_quantized_checkpoint():
    model = transformers.AutoModelForSequenceClassification.from_pretrained(CHECKPOINTS / "ct_nvfp4a16", num_labels=3)
    assert model.score.weight.shape[0] == 3
    assert model.score.weight.isfinite().all()
    expected = nc.load(CHECKPOINTS / "ct_nvfp4a16", "cpu").get_submodule(LAYER).weight
    assert_same_parts(model.get_submodule(LAYER).weight, expected)


def test_load_takes_from_pretraineds_keywords():
    options = {"attn_implementation": "eager", "torch_dtype": torch.float16, "use_cache": False}
    model, report = nc.load(CHECKPOINTS, subfolder="ct_nvfp4", output_loading_info=True, **options)
    assert (model.config._attn_implementation, model.dtype, model.config.use_cache) == ("eager", torch.float16, False)
    assert not report["missing_keys"] | report["unexpected_keys"]
    with pytest.raises(TypeError, match="atn_implementation"):
        nc.load(CHECKPOINTS / "ct_nvfp4", atn_implementation="eager")


@pytest.mark.parametrize("format", ["nvfp4", "fp8_e4m3:128x128"])
@pytest.mark.parametrize("operations", ["Chunk", "Interleave Chunk"])
def test_a_packed_weight_that_transformers_splits(format, operations):
    from transformers import core_model_loading as loading

    from narrowcast.checkpoints.contents import Contents
    from narrowcast.integrations.transformers.tensor_names import FromFiles

    steps = [getattr(loading, name)(dim=0) for name in operations.split()]
    converter = loading.WeightConverter("mlp.both.weight", ["mlp.gate_proj.weight", "mlp.up_proj.weight"], steps)
    both = nc.quantize(torch.randn(320, 64, generator=torch.manual_seed(0)), format)
    names = FromFiles(tiny("llama", intermediate_size=160), [converter])
    sources = names.sources(Contents({"model.layers.0.mlp.both.weight": both}))
    rows = slice(1, None, 2) if "Interleave" in operations else slice(160, None)
    assert_equal(sources[f"{LAYER}.weight"].packed().dequantize(), both.dequantize()[rows])


def test_get_memory_footprint_counts_packed_bytes():
    model = opened(CHECKPOINTS / "ct_nvfp4a16")
    footprint = model.get_memory_footprint(return_buffers=False)
    assert (footprint, type(footprint)) == (sum(weight.nbytes for weight in model.parameters()), int)


@pytest.mark.parametrize("load", [opened, nc.load])
@pytest.mark.parametrize(
    ("name", "format"), [("ct_nvfp4_qwen3moe", None), ("ct_fp8_static_kv", None), ("base_bf16", "mxfp4")]
)
def test_layers_on_disk_stay_packed(load, name, format, device, tmp_path):
    config = nc.QuantizationConfig(format, "checkpoint")
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], str(device))
    places |= {"model.layers": "disk", "lm_head": "cpu"}
    options = {"device_map": places, "offload_folder": tmp_path / "disk", "dtype": torch.float32}
    load = AutoModelForCausalLM.from_pretrained if load is opened else load
    model = load(CHECKPOINTS / name, quantization_config=config, **options)
    weights = packed(model.state_dict())
    assert weights
    assert all(weight.is_meta for weight in weights.values())
    whole = nc.load(CHECKPOINTS / name, device, torch.float32, quantization_config=config)
    for _ in range(2):  # on a GPU, streamed weights take another kernel
        assert relative_error(logits(model), logits(whole)) <= (0 if device.type == "cpu" else 0.05)
    model.save_pretrained(tmp_path / "saved")
    assert_same_model(nc.load(tmp_path / "saved", device, activations="checkpoint"), whole)


def test_an_automatic_device_map_goes_by_packed_size(tmp_path):
    model = tiny("llama", num_hidden_layers=4)
    model.save_pretrained(tmp_path)
    room = {"cpu": model.get_memory_footprint() // 2}
    model = opened(tmp_path, "nvfp4", device_map="auto", max_memory=room, offload_folder=tmp_path / "disk")
    assert not any(weight.is_meta for weight in model.parameters())


def test_tied_packed_ends_under_offload(tmp_path):
    model = nc.quantize_model(tiny("llama", tie_word_embeddings=True), "nvfp4", formats=ENDS)
    model.save_pretrained(tmp_path)
    places = {"model.layers": "disk"} | dict.fromkeys(
        ["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu"
    )
    assert_same_model(opened(tmp_path, device_map=places), model)


def test_pipeline(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{at}": at for at in range(48)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    model = nc.quantize_model(tiny("llama"), "nvfp4")
    model.save_pretrained(tmp_path)
    pipe, options = (
        transformers.pipeline("text-generation", tmp_path, device="cpu"),
        {"max_new_tokens": 3, "do_sample": False},
    )
    assert packed(pipe.model.state_dict())
    (answer,) = pipe("w3 w4", return_tensors=True, **options)
    assert answer["generated_token_ids"] == model.generate(torch.tensor([[3, 4]]), **options)[0].tolist()


def trained(model, folder):
    ids = torch.tensor([3, 4, 5, 6])
    settings = {"max_steps": 2, "learning_rate": 0.01, "report_to": [], "use_cpu": True, "disable_tqdm": True}
    rows = [{"input_ids": ids, "labels": ids}] * 8
    transformers.Trainer(model, transformers.TrainingArguments(folder, **settings), train_dataset=rows).train()
    return folder / "checkpoint-2"


@pytest.mark.parametrize("use_dora", [False, True])
def test_trainer_with_peft(use_dora, tmp_path):
    import peft

    base = opened(CHECKPOINTS / "ct_nvfp4a16")
    before = logits(base)
    settings = peft.LoraConfig(r=2, target_modules=["up_proj"], use_dora=use_dora, task_type="CAUSAL_LM")
    adapter = trained(model := peft.get_peft_model(base, settings), tmp_path)
    assert not torch.equal(logits(model.eval()), before)
    assert_same_model(peft.AutoPeftModelForCausalLM.from_pretrained(adapter), model)
    assert relative_error(logits(opened(adapter)), logits(model)) < 0.02  # transformers keeps the adapter in bf16


def test_trainer_without_an_adapter(tmp_path):
    with pytest.raises(ValueError, match="attach trainable adapters"):
        trained(opened(CHECKPOINTS / "ct_nvfp4a16"), tmp_path)
    model = nc.quantize_model(tiny("llama"), "nvfp4")
    assert_same_model(nc.load(trained(model, tmp_path), "cpu"), model.eval())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", ["gpt2", "llama4_text", "dbrx", "mamba2", "qwen3_vl_moe", "bert", "t5"])
def test_a_sample_of_the_sweep(model_type, tmp_path):
    assert model_sweep.packed_keys(model_sweep.check(model_type, tmp_path))


def test_the_docs_list_the_whole_sweep():
    page = (GOLDEN.parents[1] / "docs/models.md").read_text()
    assert page.endswith(model_sweep.listing(model_sweep.KIND_OF, re.findall(r"with transformers (\S+)\.", page)[-1]))
