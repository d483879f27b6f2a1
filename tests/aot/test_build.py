import json
import os
import runpy
import subprocess
import sys

import pytest
import torch
from helpers import GOLDEN, needs_gpu

from narrowcast.kernels.contract.launch import Launch
from narrowcast.targets import target_of
from narrowcast.targets.architectures import parse_architectures

MODEL = GOLDEN / "checkpoints" / "ct_nvfp4a16"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("9.0a 10.0a 7.5 12.0+PTX", "sm_90 sm_100 sm_75 sm_120"),
        ("8.0;8.6; 9.0;9.0a;", "sm_80 sm_86 sm_90"),
        ("Hopper;ampere Blackwell+Tegra Ada+PTX", "sm_90 sm_80 sm_86 sm_110 sm_89"),
        ("gfx942:xnack-;GFX90A:sramecc+:xnack-,gfx1201", "gfx942 gfx90a gfx1201"),
        ('"sm_90a, 120f, compute_89, 100-real"\r\n', "sm_90 sm_120 sm_89 sm_100"),
        ("7.0 gfx908", "sm_70 gfx908"),
    ],
)
def test_architecture_lists(text, expected):
    assert parse_architectures(text) == expected.split()


@pytest.mark.parametrize("text", ["9", "12", "9.0b", "H100", "gfx"])
def test_a_bad_architecture_lists_the_targets(text):
    with pytest.raises(ValueError, match="the targets are sm_75"):
        parse_architectures(f"8.0 {text}")


def test_a_dry_run_accounts_for_every_op_on_every_architecture(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.0 9.0a 10.0+PTX")
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx942:xnack-")
    result = cli("build", "--dry-run", "--out", tmp_path / "out")
    sections = {}
    for line in result.out.splitlines():
        if not line.startswith(" "):
            section = sections[line.partition(":")[0]] = []
        section.append(line)
    sections = {name: "\n".join(lines) for name, lines in sections.items()}
    assert list(sections) == ["sm_70", "sm_90", "sm_100", "gfx942"]
    assert all(op in text for text in sections.values() for op in ("linear", " quantize", "dequantize"))
    assert "sm_70 is not a listed target" in sections["sm_70"]
    assert [name for name, text in sections.items() if "hopper_fp4" in text] == ["sm_90"]
    assert [name for name, text in sections.items() if "scaled_dot" in text] == ["sm_100"]
    assert not (tmp_path / "out").exists()


def test_compute_adds_each_chips_own_rounding_and_product(cli):
    def ops(arch, *options):
        lines = cli("build", "--dry-run", "--arch", arch, "--model", MODEL, *options).out.splitlines()[1:]
        return {(line.split()[0], line.split()[3]) for line in lines}

    added = {arch: ops(arch, "--compute", "8BIT") - ops(arch) for arch in ("8.6", "9.0")}
    assert added["8.6"] == {("recast:", "recast"), ("int8_linear:", "int8_dot")}
    assert added["9.0"] >= {("recast:", "recast"), ("quantize:", "cast"), ("linear:", "hopper_fp8")}


def test_user_errors(cli):
    assert "compute must be" in cli("build", "--arch", "8.0", "--compute", "4bit").err
    assert "no architecture to build for" in cli("build", "--arch", " ").err
    assert "no quantized layers" in cli("build", "--arch", "8.0", "--model", GOLDEN / "checkpoints" / "base_bf16").err


SHARING_KERNELS = """
import triton, triton.language as tl
SIZE = tl.constexpr(4)
@triton.jit
def inner(x): return x + SIZE
@triton.jit
def shared(x): return shared(inner(x))
@triton.jit
def first(x): shared(x)
@triton.jit
def second(x): inner(shared(x))
"""


def test_a_kernels_cache_key_does_not_depend_on_what_ran_before(tmp_path):
    (tmp_path / "kernels.py").write_text(SHARING_KERNELS)

    def keys(*order):
        kernels = runpy.run_path(str(tmp_path / "kernels.py"))
        for name in order:
            kernels[name].run = lambda *_, kernel=kernels[name], **__: kernel.cache_key
        return {name: Launch(kernels[name], 1, (), {}).compile() for name in order}

    assert keys("first", "second") == keys("second", "first")


def python(*arguments, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def build_and_move(arch, folder):
    command = ("-m", "narrowcast", "build", "--arch", arch, "--model", MODEL, "--out", folder / "built")
    python(*command, CUDA_VISIBLE_DEVICES="", TRITON_CACHE_DIR=folder / "unused")
    return (folder / "built").rename(folder / "moved")


COUNT_COMPILES = """
import sys, torch, triton, narrowcast as nc
hits = []
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
{}
print(hits.count(True), hits.count(False))
"""
WITH_A_STAND_IN_DRIVER = """
from narrowcast.formats.layouts import in_layout
from narrowcast.kernels.triton_backend import prebuilt
from narrowcast.runtime import selection
from narrowcast.kernels.contract.specs.linear import LinearCall
from narrowcast.compat.triton_internals import compile_for_absent_chip
from narrowcast.targets import TARGETS
from narrowcast.tensor import stored_parts
compile_for_absent_chip("sm_86", 32)
prebuilt.link_into_cache()
entry = selection.serving_entries("linear", ("bf16", "nvfp4"), TARGETS["sm_86"])[0]
w = in_layout(stored_parts(nc.quantize(torch.ones(64, 128), "nvfp4")), entry.layout)
call = LinearCall(torch.ones(7, 128).bfloat16(), w, None, torch.ones(7, 64).bfloat16())
entry.load().plan(call, entry, TARGETS["sm_86"], entry.tiles[0])[0].compile()
"""


def test_a_moved_build_is_found_by_triton(tmp_path):
    moved, script = build_and_move("8.6", tmp_path), COUNT_COMPILES.format(WITH_A_STAND_IN_DRIVER)
    assert python("-c", script, NARROWCAST_KERNELS=moved, TRITON_CACHE_DIR=tmp_path / "a").stdout == "1 0\n"
    assert python("-c", script, TRITON_CACHE_DIR=moved).stdout == "1 0\n"

    (moved / "narrowcast.json").write_text(json.dumps({"triton": "3.1"}))
    done = python("-c", script, NARROWCAST_KERNELS=moved, TRITON_CACHE_DIR=tmp_path / "b")
    assert done.stdout == "0 1\n"
    assert "compiling anew" in done.stderr


@needs_gpu
def test_a_moved_build_serves_a_model_with_no_compile(tmp_path, monkeypatch):
    target = target_of(torch.device("cuda"))
    for variable in ("NARROWCAST_TARGET", "DISABLE_MMA_V3", "DISABLE_MMA_V5"):  # a build serves only the real chip
        monkeypatch.delenv(variable, raising=False)
    moved = build_and_move(target.runs_on or target.name, tmp_path)
    generate = "nc.load(sys.argv[1]).generate(torch.arange(40).cuda()[None], min_new_tokens=8, max_new_tokens=8)"
    done = python(
        "-c", COUNT_COMPILES.format(generate), MODEL, NARROWCAST_KERNELS=moved, TRITON_CACHE_DIR=tmp_path / "a"
    )
    hits, misses = map(int, done.stdout.split())
    assert hits > 0
    assert misses == 0
