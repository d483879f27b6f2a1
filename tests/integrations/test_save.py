import json
import random
import signal
import subprocess
import sys
import warnings

import pytest
import torch
from checkpoint_helpers import CHECKPOINTS, LAYER, QUANTIZED, copy_of, edit_tensors, logits, packed, saved_in, tiny
from helpers import assert_equal, assert_same_parts, raw, relative_error
from safetensors.torch import load_file, save_file
from torch import nn

import narrowcast as nc
from narrowcast.checkpoints import dialects, shards
from narrowcast.checkpoints.dialects import compressed_tensors, modelopt

pytestmark = pytest.mark.filterwarnings("ignore:.*different NVFP4 global scales")
BASE = CHECKPOINTS / "base_bf16"


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_contents(ours, theirs):
    """A global scale may have been through a reciprocal."""
    assert ours.tensors.keys() == theirs.tensors.keys()
    assert ours.kv_scales == theirs.kv_scales
    for name, tensor in theirs.tensors.items():
        if not isinstance(tensor, nc.QTensor):
            assert_equal(ours.tensors[name], tensor)
            continue
        assert ours.tensors[name].format == tensor.format
        assert_equal(ours.tensors[name].codes, tensor.codes)
        assert_equal(raw(ours.tensors[name].scales), raw(tensor.scales))
        torch.testing.assert_close(ours.tensors[name].global_scale, tensor.global_scale, rtol=2**-23, atol=0)


def assert_same_recipes(ours, theirs):
    assert ours.recipes.keys() == theirs.recipes.keys()
    for name, recipe in theirs.recipes.items():
        assert ours.recipes[name].format == recipe.format
        torch.testing.assert_close(ours.recipes[name].scale, recipe.scale, rtol=2**-23, atol=0)


@pytest.mark.parametrize("name", QUANTIZED)
def test_load_then_save_loses_nothing(name, tmp_path, device):
    model = nc.load(CHECKPOINTS / name, device)
    nc.save(model, tmp_path / "out", "gpt-oss" if "gptoss" in name else "compressed-tensors")
    ours, theirs = dialects.read(tmp_path / "out"), dialects.read(CHECKPOINTS / name)
    assert_same_contents(ours, theirs)
    assert_same_recipes(ours, theirs)
    assert relative_error(logits(nc.load(tmp_path / "out", device), name), logits(model, name)) < 0.01


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_change_of_dialect_keeps_the_bytes(name, cli, tmp_path):
    theirs, result = (
        dialects.read(CHECKPOINTS / name),
        cli("convert", CHECKPOINTS / name, tmp_path / "a", "--dialect", "ModelOpt"),
    )
    if "mxfp4" in name or "mxfp6" in name:
        assert (result.code, list(tmp_path.iterdir())) == (1, [])
        assert "modelopt holds only" in result.err
        return
    assert result.out.count("codes kept") == len(theirs.packed)
    assert cli("convert", tmp_path / "a", tmp_path / "b").code == 0
    for folder in "ab":
        ours = dialects.read(tmp_path / folder)
        assert_same_contents(ours, theirs)
        if "1x128" in result.err:  # ModelOpt's blocks are for weights only
            assert not ours.recipes
        else:
            assert_same_recipes(ours, theirs)


@pytest.mark.parametrize("name", [name for name in QUANTIZED if name.startswith(("ct_", "modelopt_", "gptoss"))])
def test_we_store_tensors_as_the_exporters_do(name, cli, tmp_path):
    assert (
        cli("convert", CHECKPOINTS / name, tmp_path, "--dialect", dialects.read(CHECKPOINTS / name).dialect).code == 0
    )
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path, CHECKPOINTS / name))
    assert {k: (t.dtype, t.shape) for k, t in ours.items()} == {k: (t.dtype, t.shape) for k, t in theirs.items()}
    if (CHECKPOINTS / name / "hf_quant_config.json").exists():
        ours, theirs = (json.loads((at / "hf_quant_config.json").read_text()) for at in (tmp_path, CHECKPOINTS / name))
        assert ours["quantization"] == theirs["quantization"]


