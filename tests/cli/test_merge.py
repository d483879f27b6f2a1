import json
import math
import re
import shlex
from pathlib import Path

import pytest
from adapter_helpers import HELD_OUT, SAMPLES, adapt
from checkpoint_helpers import logits, packed, with_tokenizer
from helpers import ROOT, assert_equal, relative_error
from transformers import AutoTokenizer

import narrowcast as nc


@pytest.fixture
def adapted(tmp_path):
    """Trained on a dense checkpoint that was quantized as it loaded."""
    model = adapt(nc.load(with_tokenizer("base_bf16", tmp_path), "cpu", format="nvfp4"), 0.2)
    model.save_pretrained(tmp_path / "adapter")
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in SAMPLES.tolist()))
    return model


def test_it_writes_what_the_function_makes_with_the_adapters_own_chat_template(cli, adapted, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "base_bf16")
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path / "adapter")
    options = ("--format", "nvfp4", "--calibrate", tmp_path / "data.jsonl", "--device", "cpu")
    result = cli("merge", tmp_path / "adapter", tmp_path / "out", *options)
    assert result.code == 0, result.err
    merged, report = nc.merge_lora(adapted, SAMPLES)
    assert f"lost {report.lost:.1%}" in result.out
    assert_equal(logits(nc.load(tmp_path / "out", "cpu")), logits(merged))
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tokenizer.chat_template


def test_a_dense_merge_into_a_named_model(cli, adapted, tmp_path):
    nc.save(nc.load(tmp_path / "base_bf16", "cpu", format="nvfp4"), tmp_path / "packed")
    result = cli("merge", tmp_path / "packed", tmp_path / "adapter", tmp_path / "out", "--dense", "--device", "cpu")
    assert result.code == 0, result.err
    merged = nc.load(tmp_path / "out", "cpu")
    assert not packed(merged.state_dict())
    assert relative_error(logits(merged), logits(adapted)) < 0.03  # bf16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("adapter", "out", "--format", "nvfp4", "--calibrate", "data.jsonl", "--max-loss", 0), "nothing was changed"),
        (("base_bf16", "out"), "is no adapter"),
        (("adapter", "out", "--samples", 4), "need --calibrate"),
        (("adapter", "out", "--calibrate", "absent.txt"), "not a file"),
        (("adapter", "base_bf16", "--overwrite"), "holds the source"),
        (("adapter", "adapter", "--overwrite"), "adapter"),
    ],
)
def test_a_refusal_leaves_nothing_behind(cli, adapted, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    result = cli("merge", *arguments)
    assert (result.code, result.out) == (1, "")
    assert message in result.err
    assert sorted(tmp_path.rglob("*")) == before


def test_eval_scores_a_model_with_its_adapter(cli, adapted, tmp_path):
    base, data = tmp_path / "base_bf16", tmp_path / "held_out.json"
    data.write_text(json.dumps(HELD_OUT[:4].tolist()))
    options = ("--text", data, "--no-speed", "--device", "cpu", "--json", tmp_path / "report.json", "--format", "nvfp4")
    expected = nc.evaluate(adapted, HELD_OUT[:4], nc.load(base, "cpu")).kl
    for model in ((base, "--adapter", tmp_path / "adapter"), (tmp_path / "adapter",)):
        result = cli("eval", *model, "--reference", base, *options)
        assert result.code == 0, result.err
        assert json.loads((tmp_path / "report.json").read_text())["models"][1]["kl"] == pytest.approx(expected)


def test_the_manual_goes_from_a_chat_dataset_through_trl_to_a_merged_model(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    base = with_tokenizer("base_bf16", tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(base, eos_token="w2", pad_token="w0")
    tokenizer.chat_template = "{% for message in messages %}w1 {{ message.content }} w2 {% endfor %}"
    tokenizer.save_pretrained(base)
    chats = [[{"role": "user", "content": f"w{at}"}, {"role": "assistant", "content": "w7 w8 w9"}] for at in range(48)]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    section = (ROOT / "docs" / "training.md").read_text().partition("## From a chat dataset")[2]
    script, commands = re.findall(r"```\w+\n(.*?)```", section, re.S)[:2]
    exec(script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", base.name), {})
    for command in commands.splitlines()[:2]:
        result = cli(*shlex.split(command)[1:], *(["--max-new-tokens", 4] if "generate" in command else []))
        assert result.code == 0, result.err
    models = (nc.load(base, format="nvfp4"), nc.load("adapter", format="nvfp4"), nc.load("tuned-nvfp4"))
    before, adapted, merged = (math.log(nc.evaluate(each, chats, tokenizer=tokenizer).perplexity) for each in models)
    assert adapted < 0.9 * before
    assert before - merged > 0.9 * (before - adapted)
    assert len(packed(models[2].state_dict())) == 14
