import io
import json
import re
import shutil
import subprocess
import sys

import pytest
from checkpoint_helpers import edit_config
from generation_helpers import save_byte_model
from helpers import GOLDEN


@pytest.fixture
def tiny_model(tmp_path):
    """A golden checkpoint with a tokenizer of 48 words."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = shutil.copytree(GOLDEN / "checkpoints" / "base_bf16", tmp_path / "model")
    tokenizer = Tokenizer(models.WordLevel({f"w{index}\x1b[0m": index for index in range(48)}, "w0\x1b[0m"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    (folder / "tokenizer.json").write_text(tokenizer.to_str())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


@pytest.fixture
def byte_model(tmp_path):
    return save_byte_model(tmp_path / "bytes")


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


def test_the_fast_path_writes_the_same_text_and_each_prompt_is_answered(cli, tiny_model, device):
    edit_config(tiny_model, lambda config: config.update(dtype="float32"))  # so that no near tie flips
    command = ("generate", tiny_model, "--format", "nvfp4", "--max-new-tokens", 6, "--device", device)
    fast = cli(*command, "--prompt", "a b", "--prompt", "c")
    ordinary = [cli(*command, "--prompt", prompt, "--no-compile").out for prompt in ("a b", "c")]
    assert (fast.code, fast.out) == (0, "".join(ordinary))
    assert fast.out == cli(*command, "--prompt", "a b", "--prompt", "c", "--compile").out
    assert fast.err.splitlines()[-1].startswith("kernels: ")
    assert "warning" not in fast.err


def test_a_layer_may_have_its_own_format(cli, tiny_model):
    result = cli("generate", tiny_model, "--prompt", "a", "--format", "nvfp4", "--formats", "lm_head=fp8_e4m3:row")
    assert "15 fp8_e4m3:row, nvfp4 layers" in result.err


def test_the_models_stop_strings_end_the_text(cli, byte_model):
    command = ("generate", byte_model, "--prompt", "a", "--max-new-tokens", 30)
    whole = cli(*command).out
    stop = next(char for char in whole[1:] if char.isascii() and char.isalpha())
    (byte_model / "generation_config.json").write_text(json.dumps({"stop_strings": [stop]}))
    for flag in ("--compile", "--no-compile"):
        assert cli(*command, flag).out == whole[: whole.index(stop) + 1] + "\n"


def test_text_that_stdout_cannot_encode_is_spelled_out(cli, byte_model, monkeypatch):
    command = ("generate", byte_model, "--prompt", "é", "--max-new-tokens", 30)
    text = cli(*command).out
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert cli(*command).code == 0
    assert not text.isascii()
    assert written.getvalue() == text.encode("ascii", "backslashreplace")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("chat_template.jinja", "{{ messages }}".encode("utf-16"), "chat_template.jinja is not UTF-8"),
        ("chat_template.jinja", b"{{ messages + 1 }}", "chat template fails: can only concatenate"),
        ("chat_template.jinja", b"{% if %}", "chat template fails"),
        ("generation_config.json", b'{"repetition_penalty": -1.0}', "penalty"),
    ],
)
@pytest.mark.parametrize("command", [("generate", "--prompt", "a"), ("chat",)])
def test_a_bad_file_is_one_line(cli, byte_model, command, name, content, message, monkeypatch):
    (byte_model / name).write_bytes(content)
    monkeypatch.setattr(sys, "stdin", io.StringIO("hello\n"))
    result = cli(*command, byte_model)
    assert result.code == 1
    assert message in result.err.splitlines()[-1]


def chat(cli, monkeypatch, typed, *arguments):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8"))
    return cli("chat", *arguments, "--max-new-tokens", 4)


def test_chat_keeps_the_cache_and_survives_a_bad_line(cli, byte_model, monkeypatch):
    typed = b"\xef\xbb\xbfone\r\n\ncaf\xe9\n" + b"x" * 300 + b"\ntwo\n/clear\none\n/exit\nnever\n"
    result = chat(cli, monkeypatch, typed, byte_model)
    first = cli("generate", byte_model, "--prompt", "one", "--max-new-tokens", 4).out
    assert result.code == 0
    assert result.out.startswith(first)
    assert result.out.endswith(first)
    assert "not valid UTF-8" in result.err
    assert "context holds 128" in result.err
    counts = [tuple(map(int, each)) for each in re.findall(r"(\d+) of (\d+) tokens were cached", result.err)]
    assert len(counts) == 3
    assert counts[0][0] == 0
    assert counts[0][1] <= counts[1][0] < counts[1][1]


def test_chat_forgets_the_oldest_turns_when_the_context_is_full(cli, byte_model, monkeypatch):
    result = chat(cli, monkeypatch, (b"x" * 40 + b"\n") * 3, byte_model, "--kv-cache", "fp8_e4m3")
    assert (result.code, result.err.count("speed: ")) == (0, 3)
    assert "the first 2 messages are forgotten" in result.err


def test_chat_needs_a_template(cli, tiny_model):
    assert "has no chat template" in cli("chat", tiny_model).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--format", "fp5"], "unknown format 'fp5'"),
        (["--max-new-tokens", "0"], "at least 1"),
        (["--device", "abacus"], "not a device"),
        (["--prompt", ""], "empty"),
        (["--prompt", "caf\udce9"], "not valid UTF-8"),
        (["--kv-cache", "mxfp4"], "cache's format must be"),
        (["--kv-cache", "nvfp4", "--no-compile"], "needs the fast path"),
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


@pytest.mark.usefixtures("drafts_are_free")
def test_a_drafter_changes_only_the_tokens_a_pass(cli, byte_model, tiny_model):
    command = ("generate", byte_model, "--prompt", "abc", "--max-new-tokens", 17, "--device", "cpu")
    plain, drafted = cli(*command, "--no-compile"), cli(*command, "--draft", byte_model)
    assert (drafted.code, drafted.out) == (0, plain.out)
    assert float(re.search(r"([\d.]+) tokens a pass", drafted.err)[1]) > 4
    for draft, cause in ((tiny_model, "their tokenizers differ"), ("MTP", "has no such head")):
        refused = cli(*command, "--draft", draft)
        assert (refused.code != 0, cause in refused.err) == (True, True)
