"""The docs' examples run, their names and links lead somewhere, and their tables fit a terminal."""

import importlib.util
import io
import json
import os
import re
import signal
import subprocess
import sys
import threading
import tomllib
from pathlib import Path
from string import Template

import pytest
import typer
from docs_helpers import BLOCK, PAGES, commands_of, examples_of, furnish_current_folder, text_of
from helpers import ROOT
from support_page import WIDTH, refreshed

import narrowcast as nc
from narrowcast.bench.catalog import get_case
from narrowcast.cli import app
from narrowcast.kernels.contract.specs import COVERING

README, CHANGELOG, DOCS = ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "docs"
COMMANDS = typer.main.get_command(app).commands
PACKAGES_OF = {  # beyond transformers; the development environment has them all
    "models.md": ["accelerate", "diffusers"],
    "performance.md": ["matplotlib"],
    "serving.md": ["llguidance"],
    "training.md": ["trl", "llguidance"],
}


def every(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def prose_of(page):
    return BLOCK.sub("", text_of(page))


class Shell:
    """Runs the lines of an example, narrowcast's in this process."""

    def __init__(self, cli, monkeypatch):
        self.cli, self.monkeypatch, self.stops, self.port = cli, monkeypatch, [], None

    def run(self, words):
        program, *arguments = (Template(word).substitute(os.environ) for word in words)
        if program == "export" or "=" in program:
            self.monkeypatch.setenv(*words[-1].split("=", 1))
        else:
            getattr(self, program)(*arguments)

    def narrowcast(self, command, *arguments):
        self.monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
        if command == "doctor":
            self.monkeypatch.setattr(sys.modules["narrowcast.cli.doctor"], "COVERING", COVERING[-1:])
        if command == "serve":
            self._serve_in_a_thread()
        added = {"serve": ["--port", 0], "chat": ["--max-new-tokens", 4]}.get(command, [])
        result = self.cli(command, *arguments, *added)
        assert result.code == 0, result.err
        assert result.out or result.err
        if command in ("bench", "eval", "support"):  # those that print tables
            assert "…" not in result.out
            assert [line for line in result.out.splitlines() if len(line) > WIDTH and "  " in line] == []
        return result.out

    def _serve_in_a_thread(self):
        from narrowcast.serve.app import Server

        def start(server, listener, run=Server.run):
            self.port = listener.getsockname()[1]
            (thread := threading.Thread(target=run, args=(server, listener.dup()), daemon=True)).start()
            self.stops += [server.stop, lambda: thread.join(60)]

        self.monkeypatch.setattr(Server, "run", start)
        self.monkeypatch.setattr(signal, "signal", lambda *_: None)

    def curl(self, url, *arguments):
        ours = f"http://127.0.0.1:{self.port:d}" + url.removeprefix("http://127.0.0.1:8000")
        assert '"choices"' in self._process("curl", "--noproxy", "*", ours, *arguments)

    def make(self, target):
        """Most of these run the tests."""
        assert self._process("make", "--dry-run", "-C", ROOT, target)

    def pip(self, verb, requirement):
        """test_wheel.py installs the package."""
        extras = tomllib.loads(text_of(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]
        assert verb == "install"
        assert re.fullmatch(r"\.\[(\w+)\]", requirement)[1] in extras

    def _process(self, *command):
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout


@pytest.fixture
def shell(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", str(WIDTH))
    monkeypatch.setenv("NARROWCAST_TUNING", str(tmp_path / "tuning"))
    shell = Shell(cli, monkeypatch)
    yield shell
    for stop in shell.stops:
        stop()


def use_made_up_questions(monkeypatch):
    """In place of the data set that lm-eval would download."""
    import datasets

    question = {"question": "2 + 2?", "choices": {"text": ["3", "4"], "label": ["A", "B"]}, "answerKey": "B"}
    Path("questions.json").write_text(json.dumps([question] * 2))
    splits = dict.fromkeys(["train", "validation", "test"], datasets.Dataset.from_json("questions.json"))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.DatasetDict(splits))


@pytest.mark.usefixtures("fresh_stores")
@every([page for page in PAGES if page.name != "vllm.md"])  # tests/vllm_engine runs that one's
def test_its_examples_run_in_order(page, shell, tmp_path, monkeypatch):
    for package in PACKAGES_OF.get(page.name, ()):
        pytest.importorskip(package)
    furnish_current_folder(page)
    monkeypatch.setattr("narrowcast.integrations.config.is_registered", False)
    if importlib.util.find_spec("datasets"):
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    assert examples_of(page)
    names = {"__name__": "__main__"}
    for language, code in examples_of(page):
        if page == README and language == "sh":  # the next test runs that on the real model
            continue
        if language == "sh":
            for words in commands_of(code):
                shell.run(words)
            continue
        assert language == "python"
        if "import lm_eval" in code:
            if not importlib.util.find_spec("lm_eval"):  # `make test-serve` has it
                continue
            use_made_up_questions(monkeypatch)
        exec(compile(code, page.name, "exec"), names)


def test_the_readmes_first_command_gives_the_answer_that_it_shows(shell):
    (_, script), _ = examples_of(README)
    install, (program, *arguments), test = commands_of(script)
    shell.run(install)
    assert program == "narrowcast"
    assert shell.narrowcast(*arguments).strip() == re.search(r"^# (.*)", script, re.M)[1]
    shell.run(test)
    assert arguments in [words[1:] for words in commands_of(text_of(ROOT / "Makefile").replace("'", ""))]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@every([*PAGES, CHANGELOG])
def test_its_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text_of(README)] == []


def test_the_code_names_only_pages_that_exist():
    files = [ROOT / "Makefile", *(ROOT / "src").rglob("*.py"), *(ROOT / "examples").glob("*.py")]
    for file in files:
        for path, anchor in re.findall(r"\b(docs/[\w-]+\.md)#?([\w-]*)", text_of(file)):
            assert (ROOT / path).exists(), file
            assert not anchor or anchor in anchors_of(ROOT / path), file


@every(PAGES)
def test_the_functions_files_and_make_targets_that_it_names_exist(page):
    prose = " ".join(prose_of(page).split())
    assert set(re.findall(r"`nc\.(\w+)", prose)) <= set(nc.__all__)
    for target in re.findall(r"`make ([\w-]+)`", prose):
        assert f"\n{target}:" in text_of(ROOT / "Makefile")
    for path in re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", prose):
        assert any((ROOT / base / path).exists() for base in ("", "src/narrowcast", "src/narrowcast/kernels")), path


def test_every_function_and_command_is_in_the_docs():
    text = " ".join(" ".join(map(text_of, PAGES)).split())
    assert [name for name in nc.__all__ if not re.search(rf"(nc\.|`){name}\b", text)] == []
    assert [name for name in COMMANDS if f"narrowcast {name}" not in text] == []


def test_the_tables_of_figures_name_cases_of_the_benchmark():
    names = re.findall(r"^\| `([\w.-]+)`", prose_of(DOCS / "performance.md"), re.M)
    assert names
    assert [get_case(name).name for name in names] == names


@every([*PAGES, CHANGELOG])
def test_its_tables_and_examples_fit_a_terminal(page):
    tables = [line for line in prose_of(page).splitlines() if line.startswith("|")]
    blocks = [line for _, code in BLOCK.findall(text_of(page)) for line in code.splitlines()]
    assert [line for line in tables + blocks if len(line) > WIDTH] == []


def test_the_support_page_is_current():
    page = text_of(DOCS / "support.md")
    assert "`run` with Triton 3.6" in page
    assert page == refreshed(), "run `make docs`"


def test_the_table_of_cards_agrees_with_supports():
    rows = re.findall(r"^\| .* \| ((?:sm_|gfx).*) \| (INT8|FP8) \|(.*)\|$", text_of(DOCS / "support.md"), re.M)
    assert len(rows) >= 10
    for chips, type, activations in rows:
        for chip in chips.split(", "):
            answer = nc.supports("linear", "bf16", "nvfp4", target=chip, triton="3.9", compute="8bit")
            assert f"rounded to {type.lower()}" in answer.reason
            for format in re.findall(r"`(.*?)`", activations):
                assert nc.supports("linear", format, format, target=chip, triton="3.9").level == "native"


def test_the_changelog_begins_with_this_version():
    assert re.search(r"^## (.*)", text_of(CHANGELOG), re.M)[1] == nc.__version__
