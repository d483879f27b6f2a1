"""What we write, as others meet it: in plain transformers, on the hub, and on Windows."""

import json
import os
import pathlib
import subprocess
import sys

import model_sweep
import pytest
import torch
from checkpoint_helpers import CHECKPOINTS, copy_of, logits, settings_of, tiny
from helpers import relative_error
from huggingface_hub import ModelCard
from safetensors import safe_open
from transformers import AutoModelForCausalLM

import narrowcast as nc
from narrowcast.checkpoints import hub
from narrowcast.integrations import config

MOE = {"num_experts_per_tok": 2, "num_local_experts": 3}
QWEN = {"num_experts_per_tok": 2, "num_experts": 3, "moe_intermediate_size": 64, "num_hidden_layers": 2}


@pytest.fixture(autouse=True)
def plain_transformers(monkeypatch):
    monkeypatch.setattr(config, "is_registered", False)


@pytest.mark.filterwarnings("ignore:.*cannot say")
@pytest.mark.parametrize(
    ("kind", "settings", "format", "options", "dialect"),
    [
        ("qwen3_moe", QWEN, "nvfp4", {}, None),
        ("qwen3_moe", QWEN, "mxfp4", {"skip": ["lm_head", "experts"]}, None),
        ("qwen3_moe", QWEN, "mxfp4", {"formats": {"model.layers.1": "fp8:row"}}, None),
        ("gpt_oss", MOE, "mxfp4", {}, None),
        ("granitemoe", MOE, "fp8:row", {}, None),
        ("gpt2", {}, "nvfp4", {}, None),
        ("llama", {}, "fp8:128x128", {}, "modelopt"),
        ("llama", {}, "mxfp8", {}, "modelopt"),
        ("llama", {}, "fp8", {}, "comfyui"),
    ],
)
def test_what_transformers_would_misread_fails_there_and_opens_with_us(
    kind, settings, format, options, dialect, tmp_path
):
    model = nc.quantize_model(tiny(kind, **settings), format, **options)
    nc.save(model, tmp_path / "saved", dialect)
    model.save_pretrained(tmp_path / "pretrained")
    for folder in [tmp_path / "saved", *[tmp_path / "pretrained"] * (dialect is None)]:
        with pytest.raises(ValueError, match="narrowcast"):
            AutoModelForCausalLM.from_pretrained(folder)
        assert relative_error(logits(nc.load(folder, "cpu")), logits(model)) < 1e-5
    nc.register()
    assert relative_error(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "saved")), logits(model)) < 1e-5


def test_dbrxs_flat_stacks_are_marked_too(tmp_path):
    nc.save(nc.quantize_model(model_sweep.build("dbrx"), "fp8:row"), tmp_path)
    with pytest.raises(ValueError, match="stacks of experts"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_mark_goes_when_its_cause_does(cli, tmp_path):
    assert cli("convert", CHECKPOINTS / "ct_fp8_dynamic", tmp_path / "marked", "--dialect", "modelopt").code == 0
    assert cli("convert", tmp_path / "marked", tmp_path / "back").code == 0
    assert ["narrowcast" in (tmp_path / at / "config.json").read_text() for at in ("marked", "back")] == [True, False]


def test_llama_4s_nvfp4_experts_are_read_rightly_and_so_not_marked(tmp_path):
    model = tiny("llama4_text", num_local_experts=3, intermediate_size_mlp=64).bfloat16()
    nc.save(nc.quantize_model(model, "nvfp4"), tmp_path)
    assert relative_error(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model)) < 0.03


def test_gpt_oss_gets_its_own_dialect(cli, tmp_path):
    tiny("gpt_oss", **MOE).save_pretrained(tmp_path / "dense")
    nc.save(nc.load(CHECKPOINTS / "gptoss_mxfp4"), tmp_path / "saved")
    assert cli("convert", tmp_path / "dense", tmp_path / "converted", "--format", "mxfp4").code == 0
    assert cli("convert", tmp_path / "converted", tmp_path / "again").code == 0
    assert {settings_of(tmp_path / name)["quant_method"] for name in ("saved", "converted", "again")} == {"mxfp4"}


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_each_run_writes_the_same_bytes(cli, tmp_path):
    arguments = ("--format", "nvfp4", "--formats", "down_proj=fp8:row", "--device", "cpu")
    assert cli("convert", CHECKPOINTS / "base_bf16", tmp_path / "a", *arguments).code == 0
    command = [sys.executable, "-m", "narrowcast", "convert", CHECKPOINTS / "base_bf16", tmp_path / "b", *arguments]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"PYTHONHASHSEED": "1"})
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b")


