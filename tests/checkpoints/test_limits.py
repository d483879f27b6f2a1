import json
import logging
import os
import types

import pytest
import torch
from checkpoint_helpers import CHECKPOINTS, copy_of, edit_config, edit_settings, edit_tensors
from safetensors.torch import save_file

import narrowcast as nc
from narrowcast.checkpoints import dialects, hub, limits
from narrowcast.integrations.transformers.converting import convert


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_labels": 10**9}, "num_labels = 1000000000; the limit is 250,000"),
        ({"num_hidden_layers": 10**8}, "num_hidden_layers = 100000000; the limit is 10,000"),
        ({"vision_config": {"depths": [2, 1e8]}}, "depths = 100000000.0"),
        ({"first_k_dense_replace": 10**9}, "first_k_dense_replace"),
        ({"a": nested(100)}, "levels of nesting"),
        ({"num_hidden_layers": 10_000}, "far larger model than the 21 tensors"),
        ({"vocab_size": 10**8}, r"\(48, 128\), but config.json implies \(100000000, 128\)"),
    ],
)
def test_a_config_that_asks_for_too_much(change, message, tmp_path):
    folder = copy_of("base_bf16", tmp_path)
    edit_config(folder, lambda config: config.update(change))
    with pytest.raises(nc.CheckpointError, match=message):
        convert(folder, tmp_path / "out", "nvfp4")
    assert list(tmp_path.iterdir()) == [folder]


def test_large_settings_of_real_models_pass():
    sizes = {"intermediate_size_per_layer": [16_384], "max_position_embeddings": 10_485_760, "num_labels": 21_843}
    limits.check_config("config.json", sizes | {"num_experts": 16_384, "rope_theta": 10**9, "seed": 2**63})


def test_tables_that_no_file_holds_are_bounded(cli, tmp_path):
    from transformers import GPTNeoConfig, GPTNeoForCausalLM

    sizes = {"vocab_size": 8, "hidden_size": 16, "num_layers": 1, "num_heads": 1, "attention_types": [[["global"], 1]]}
    GPTNeoForCausalLM(GPTNeoConfig(**sizes)).save_pretrained(folder := tmp_path / "neo")
    edit_config(folder, lambda config: config.update(max_position_embeddings=100_000))  # its mask has the square
    edit_tensors(folder, lambda tensors: tensors.update({"transformer.wpe.weight": torch.zeros(100_000, 16)}))
    assert "tables that no file holds" in cli("convert", folder, tmp_path / "out", "--format", "nvfp4").err


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_file_past_its_limit_is_not_read(name, tmp_path):
    path = copy_of("base_bf16", tmp_path) / name
    path.write_bytes((90_000_000).to_bytes(8, "little") + b"{")
    os.truncate(path, 10**8)
    with pytest.raises(nc.CheckpointError, match=f"{name} has .* bytes; the limit is 32,000,000"):
        nc.load_tensors(path.parent)


def test_a_long_name(tmp_path):
    folder = copy_of("base_bf16", tmp_path)
    edit_tensors(folder, lambda tensors: tensors.update({"a." * 1000: torch.ones(1)}))
    with pytest.raises(nc.CheckpointError, match="2,000 characters; the limit is 1,000"):
        nc.load_tensors(folder)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r"(.|.|..)*\d{9}", "seconds for matching"),
        ("((a{1000}){1000}){1000}", "10,000 repeats"),
        ("a|" * 200_000, "characters of regexes"),
        ("(" * 5_000 + ")" * 5_000, "no regex"),
    ],
    ids=["backtracking", "repeats", "length", "nesting"],
)
def test_a_regex_cannot_hang(pattern, message, tmp_path, monkeypatch):
    def add_group(settings):
        usual = settings["config_groups"]["group_0"]
        settings["config_groups"]["other"] = usual | {"targets": [f"re:{pattern}"], "input_activations": None}

    monkeypatch.setattr(limits, "PATTERN_SECONDS", 0.1)
    edit_settings(folder := copy_of("ct_fp8_dynamic", tmp_path), add_group)
    with pytest.raises(nc.CheckpointError, match=message):
        nc.load_tensors(folder)


def test_a_regex_may_look_ahead():
    patterns = limits.Patterns([r"(?!mtp).*\.(q|k)_proj$", r".*layers\.\d{1,2}\."])
    found = [patterns.first_match(name) for name in ("a.q_proj", "mtp.q_proj", "mtp.layers.12.q_proj")]
    assert found == [r"(?!mtp).*\.(q|k)_proj$", None, r".*layers\.\d{1,2}\."]


def test_other_libraries_log_no_escape_codes(cli, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [caplog.handler])
    folder = copy_of("base_bf16", tmp_path)
    edit_config(folder, lambda config: config["rope_parameters"].update(rope_type="\x1b]0;x\x07"))
    with caplog.at_level(logging.WARNING, "transformers"):
        result = cli("convert", folder, tmp_path / "out", "--format", "nvfp4")
    assert (result.code, "\x1b" in result.err + "".join(caplog.messages)) == (1, False)


def test_errors_and_warnings_quote_no_escape_codes(tmp_path):
    folder = copy_of("base_bf16", tmp_path)
    edit_tensors(folder, lambda tensors: tensors.update({"\x1b[2J.bias": torch.ones(1)}))
    with pytest.warns(UserWarning, match=r"use \\x1b\[2J\.bias"):
        convert(folder, tmp_path / "out", "mxfp8")
    edit_tensors(folder, lambda tensors: tensors.update({"\x1b[2J.weight_scale": torch.ones(1)}))
    with pytest.raises(nc.CheckpointError, match=r"^\\x1b\[2J\.weight_scale"):
        nc.load_tensors(folder)


def test_a_path_that_is_not_utf8(tmp_path):
    folder = copy_of("base_bf16", tmp_path).rename(tmp_path / os.fsdecode(b"mod\xe8le"))
    with pytest.raises(nc.CheckpointError, match="is not UTF-8"):
        nc.load_tensors(folder)


def stand_in_hub(monkeypatch, snapshot_download):
    monkeypatch.setattr(hub.extras, "require", lambda *_: types.SimpleNamespace(snapshot_download=snapshot_download))


def test_a_hub_error_keeps_its_cause(cli, monkeypatch):
    def refuse(*_, **__):
        raise OSError("401 Client Error.\n\nCannot access gated repo.\nPlease log in.")

    stand_in_hub(monkeypatch, refuse)
    assert "Cannot access gated repo. Please log in." in cli("inspect", "owner/model").err


def test_inspect_reads_a_cached_model_without_asking_for_its_headers(cli, monkeypatch):
    stand_in_hub(monkeypatch, lambda *_, **__: CHECKPOINTS / "ct_nvfp4")
    assert json.loads(cli("inspect", "owner/model", "--json").out)["dialect"] == dialects.DEFAULT_DIALECT


@pytest.mark.parametrize("has_both_layouts", [False, True])
def test_mistrals_layout_is_downloaded_if_it_is_the_only_one(has_both_layouts, tmp_path, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    names = ["consolidated.safetensors", *["model.safetensors"] * has_both_layouts]

    def download(_, allow_patterns, ignore_patterns, **options):
        for name in filter_repo_objects(names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            save_file({name: torch.ones(1)}, tmp_path / name)
        return tmp_path

    stand_in_hub(monkeypatch, download)
    assert list(nc.load_tensors("owner/model")) == [path.name for path in tmp_path.iterdir()] == names[-1:]