def opened_by_compressed_tensors(folder, model_class=None):
    pytest.importorskip("compressed_tensors")
    from transformers import AutoModelForCausalLM

    options = {"output_loading_info": True, "use_kernels": False}
    model, report = (model_class or AutoModelForCausalLM).from_pretrained(folder, **options)
    assert not any(report.values())
    return model


@pytest.mark.parametrize("format", compressed_tensors.WEIGHT_FORMATS)
def test_compressed_tensors_gets_our_weights_and_logits(format, tmp_path):
    model = tiny("qwen2", hidden_size=128, intermediate_size=256, head_dim=32, tie_word_embeddings=True).bfloat16()
    nc.save(nc.quantize_model(model, format, skip=["lm_head", "o_proj"]), tmp_path)
    theirs = opened_by_compressed_tensors(tmp_path)
    assert relative_error(logits(theirs), logits(model)) < 0.02  # both in bf16
    for name, weight in packed(model.state_dict()).items():  # it dequantizes, in bf16, at its first call
        torch.testing.assert_close(theirs.get_parameter(name), weight.dequantize(), rtol=2**-6, atol=0)


@pytest.mark.parametrize("name", ["ct_mixed", "modelopt_nvfp4", "quark_fp8_kv", "quark_mxfp4", "hf_fp8_ue8m0_qwen3moe"])
def test_compressed_tensors_runs_the_recipes_we_write(name, cli, tmp_path):
    assert cli("convert", CHECKPOINTS / name, tmp_path).code == 0
    theirs = logits(opened_by_compressed_tensors(tmp_path), name)
    ours = logits(nc.load(CHECKPOINTS / name, "cpu", activations="checkpoint"), name)
    # One flipped rounding of an activation spreads, so this is as near as the exporters come to themselves.
    assert relative_error(theirs, ours) < (0.1 if "fp8" in name else 0.25)


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_e4m3:row", "mxfp4"])
def test_compressed_tensors_gets_our_experts(format, tmp_path):
    model = nc.quantize_model(tiny("mixtral", num_local_experts=3).bfloat16(), format)
    nc.save(model, tmp_path)
    theirs = opened_by_compressed_tensors(tmp_path).model.layers[0].mlp.experts
    for name, weight in model.model.layers[0].mlp.experts.named_parameters():
        assert_equal(theirs.get_parameter(name).detach(), weight.dequantize())


def test_compressed_tensors_finds_the_layers_of_a_model_that_transformers_renames(tmp_path):
    from transformers import LlavaConfig, LlavaForConditionalGeneration

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    text, vision = {"model_type": "llama", "vocab_size": 48}, {"image_size": 16, "patch_size": 8}
    torch.manual_seed(0)
    model = LlavaForConditionalGeneration(LlavaConfig(text_config=text | sizes, vision_config=vision | sizes)).eval()
    nc.quantize_model(model.model.language_model.layers[0].mlp, "fp8_e4m3")
    nc.save(nc.quantize_model(model, "fp8_e4m3:row", skip=["lm_head", "vision_tower", "mlp", "o_proj"]), tmp_path)
    assert relative_error(logits(opened_by_compressed_tensors(tmp_path, type(model))), logits(model)) < 1e-5
    assert_equal(logits(nc.load(tmp_path, "cpu")), logits(model))


@pytest.mark.parametrize("format", ["nvfp4", "fp8_e4m3", "fp8_e4m3:128x128"])
def test_experts_are_saved_apart_under_their_old_names(format, tmp_path, device):
    tiny("mixtral", num_local_experts=3).save_pretrained(tmp_path / "dense")
    model = nc.load(tmp_path / "dense", device, format=format)
    nc.save(model, tmp_path / "out")
    saved = nc.load_tensors(tmp_path / "out")
    assert saved.keys() == load_file(tmp_path / "dense" / "model.safetensors").keys()
    assert relative_error(logits(nc.load(tmp_path / "out", device)), logits(model)) < 1e-5