def test_metadata_keeps_its_text_and_one_order(cli, tmp_path):
    from safetensors.torch import save_file

    metadata = {f"{at} é": 'a\x00\x1b\x7f\n"\\/😀' for at in range(9)}
    save_file({"a.weight": torch.ones(16, 16)}, tmp_path / "one.safetensors", metadata)
    for name in "ab":
        assert cli("convert", tmp_path / "one.safetensors", tmp_path / name, "--format", "fp8").code == 0
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b")
    with safe_open(tmp_path / "a" / "model.safetensors", "pt") as file:
        assert file.metadata() == metadata | {"format": "pt"}


CARD = """---
license: apache-2.0
tags: [chat, onnx]
base_model: owner/grandparent
model-index: [{name: a, results: []}]
---
# Base

Its own words.
"""


def test_the_card_names_base_format_recipe_and_usage(cli, tmp_path, monkeypatch):
    source = copy_of("base_bf16", tmp_path)
    (source / "README.md").write_text(CARD, "utf-8-sig", newline="\r\n")
    monkeypatch.setattr(hub, "download", lambda *_, **__: source)
    assert cli("convert", "owner/base", tmp_path / "a", "--format", "nvfp4", "--scale-rule", "mse").code == 0
    assert cli("convert", tmp_path / "a", tmp_path / "b", "--dialect", "modelopt").code == 0
    for name, dialect in {"a": "compressed-tensors", "b": "modelopt"}.items():
        card = ModelCard.load(tmp_path / name / "README.md")
        assert card.data.to_dict() == {
            "license": "apache-2.0",
            "base_model": "owner/base",
            "base_model_relation": "quantized",
            "tags": ["chat", "narrowcast", dialect, "nvfp4"],
        }
        for part in ("14 layers in nvfp4", "--scale-rule mse", "vllm serve", "nc.load", "Its own words."):
            assert card.text.count(part) == 1


@pytest.mark.parametrize("card", [None, "No header.", "---\n: [\n---\nA broken header."])
def test_the_card_of_a_local_model_names_no_path(card, cli, tmp_path):
    source = copy_of("base_bf16", tmp_path)
    if card:
        (source / "readme.md").write_text(card)
    assert cli("convert", source, tmp_path / "out", "--format", "mxfp4").code == 0
    written = ModelCard.load(tmp_path / "out" / "README.md")
    assert (written.data.base_model, str(tmp_path) in written.content) == (None, False)
    assert "`base_bf16`" in written.text and (card or "") in written.text
    assert not (tmp_path / "out" / "readme.md").exists()


@pytest.mark.parametrize(
    ("card", "message"), [(b"---\nlicense: [mit\n---\n", "with any licence"), (b"caf\xe9", "not all UTF-8")]
)
def test_what_a_card_loses_is_named(card, message, cli, tmp_path):
    source = copy_of("base_bf16", tmp_path)
    (source / "README.md").write_bytes(card)
    assert message in cli("convert", source, tmp_path / "out", "--format", "mxfp4").err


def test_the_card_of_a_cached_model_names_its_hub_id(cli, tmp_path):
    source = copy_of("base_bf16", tmp_path / "models--an-owner--base-1.5/snapshots")
    assert cli("convert", source, tmp_path / "out", "--format", "mxfp4").code == 0
    assert ModelCard.load(tmp_path / "out" / "README.md").data.base_model == "an-owner/base-1.5"


def test_overwrite_names_all_that_it_removes(cli, tmp_path):
    source, out = copy_of("ct_nvfp4", tmp_path), tmp_path / "out"
    (source / "extra").mkdir()
    (source / "extra" / "kept.txt").touch()
    assert cli("convert", source, out, "--dialect", "modelopt").code == 0
    mine = ["extra/notes.txt", "model.fp16.safetensors", "model_card.md", "modeling_mine.py"]
    for name in mine:
        (out / name).touch()
    assert f"also removes {', '.join(mine)}\n" in cli("convert", source, out, "--overwrite").err


def test_saving_needs_nothing_that_windows_lacks(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "chown")
    monkeypatch.setattr(pathlib.Path, "is_mount", None)
    model = nc.quantize_model(tiny("llama"), "nvfp4")
    for _ in ("an empty folder", "a checkpoint"):
        nc.save(model, tmp_path, overwrite=True)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "llama"
