"""`narrowcast chat` at a terminal."""

import asyncio
import functools
import sys

import prompt_toolkit
import pytest
from generation_helpers import save_byte_model
from prompt_toolkit.input import create_pipe_input

from narrowcast.serve.model import ServedModel
from narrowcast.serve.worker import Worker


@pytest.fixture
def typed(cli, tmp_path, monkeypatch):
    """Returns the result, and the messages of each turn."""
    folder, turns, chat_prompt = save_byte_model(tmp_path), [], ServedModel.chat_prompt
    monkeypatch.setattr(ServedModel, "chat_prompt", lambda it, given: turns.append(given) or chat_prompt(it, given))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    session = prompt_toolkit.PromptSession
    start, prompt = session.__init__, session.prompt

    def run(keys, *options):
        """A line at each prompt, once that is shown."""
        turns.clear()
        lines = iter([*(f"{line}\r" for line in keys), "\x04"])

        def type_line():
            asyncio.get_running_loop().call_later(0.02, keyboard.send_text, next(lines))

        with create_pipe_input() as keyboard:
            monkeypatch.setattr(session, "__init__", functools.partialmethod(start, input=keyboard))
            monkeypatch.setattr(session, "prompt", functools.partialmethod(prompt, pre_run=type_line))
            result = cli("chat", folder, "--max-new-tokens", 4, *options)
        assert result.code == 0, result.err
        return result, [[message.parts[0] for message in each if message.role == "user"] for each in turns]

    return run


def test_pastes_new_lines_editing_history_and_commands(typed):
    keys = [
        "\x1b[200~Fix:\rdef f():\r  1\x1b[201~",
        "/help",
        "/nothing",
        "/clear",
        "a\\\rb\x1b\rc",
        "xz\x1b[Dy",
        "\x1b[A!",
    ]
    result, turns = typed(keys)
    assert (turns[0], turns[-1], len(turns)) == (["Fix:\ndef f():\n  1"], ["a\nb\nc", "xyz", "xyz!"], 4)
    assert "/clear starts again" in result.err
    assert "there is no /nothing" in result.err


def test_the_sampling_options(typed):
    def answer(*options):
        return typed(["a"], *options)[0].out

    assert answer("--top-p", 0.99, "--seed", 1) == answer("--top-p", 0.99, "--seed", 1) != answer()
    assert answer("--temperature", 2, "--top-k", 1) == answer()


def test_ctrl_c_stops_an_answer_and_not_the_chat(typed, monkeypatch):
    expected, step, steps = typed(["b"])[0].out, Worker.step, iter(range(100))

    def interrupted(worker):
        if next(steps) == 1:
            raise KeyboardInterrupt
        return step(worker)

    monkeypatch.setattr(Worker, "step", interrupted)
    result, turns = typed(["a", "b"])
    assert (turns, result.out.endswith(expected), "stopped" in result.err) == ([["a"], ["b"]], True, True)
