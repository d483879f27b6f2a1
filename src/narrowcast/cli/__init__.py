"""The `narrowcast` command."""

import sys
from typing import NoReturn

import torch
import typer

from narrowcast.cli.bench import bench
from narrowcast.cli.build import build
from narrowcast.cli.chat import chat
from narrowcast.cli.convert import convert
from narrowcast.cli.doctor import doctor
from narrowcast.cli.eval import evaluate_command
from narrowcast.cli.generate import generate
from narrowcast.cli.inspect import inspect
from narrowcast.cli.serve import serve
from narrowcast.cli.support import support
from narrowcast.cli.terminal import note, warnings_as_notes
from narrowcast.cli.tune import tune
from narrowcast.errors import NarrowcastError
from narrowcast.printable import printable_logs

app = typer.Typer(
    help="FP8, MX and NVFP4 for PyTorch on any GPU.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (generate, chat, serve, convert, inspect, support, doctor, build, tune, bench):
    app.command()(command)
app.command("eval")(evaluate_command)


def main() -> None:
    try:
        with printable_logs(), warnings_as_notes():
            code = app(sys.argv[1:] or ["--help"], prog_name="narrowcast", standalone_mode=False)
    except typer.TyperException as error:
        _fail(error.format_message(), 2)
    except (NarrowcastError, OSError, torch.OutOfMemoryError) as error:
        _fail(str(error), 1)
    sys.exit(code)


def _fail(message: str, code: int) -> NoReturn:
    note(f"error: {message}")
    sys.exit(code)
