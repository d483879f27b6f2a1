"""narrowcast support"""

import dataclasses
import json
from typing import Annotated

import typer
from rich import box
from rich.table import Table

from narrowcast.cli.terminal import console
from narrowcast.ops.supports import Support, resolve_target, supports
from narrowcast.proof.support_table import COLUMNS, MORE_REQUESTS
from narrowcast.targets import TARGETS

_REQUESTS = (*COLUMNS.values(), *MORE_REQUESTS)


def support(
    target: Annotated[
        str | None, typer.Option(help="A chip such as sm_90 or gfx942, or a device. By default all.")
    ] = None,
    triton: Annotated[str | None, typer.Option(help="Answer for this Triton version, not the installed one.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")] = False,
) -> None:
    """Say what is native, emulated or plain PyTorch on each chip, and why. Needs no GPU."""
    answers = {
        resolve_target(each).name: [supports(*request, target=each, triton=triton) for request in _REQUESTS]
        for each in (TARGETS if target is None else [target])
    }
    if as_json:
        records = [
            {"target": name, "op": op, "formats": formats, **dataclasses.asdict(answer)}
            for name, row in answers.items()
            for (op, *formats), answer in zip(_REQUESTS, row, strict=True)
        ]
        print(json.dumps(records, indent=2))
    elif target is None:
        _print_overview(answers)
    else:
        _print_one(*answers.popitem())


def _print_overview(answers: dict[str, list[Support]]) -> None:
    headings = (heading.replace(" ", "\n", 1) for heading in COLUMNS)
    table = Table("", *headings, box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    table.columns[0].no_wrap = True
    for name, row in answers.items():
        table.add_row(name, *(answer.level[0].upper() for answer in row[: len(COLUMNS)]))
    console().print(table)
    print('\nN native, E emulated, R plain PyTorch. Formats are both operands of linear; "to" is a cast.')
    print(f"This machine is {resolve_target(None).name}. For the reasons, add --target.")


def _print_one(name: str, row: list[Support]) -> None:
    table = Table("request", "level, kernel, evidence", "reason", title=name, box=box.HORIZONTALS, show_lines=True)
    table.columns[0].no_wrap = table.columns[1].no_wrap = True
    for (op, *formats), answer in zip(_REQUESTS, row, strict=True):
        facts = (answer.level, answer.kernel, answer.evidence)
        table.add_row("\n".join([op, *formats]), "\n".join(fact or "-" for fact in facts), answer.reason)
    console().print(table)
