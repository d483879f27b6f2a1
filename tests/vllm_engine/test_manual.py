"""The examples of docs/vllm.md, in engines that fit a small machine."""

import contextlib

import vllm
from docs_helpers import commands_of, examples_of
from helpers import ROOT
from test_one_rank import formats_in
from vllm.utils.argparse_utils import FlexibleArgumentParser

(_, COMMAND), (_, PROGRAM) = examples_of(ROOT / "docs" / "vllm.md")


def test_the_commands_options_start_an_engine(engine):
    """`vllm serve` itself fails on the CPU build's package name; test_two_ranks.py starts its server."""
    ((program, verb, *options),) = commands_of(COMMAND)
    assert (program, verb) == ("vllm", "serve")
    given = vllm.EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(["--model", *options])
    with engine(given.model, quantization=given.quantization, additional_config=given.additional_config) as llm:
        assert formats_in(llm) == {"mxfp4"}


def test_the_program_runs(engine, monkeypatch, capsys):
    with contextlib.ExitStack() as engines:

        def start(model, **arguments):
            return engines.enter_context(engine(model, skip_tokenizer_init=False, **arguments))

        monkeypatch.setattr(vllm, "LLM", start)
        exec(PROGRAM, names := {})
        assert formats_in(names["llm"]) == {"nvfp4"}
    assert capsys.readouterr().out.strip()