@pytest.mark.parametrize("seed", range(12))
def test_any_module_in_any_mix_of_formats_comes_back(seed, tmp_path, monkeypatch):
    rng, writer = random.Random(seed), (compressed_tensors, modelopt)[seed % 2]
    monkeypatch.setattr(shards, "SHARD_BYTES", rng.choice([1, 20_000, 10**9]))
    shapes = [(32 * rng.randint(1, 9), rng.choice([1, 7, 128, 130]), rng.random() < 0.5) for _ in range(4)]
    torch.manual_seed(seed)
    model, empty = (nn.Sequential(*(nn.Linear(*shape, device=at) for shape in shapes)) for at in ("cpu", "meta"))
    for layer in model[1:]:
        nc.quantize_model(layer, rng.choice(writer.WEIGHT_FORMATS))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "modelopt cannot say")
        nc.save(model, tmp_path, writer.NAME)
    for ours, theirs in zip(nc.load_into(empty, tmp_path, None), model, strict=True):
        x = torch.randn(3, ours.in_features)
        assert type(ours.weight) is type(theirs.weight)
        torch.testing.assert_close(ours(x), theirs(x), rtol=1e-5, atol=1e-6)


def test_a_quantized_head_is_untied(tmp_path):
    model = nc.quantize_model(tiny("llama", tie_word_embeddings=True), "mxfp4", skip=[])
    nc.save(model, tmp_path)
    assert_equal(logits(nc.load(tmp_path, "cpu")), logits(model))


def test_what_a_dialect_cannot_say_is_told(tmp_path):
    model = tiny("llama")
    nc.quantize_model(model.model.layers[0].self_attn.k_proj, "nvfp4")  # with a global scale of its own
    nc.quantize_model(model, "nvfp4", "nvfp4")
    with pytest.warns(UserWarning) as caught:
        nc.save(model, tmp_path)
    assert "cannot say nvfp4 with dynamic nvfp4 inputs" in str(caught[0].message)
    assert "vLLM misreads" in str(caught[1].message)


@pytest.mark.parametrize(
    ("make", "dialect", "message"),
    [
        (lambda: nc.quantize_model(tiny("llama"), "fp8_e5m2"), "compressed-tensors", "holds only"),
        (lambda: nc.quantize_model(tiny("llama", intermediate_size=40), "nvfp4"), "modelopt", "multiple of 16"),
        (lambda: nc.load(CHECKPOINTS / "gptoss_mxfp4"), "modelopt", "holds only"),
        (lambda: nc.quantize_model(tiny("llama").to("meta"), "nvfp4"), "modelopt", "meta device"),
        (lambda: nc.quantize_model(nn.Linear(32, 8), "nvfp4"), "modelopt", "in a container"),
        (lambda: tiny("llama"), "gguf", "cannot write the dialect"),
    ],
)
def test_a_refused_save_leaves_nothing(make, dialect, message, tmp_path):
    with pytest.raises(nc.NarrowcastError, match=message):
        nc.save(make(), tmp_path / "out", dialect)
    assert list(tmp_path.iterdir()) == []


def test_files_are_replaced_only_on_request(cli, tmp_path):
    source, out = copy_of("base_bf16", tmp_path), tmp_path / "out"
    assert cli("convert", source, out, "--format", "mxfp4").code == 0
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "mine.txt").write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite"):
        nc.save(tiny("llama"), out)
    for arguments, message in [
        ((out,), "exists"),
        ((source, "--overwrite"), "holds the source"),
        ((source,), "holds the source"),
        ((tmp_path, "--overwrite"), "holds the source"),
        ((tmp_path / "notes", "--overwrite"), "not a checkpoint"),
    ]:
        assert message in cli("convert", source, *arguments, "--format", "nvfp4").err
    assert snapshot(tmp_path) == before
    assert cli("convert", source, out, "--format", "nvfp4", "--overwrite").code == 0
    assert nc.load_tensors(out)[f"{LAYER}.weight"].format == "nvfp4"
    assert {path.name for path in tmp_path.iterdir()} == {"base_bf16", "out", "notes"}


