"""Every command, once. `make test-windows` runs these under Wine; `make test` does not."""

import io
import json
import re
import subprocess
import sys
import urllib.request

import pytest
from generation_helpers import save_byte_model
from peft import LoraConfig, get_peft_model

import narrowcast as nc

CPU = ("--device", "cpu")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_byte_model(tmp_path_factory.mktemp("models") / "modèle 一")


@pytest.fixture
def succeeds(cli):
    def run(*arguments):
        result = cli(*arguments)
        assert result.code == 0, result.err
        return result.out

    return run


def test_convert_inspect_and_eval(succeeds, model, tmp_path):
    text = tmp_path / "text.txt"
    text.write_bytes("\ufeffCafé, 東京.\r\n".encode() * 40)
    succeeds("convert", model, tmp_path / "out", "--format", "mxfp4")
    succeeds(
        "convert", model, tmp_path / "out", "--format", "nvfp4", "--overwrite", "--calibrate", text, "--length", 16
    )
    assert "nvfp4" in succeeds("inspect", tmp_path / "out")
    assert "perplexity" in succeeds("eval", tmp_path / "out", "--text", text, *CPU).lower()


def test_merge(succeeds, model, tmp_path):
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(nc.load(model), config).save_pretrained(tmp_path / "adapter")
    succeeds("merge", model, tmp_path / "adapter", tmp_path / "merged", "--dense", *CPU)
    assert not nc.load_tensors(tmp_path / "merged")[name := "model.layers.0.self_attn.q_proj.weight"].equal(
        nc.load_tensors(model)[name]
    )


def test_generate_writes_utf8_to_a_pipe(succeeds, model):
    arguments = ["generate", str(model), "--format", "nvfp4", "--prompt", "東京", "--max-new-tokens", "16", *CPU]
    piped = subprocess.run([sys.executable, "-m", "narrowcast", *arguments], capture_output=True, input=b"", check=True)
    assert piped.stdout.decode().splitlines() == succeeds(*arguments).splitlines()


def test_chat(succeeds, model, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    assert succeeds("chat", model, "--format", "nvfp4", "--max-new-tokens", 8, *CPU).strip()


def test_serve(model):
    command = [sys.executable, "-m", "narrowcast", "serve", str(model), "--format", "nvfp4", "--port", "0", *CPU]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, encoding="utf-8", **pipes) as server:
        try:
            url = next(found[0] for line in server.stdout if (found := re.search(r"http://127\.0\.0\.1:\d+/v1", line)))
            body = json.dumps({"model": str(model), "prompt": "Hello", "max_tokens": 4}).encode()
            request = urllib.request.Request(f"{url}/completions", body, {"Content-Type": "application/json"})
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as answer:
                assert json.load(answer)["usage"]["completion_tokens"] > 0
        finally:
            server.kill()


def test_support_and_doctor(succeeds):
    assert "gfx942" in succeeds("support")
    assert "  ok " in succeeds("doctor")


def test_bench_and_tune(succeeds, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    sizes = ("--format", "nvfp4", "--shapes", "64x64", "--rows", 1, *CPU)
    assert json.loads(succeeds("bench", *sizes, "--json", "--out", tmp_path / "run.json"))["results"]
    assert "nvfp4 64x64" in succeeds("tune", *sizes)


@pytest.mark.parametrize("arch", ["avx2", "sm_89"])
def test_build(succeeds, arch, tmp_path):
    model = save_byte_model(tmp_path / "model")
    assert "built" in succeeds(
        "build", "--arch", arch, "--model", model, "--format", "mxfp8", "--out", tmp_path / "out"
    )
