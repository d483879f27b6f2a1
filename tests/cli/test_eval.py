import json

import pytest
import torch
from checkpoint_helpers import with_tokenizer

import narrowcast as nc

IDS = torch.randint(48, (100,), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def model(tmp_path):
    return with_tokenizer("base_bf16", tmp_path)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(f"w{each}" for each in IDS.tolist()), "utf-8-sig", newline="\r\n")
    return tmp_path / "text.txt"


def test_formats_are_compared_in_a_table_a_report_and_a_chart(cli, model, text, tmp_path):
    outputs = ("--json", tmp_path / "report.json", "--chart", tmp_path / "chart.SVG")
    result = cli(
        "eval",
        model,
        "--text",
        text,
        "--format",
        "NVFP4,mxfp8",
        "--length",
        32,
        "--worst",
        2,
        "--device",
        "cpu",
        *outputs,
    )
    assert result.code == 0, result.err
    dense, narrow, wide = json.loads((tmp_path / "report.json").read_text())["models"]
    score = nc.evaluate(nc.load(model, "cpu", format="nvfp4"), IDS.split(32), nc.load(model, "cpu"))
    assert (narrow["tokens"], narrow["kl"], dense["perplexity"]) == (96, score.kl, score.reference_perplexity)
    assert (narrow["bits"], wide["bits"], dense["bits"]) == (pytest.approx(4.5, abs=0.01), 8.25, None)
    assert narrow["bytes"] < wide["bytes"] < dense["bytes"]
    assert wide["kl"] < narrow["kl"]
    assert narrow["prompt_speed"] > 0
    assert len(narrow["layers"]) == 14
    assert f"{score.kl:.4f} ± {score.kl_error:.4f}" in result.out.splitlines()[2]
    assert result.out.count("model.layers.") == 4
    assert ">mxfp8<" in (tmp_path / "chart.SVG").read_text()


def test_a_checkpoint_alone_and_against_a_reference(cli, model, text, tmp_path):
    quantized = with_tokenizer("ct_nvfp4", tmp_path)
    options = ("--text", text, "--length", 16, "--samples", 2, "--no-speed", "--worst", 0)
    alone, compared = cli("eval", quantized, *options), cli("eval", quantized, "--reference", model, *options)
    assert alone.out.splitlines()[0].split() == ["Model", "Size", "Bits", "Perplexity"]
    titles = [line.split()[1:] for line in compared.out.splitlines() if line.startswith("Model")]
    assert sum(titles, []) == ["Size", "Bits", "Perplexity", "KL", "KL", "p99", "Top-1"]  # noqa: RUF017
    assert max(map(len, compared.out.splitlines())) <= 80
    assert "30 tokens" in alone.err


def test_models_with_different_tokenizers_are_not_compared(cli, model, text, tmp_path):
    vocabulary = with_tokenizer("ct_nvfp4", tmp_path) / "tokenizer.json"
    vocabulary.write_text(vocabulary.read_text().replace('"w1', '"other1'))
    assert "different tokenizers" in cli("eval", model, vocabulary.parent, "--text", text).err
    vocabulary.unlink()
    assert cli("eval", model, vocabulary.parent, "--text", text, "--length", 16, "--no-speed").code == 0


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", (), "too little text"),
        (b"w1 \xff w2", (), "not UTF-8"),
        ("w1 w2".encode("utf-16"), (), "not UTF-8"),
        (b"w1 w2", ("--format", "int4"), "unknown format"),
        (b"w1 w2", ("--chart", "chart.gif"), ".svg or .png"),
        (b"w1 w2", ("--json", "text.txt"), "different files"),
        (b"w1 w2", ("--json", "absent/report.json"), "folder does not exist"),
        (b"w1 w2", ("--text", "absent.txt"), "not a file"),
    ],
)
def test_bad_input_gets_one_line(cli, model, text, content, options, message, monkeypatch):
    monkeypatch.chdir(text.parent)
    text.write_bytes(content)
    result = cli("eval", model, "--text", text, *options)
    assert (result.code, result.out) == (1, "")
    assert message in result.err
    assert text.read_bytes() == content


def test_compute_settings_are_compared_on_rows_long_enough_to_take_them(cli, model, tmp_path):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 128}))
    (text := tmp_path / "long.txt").write_text(" ".join(f"w{each}" for each in IDS.repeat(2).tolist()))
    command = ("eval", model, "--text", text, "--format", "nvfp4", "--device", "cpu", "--no-speed", "--worst", 0)
    result = cli(*command, "--compute", "Exact,int8", "--compute", "fp8", "--json", tmp_path / "report.json")
    assert result.code == 0, result.err
    _, *rows = json.loads((tmp_path / "report.json").read_text())["models"]
    assert [row["name"] for row in rows] == ["nvfp4", "nvfp4, int8", "nvfp4, fp8"]
    assert len({row["kl"] for row in rows}) == 3
    assert "from 128 tokens a row" in cli(*command, "--compute", "int8", "--length", 32).err
