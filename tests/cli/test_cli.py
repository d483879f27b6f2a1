import functools
import json
import shutil
import subprocess
import sys

import pytest
from checkpoint_helpers import edit_config
from helpers import GOLDEN

from narrowcast.generation import decoding


@pytest.fixture
def tiny_model(tmp_path):
    """A golden checkpoint with a tokenizer of 48 words, saved with a byte-order mark."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = shutil.copytree(GOLDEN / "checkpoints" / "base_bf16", tmp_path / "model")
    tokenizer = Tokenizer(models.WordLevel({f"w{index}\x1b[0m": index for index in range(48)}, "w0\x1b[0m"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), "utf-8-sig")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}', "utf-8-sig")
    return folder


def test_a_real_model_in_nvfp4_knows_the_capital_of_france():
    command = ["generate", "HuggingFaceTB/SmolLM2-135M-Instruct", "--format", "nvfp4", "--max-new-tokens", "8"]
    done = subprocess.run(
        [sys.executable, "-m", "narrowcast", *command, "--prompt", "What is the capital of France?"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("The capital of France is Paris")
    for part in ("210 nvfp4 layers at 4.50 bits", "tokens/s", "kernels: linear on"):
        assert part in done.stderr


def test_generate_from_a_folder_is_greedy_and_prints_no_control_characters(cli, tiny_model, device):
    command = (
        "generate",
        tiny_model,
        "--format",
        "MXFP4",
        "--prompt",
        "a b",
        "--max-new-tokens",
        5,
        "--device",
        device,
        "--no-compile",
    )
    first, second = cli(*command), cli(*command)
    assert (first.code, first.out) == (0, second.out)
    assert r"\x1b[0m" in first.out
    assert "\x1b" not in first.out
    assert "14 mxfp4 layers" in first.err


def test_generate_writes_the_same_text_compiled(cli, tiny_model, device, monkeypatch, fresh_dynamo):
    if device.type == "cpu":  # Inductor would need a C++ compiler, and a minute
        monkeypatch.setattr(decoding, "Decoder", functools.partial(decoding.Decoder, backend="eager"))
    edit_config(tiny_model, lambda config: config.update(dtype="float32"))  # so that no near tie flips
    command = (
        "generate",
        tiny_model,
        "--format",
        "nvfp4",
        "--prompt",
        "a b",
        "--max-new-tokens",
        6,
        "--device",
        device,
    )
    fast, eager = cli(*command, *(["--compile"] if device.type == "cpu" else [])), cli(*command, "--no-compile")
    assert (fast.code, fast.out) == (0, eager.out)
    assert ("compiled in" in fast.err, "compiled in" in eager.err) == (True, False)
    edit_config(tiny_model, lambda config: config.update(model_type="gemma", architectures=None))
    assert "running eagerly" in cli(*command, "--compile").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--format", "fp5"], "unknown format 'fp5'"),
        (["--max-new-tokens", "0"], "at least 1"),
        (["--device", "abacus"], "not a device"),
        (["--prompt", ""], "empty"),
        (["--prompt", " "], "no tokens"),
        (["--prompt", "word " * 100], "context holds 64"),
    ],
)
def test_user_errors_are_one_line(cli, tiny_model, arguments, message):
    result = cli("generate", tiny_model, "--prompt", "hello", *arguments)
    assert (result.code, result.out) == (1, "")
    assert result.err.splitlines()[-1].startswith("error: ")
    assert message in result.err.splitlines()[-1]


def test_a_missing_folder_or_tokenizer(cli, tmp_path):
    assert (
        cli("generate", tmp_path / "absent", "--prompt", "hi").err
        == f"error: there is no folder {tmp_path / 'absent'}\n"
    )
    assert "has no tokenizer" in cli("generate", GOLDEN / "checkpoints" / "base_bf16", "--prompt", "hi").err


def test_a_usage_error_is_one_line(cli):
    assert cli("generate", "model") == (2, "", "error: Missing option '--prompt'.\n")


def test_bench(cli, device):
    command = ("bench", "--format", "nvfp4", "--shapes", "256x512", "--rows", "1,3", "--device", device)
    cells = json.loads(cli(*command, "--json").out)["cells"]
    assert [(cell["n"], cell["k"], cell["m"]) for cell in cells] == [(256, 512, 1), (256, 512, 3)]
    assert all(len(cell["microseconds"]) >= 2 and min(cell["microseconds"].values()) > 0 for cell in cells)
    assert "256x512" in cli(*command).out
    assert "--shapes takes a list" in cli("bench", "--shapes", "256").err


def test_bench_of_the_casts(cli, device):
    command = ("bench", "--casts", "--format", "fp8_e4m3", "--shapes", "32x256", "--device", device)
    assert [line.split()[0] for line in cli(*command).out.splitlines() if "32x256" in line] == ["rows", "silu_mul"]
    assert "covers fp8_e4m3" in cli("bench", "--casts", "--format", "mxfp6_e2m3").err
