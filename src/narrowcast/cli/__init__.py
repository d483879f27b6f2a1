"""The `narrowcast` command."""

import io
import sys
from typing import Annotated, NoReturn

import torch
import typer

from narrowcast import __version__
from narrowcast.cli.bench import bench
from narrowcast.cli.build import build
from narrowcast.cli.chat import chat
from narrowcast.cli.convert import convert
from narrowcast.cli.doctor import doctor
from narrowcast.cli.eval import evaluate_command
from narrowcast.cli.generate import generate
from narrowcast.cli.inspect import inspect
from narrowcast.cli.merge import merge
from narrowcast.cli.serve import serve
from narrowcast.cli.support import support
from narrowcast.cli.terminal import note, warnings_as_notes
from narrowcast.cli.tune import tune
from narrowcast.errors import NarrowcastError

app = typer.Typer(
    help="FP8, MX and NVFP4 for PyTorch on any GPU.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (generate, chat, serve, convert, merge, inspect, support, doctor, build, tune, bench):
    app.command()(command)
app.command("eval")(evaluate_command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"narrowcast {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    if sys.platform == "win32":  # where a pipe or a file would get a code page that lacks most of what models write
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper) and stream.encoding.lower() != "utf-8":
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
    try:
        with warnings_as_notes():
            code = app(sys.argv[1:] or ["--help"], prog_name="narrowcast", standalone_mode=False)
    except typer.TyperException as error:
        _fail(error.format_message(), 2)
    except (NarrowcastError, OSError, torch.OutOfMemoryError) as error:
        _fail(str(error), 1)
    sys.exit(code)


def _fail(message: str, code: int) -> NoReturn:
    note(f"error: {message}")
    sys.exit(code)