def test_convert_quantizes_reports_errors_and_carries_files(cli, tmp_path, device):
    source, out = copy_of("base_bf16", tmp_path), tmp_path / "out"
    for name in ("tokenizer.json", "templates/tool.jinja", "pytorch_model.bin", "original/a.pth", "original/params"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    result = cli("convert", source, out, "--format", "nvfp4", "--skip", "o_proj", "--device", device)
    carried = {"tokenizer.json", "templates/tool.jinja"}
    assert set(map(str, snapshot(out))) == carried | {"README.md", "config.json", "model.safetensors"}
    assert (out / "model.safetensors").stat().st_mode == (out / "config.json").stat().st_mode
    dense, weights = nc.load_tensors(source), packed(nc.load_tensors(out))
    errors = {f"{line.split()[0]}.weight": float(line.split()[-1]) for line in result.out.splitlines()}
    assert errors.keys() == weights.keys() == {name for name in dense if "_proj" in name and "o_proj" not in name}
    for name, weight in weights.items():
        assert errors[name] == pytest.approx(relative_error(weight.dequantize(torch.float32), dense[name]), abs=1e-4)
        assert errors[name] < 0.11
    qkv = [f"model.layers.0.self_attn.{part}_proj.weight" for part in "qkv"]
    assert len({weights[name].global_scale.item() for name in qkv}) == 1
    together = nc.quantize(torch.cat([dense[name] for name in qkv]), "nvfp4")
    assert_equal(torch.cat([weights[name].codes for name in qkv]), together.codes)


@pytest.mark.parametrize(
    ("model_type", "settings", "options"),
    [
        (
            "qwen3_moe",
            {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
            ["--activations", "mxfp8"],
        ),
        ("gpt_oss", {"num_local_experts": 3, "num_experts_per_tok": 2}, ["--dialect", "gpt-oss"]),
    ],
)
def test_convert_quantizes_experts(model_type, settings, options, cli, tmp_path):
    tiny(model_type, **settings).save_pretrained(tmp_path / "dense")
    assert cli("convert", tmp_path / "dense", tmp_path / "out", "--format", "mxfp4", *options).code == 0
    models = (
        nc.load(tmp_path / "out", "cpu", activations="checkpoint"),
        nc.load(tmp_path / "dense", "cpu", format="mxfp4"),
    )
    ours, direct = (model.model.layers[0].mlp.experts for model in models)
    assert_same_parts(ours.gate_up_proj, direct.gate_up_proj)
    assert ours.activations["down_proj"] == ("mxfp8" if "mxfp8" in options else None)


def test_convert_refuses(cli, tmp_path):
    broken = copy_of("base_bf16", tmp_path)
    edit_tensors(broken, lambda tensors: tensors[f"{LAYER}.weight"][0].fill_(torch.nan))
    for source, options, message in [
        (broken, ["--format", "mxfp4"], "up_proj.weight holds a NaN"),
        (BASE, [], "name a --format"),
        (CHECKPOINTS / "ct_nvfp4", ["--format", "mxfp4"], "round it twice"),
        (BASE, ["--format", "nvfp4", "--activations", "nvfp4"], "need calibration"),
    ]:
        result = cli("convert", source, tmp_path / "out", *options)
        assert (result.code, result.out) == (1, "")
        assert message in result.err
    assert list(tmp_path.iterdir()) == [broken]


KILLED_MIDWAY = """
import os, sys
from narrowcast.checkpoints import shards
from narrowcast.cli import main

def save_then_die(*args, save_file=shards.save_file):
    save_file(*args)
    os.kill(os.getpid(), int(os.environ["SIGNAL"]))

shards.SHARD_BYTES, shards.save_file = 20_000, save_then_die
main()
"""


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_killing_convert_leaves_the_source_and_earlier_output(stop, tmp_path, monkeypatch):
    source, out = copy_of("ct_nvfp4", tmp_path), copy_of("ct_mxfp4", tmp_path)
    before = snapshot(source), snapshot(out)
    monkeypatch.setenv("SIGNAL", str(int(stop)))
    done = subprocess.run([sys.executable, "-c", KILLED_MIDWAY, "convert", source, out, "--overwrite"])
    assert done.returncode == (-stop if stop == signal.SIGKILL else 128 + stop)
    assert (snapshot(source), snapshot(out)) == before
    drafts = list(tmp_path.glob("*.partial-*"))
    assert len(drafts) == (stop == signal.SIGKILL)
    for draft in drafts:
        with pytest.raises(nc.CheckpointError):
            nc.load_tensors(draft)


def test_convert_holds_one_shard_at_a_time(cli, tmp_path, monkeypatch):
    import gc

    def count_then_save(tensors, *args):
        alive = {
            each.data_ptr(): each.nbytes
            for each in gc.get_objects()
            if type(each) is torch.Tensor and each.dtype == torch.uint8 and each.is_cpu
        }
        held.append(sum(alive.values()))
        save_file(tensors, *args)

    held = []
    monkeypatch.setattr(shards, "SHARD_BYTES", 30_000)
    monkeypatch.setattr(shards, "save_file", count_then_save)
    assert cli("convert", BASE, tmp_path, "--format", "mxfp8", "--device", "cpu").code == 0
    assert len(held) > 5
    assert max(held) - min(held) < 60_000  # of 200 kB in all


def test_inspect(cli, tmp_path):
    summary = json.loads(cli("inspect", CHECKPOINTS / "ct_mixed", "--target", "sm_90", "--json").out)
    tensors = nc.load_tensors(CHECKPOINTS / "ct_mixed")
    assert (summary["dialect"], summary["target"]) == ("compressed-tensors", "sm_90")
    assert summary["bytes"] == sum(tensor.nbytes for tensor in tensors.values())
    groups = {group["format"]: group for group in summary["formats"]}
    fp8, fp4 = groups["fp8_e4m3:row"], groups["nvfp4"]
    assert (fp8["tensors"], fp8["runs"]["activations"], fp8["runs"]["level"]) == (8, "fp8_e4m3:row", "native")
    assert (fp4["tensors"], fp4["runs"]["activations"], fp4["runs"]["level"]) == (5, "bf16", "emulated")
    assert fp4["bits_per_weight"] == pytest.approx(4.5, abs=0.01)
    assert "with nvfp4 inputs: native" in cli("inspect", CHECKPOINTS / "ct_mixed", "--target", "sm_100").out

    folder = copy_of("ct_nvfp4", tmp_path)  # values are not read
    edit_tensors(folder, lambda tensors: tensors[f"{LAYER}.weight_global_scale"].fill_(torch.nan))
    assert cli("inspect", folder).code == 0
    edit_tensors(folder, lambda tensors: tensors.pop(f"{LAYER}.weight_scale"))
    assert "weight_scale is missing" in cli("inspect", folder).err


@pytest.mark.parametrize("name", [*QUANTIZED, "base_bf16", "comfy/nvfp4.safetensors", "comfy/fp8.safetensors"])
def test_inspect_counts_what_is_read(name, cli):
    summary, tensors = json.loads(cli("inspect", CHECKPOINTS / name, "--json").out), nc.load_tensors(CHECKPOINTS / name)
    assert sum(group["bytes"] for group in summary["formats"]) == sum(each.nbytes for each in packed(tensors).values())


def test_a_compiled_model_is_saved_under_its_own_names(tmp_path):
    model = nc.load(CHECKPOINTS / "ct_nvfp4_qwen3moe", "cpu", activations="checkpoint")
    nc.save(model, tmp_path / "eager")
    model.model.layers[0] = torch.compile(model.model.layers[0])
    nc.save(torch.compile(model), tmp_path / "compiled")
    assert saved_in(tmp_path / "compiled") == saved_in(tmp_path / "eager")


def test_the_current_folder_is_not_replaced_under_the_shell(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "name a new folder inside it" in cli("convert", CHECKPOINTS / "ct_nvfp4", ".").err
    assert cli("convert", CHECKPOINTS / "ct_nvfp4", "out").code == 0
