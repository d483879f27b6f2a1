"""What `pip install .` gives: the wheel in a fresh environment, with only the dependencies that it declares."""

import ast
import importlib.metadata
import json
import os
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from checkpoint_helpers import CHECKPOINTS
from helpers import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import narrowcast as nc
from narrowcast.cli import app

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
MODEL, PACKED = str(CHECKPOINTS / "base_bf16"), str(CHECKPOINTS / "ct_nvfp4")
# Each command's arguments, and the extra that it needs for them.
RUNS = [
    (["support", "--target", "gfx942"], None),
    (["inspect", PACKED], None),
    (["convert", PACKED, "converted", "--dialect", "modelopt"], None),
    (["convert", MODEL, "rounded", "--format", "nvfp4"], "transformers"),
    (["merge", MODEL, "adapter", "merged"], "transformers"),
    (["doctor"], None),
    (["bench", "--format", "nvfp4", "--shapes", "64x64", "--rows", "1", "--device", "cpu"], None),
    (["bench", "--chart", "chart.svg"], "matplotlib"),
    (["tune", "--shapes", "64x64", "--format", "nvfp4", "--rows", "1", "--device", "cpu"], None),
    (["tune", MODEL], "transformers"),
    (["build", "--arch", "avx2", "--format", "nvfp4", "--dry-run"], None),
    (["build", "--arch", "avx2", "--model", MODEL], "transformers"),
    (["generate", MODEL, "--prompt", "Hello"], "transformers"),
    (["chat", MODEL], "transformers"),
    (["eval", MODEL, "--text", str(ROOT / "README.md")], "transformers"),
    (["serve", MODEL, "--port", "0"], "serve"),
]
# One process for all, since importing torch takes most of the time. For the same reason, doctor makes a few checks.
SCRIPT = """
import contextlib, io, json, sys
from narrowcast.cli import main

sys.modules["narrowcast.cli.doctor"].COVERING = sys.modules["narrowcast.cli.doctor"].COVERING[:2]
for arguments in json.loads(sys.argv[1]):
    sys.argv = ["narrowcast", *arguments]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            main()
        except SystemExit as stop:
            code = stop.code or 0
    print(json.dumps([code, errors.getvalue()]))
"""


def needed_by(requirements):
    """The installed distributions that pip would bring for these."""
    found, waiting = {}, [(Requirement(text), "") for text in requirements]
    while waiting:
        requirement, parents_extra = waiting.pop()
        if requirement.marker is None or requirement.marker.evaluate({"extra": parents_extra}):
            for extra in {"", *requirement.extras}:
                if (key := (canonicalize_name(requirement.name), extra)) not in found:
                    found[key] = importlib.metadata.distribution(requirement.name)
                    waiting += [(Requirement(text), extra) for text in found[key].requires or ()]
    return found.values()


def test_every_command_works_or_names_its_extra(tmp_path):
    builder = pytest.importorskip("hatchling.builders.wheel")
    (wheel,) = builder.WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    venv.create(tmp_path / "env", symlinks=True)
    (packages,), programs = (tmp_path / "env").glob("lib/*/site-packages"), tmp_path / "env" / "bin"
    for distribution in needed_by(PROJECT["dependencies"]):  # linked, since torch is too large to install again
        lines = distribution.read_text("RECORD").splitlines()
        for name in {line.split(",")[0].split("/")[0] for line in lines} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(distribution.locate_file(name))

    def run(*command):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        environment |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, input="")
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(sys.executable, "-m", "pip", "--python", programs / "python", "install", "--no-index", "--no-deps", wheel)
    assert run(programs / "narrowcast", "--version") == f"narrowcast {nc.__version__}\n"
    outcomes = run(programs / "python", "-c", SCRIPT, json.dumps([arguments for arguments, _ in RUNS]))
    for (arguments, extra), (code, errors) in zip(RUNS, map(json.loads, outcomes.splitlines()), strict=True):
        assert (code == 1 and f"[{extra}] extra" in errors) if extra else code == 0, (arguments, errors)


def test_those_runs_cover_every_command():
    commands = {command.name or command.callback.__name__ for command in app.registered_commands}
    assert commands == {arguments[0] for arguments, _ in RUNS}


def test_every_import_is_declared():
    lists = [
        PROJECT["dependencies"],
        *(each for name, each in PROJECT["optional-dependencies"].items() if name != "dev"),
    ]
    declared = {Requirement(text).name.replace("-", "_") for each in lists for text in each}
    # Triton comes with torch, and vLLM and pytest load our plugins themselves.
    known = {*declared, *sys.stdlib_module_names, "narrowcast", "triton", "vllm", "pytest"}
    known |= {"starlette", "pydantic_core", "PIL"}  # of fastapi, pydantic and pillow
    for path in Path(ROOT, "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [each.name for each in node.names] if isinstance(node, ast.Import) else [node.module]
                assert {name.partition(".")[0] for name in names} <= known, path
