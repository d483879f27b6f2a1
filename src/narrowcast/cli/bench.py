"""narrowcast bench"""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.table import Table

from narrowcast.bench import casts as cast_bench
from narrowcast.bench import chart as charts
from narrowcast.bench import tables
from narrowcast.bench.case import Case, ExpertShape, Settings
from narrowcast.bench.catalog import CASES, DENSE_CASES, FULL_SIZE_CASES, WHOLE_CASES, get_case, weight_only
from narrowcast.bench.cell import by_case, rivals_of
from narrowcast.bench.report import Report, load, write_whole
from narrowcast.cli.terminal import console, note, one_line, plain_dtype
from narrowcast.environment import describe_environment
from narrowcast.errors import ArgumentError, NarrowcastError
from narrowcast.formats.catalog import PLAIN_FORMATS, get_format
from narrowcast.ops.supports import supports
from narrowcast.runtime.selection import pin
from narrowcast.targets import target_of, usable_device

_GPU_SIZES = {
    "shapes": "6144x4096,28672x4096,4096x14336,8192x28672",
    "rows": "1,16,64,256,4096",
    "experts": "128x8x1536x2048,32x8x4096x7168",
    "tokens": "16,256,4096",
}
_CPU_SIZES = {"shapes": "1536x512", "rows": "1,16", "experts": "8x2x256x256", "tokens": "16"}
_EXAMPLES = {"shapes": "4096x14336", "rows": "16", "experts": "128x8x1536x2048", "tokens": "16"}
_CAST_SHAPES = "16384x16384,16x8192"


def bench(
    cases: Annotated[
        str | None,
        typer.Option(
            help=f"Any of {', '.join(CASES)}. By default all; with --shapes or --rows, the dense ones. "
            f"Only when named: {', '.join(WHOLE_CASES | FULL_SIZE_CASES)}."
        ),
    ] = None,
    format: Annotated[
        str | None, typer.Option(help="Formats, separated by commas: of weights for plain activations, or of casts.")
    ] = None,
    shapes: Annotated[
        str | None, typer.Option(help=f"Weights as NxK, or what is cast. For linear: {_GPU_SIZES['shapes']}.")
    ] = None,
    rows: Annotated[str | None, typer.Option(help=f"Values of M for linear. On a GPU: {_GPU_SIZES['rows']}.")] = None,
    experts: Annotated[
        str | None, typer.Option(help=f"Expert layers as COUNTxTOPKxNxK. On a GPU: {_GPU_SIZES['experts']}.")
    ] = None,
    tokens: Annotated[str | None, typer.Option(help=f"Tokens for experts. On a GPU: {_GPU_SIZES['tokens']}.")] = None,
    unprepared: Annotated[bool, typer.Option("--unprepared", help="Leave our weights in canonical order.")] = False,
    kernel: Annotated[
        str | None, typer.Option(help="Time this matmul kernel, such as widened_dot, in place of the best.")
    ] = None,
    casts: Annotated[bool, typer.Option("--casts", help="Time the casts in place of linear.")] = False,
    dtype: Annotated[str, typer.Option(help="The plain input: bf16, fp16 or fp32.")] = "bf16",
    device: Annotated[str | None, typer.Option(help="By default a GPU if there is one.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")] = False,
    out: Annotated[Path | None, typer.Option(help="Write the JSON to this file, anew after each cell.")] = None,
    chart: Annotated[Path | None, typer.Option(help="Draw our speed over the peers in this SVG or PNG file.")] = None,
    saved: Annotated[
        list[Path] | None, typer.Option("--from", help="Read a saved run in place of timing. Repeat it to join runs.")
    ] = None,
) -> None:
    """Time the matmuls beside cuBLAS, torch._scaled_mm and, if installed, Humming; or casts beside torch.compile."""
    sizes = {"shapes": shapes, "rows": rows, "experts": experts, "tokens": tokens}
    matmul_options = {"cases": cases, "experts": experts, "tokens": tokens, "unprepared": unprepared, "kernel": kernel}
    if saved:
        _refuse("from", **(matmul_options | sizes), format=format, casts=casts, device=device)
    if casts:
        _refuse("casts", **matmul_options, chart=chart)
    for path in filter(None, (out, chart)):
        if path.is_dir() or not path.parent.is_dir():
            raise ArgumentError(f"{path} must name a file in a folder that exists")
    if chart:
        charts.check_destination(chart)

    if saved:
        _present(load(saved), as_json, out, chart)
        return
    settings = _settings(usable_device(device), plain_dtype(dtype), sizes, casts, not unprepared)
    formats = [get_format(name).name for name in _names(format)]
    chosen = [*map(weight_only, formats), *map(get_case, _names(cases))]
    if not chosen:
        chosen = DENSE_CASES if (shapes or rows) and not (experts or tokens) else list(CASES.values())
    on_gpu = settings.device.type == "cuda"
    chip = torch.cuda.get_device_name(settings.device) if on_gpu else settings.device.type
    environment = {"device": chip, **describe_environment(), "activations": dtype.lower()}
    if not on_gpu:
        kernels = str(supports("linear", PLAIN_FORMATS[settings.dtype], "nvfp4", target=settings.device).kernel)
        environment |= {"kernels": kernels, "threads": str(torch.get_num_threads())}
        note(f"no GPU in use: timing the {kernels} kernels")
    if (target := target_of(settings.device)).runs_on:
        environment["device"] += f" as {target.name}"
    if kernel:
        pin("linear", kernel)
        environment["kernel"] = kernel
    with torch.cuda.device(settings.device) if on_gpu else contextlib.nullcontext():
        if casts:
            _time_casts(formats, settings, environment, as_json, out)
        else:
            environment["weights"] = "unprepared" if unprepared else "prepared"
            _present(_time_cases(dict.fromkeys(chosen), settings, environment, out), as_json, out, chart)


def _time_cases(cases: Iterable[Case], settings: Settings, environment: dict[str, str], out: Path | None) -> Report:
    report = Report(environment, settings.limits, [], finished=False)
    note(tables.limits_line(report.limits))
    for case in cases:
        for cell in case.measure(case, settings):
            report.cells.append(cell)
            note(tables.cell_line(cell))
            _save(report.as_json(), out)
        absent = set(case.peers) - set(rivals_of(by_case(report.cells)[case.name]))
        if absent and settings.device.type == "cuda":
            note(f"{' and '.join(sorted(absent))} was not timed: not installed, or not for this chip, format or shape")
    return report._replace(finished=True)


def _present(report: Report, as_json: bool, out: Path | None, chart: Path | None) -> None:
    _save(report.as_json(), out)
    if as_json:
        print(json.dumps(report.as_json(), indent=2))
    else:
        _print(report.environment, [tables.limits_line(report.limits), *tables.matmul_tables(report.cells)])
    if not report.finished:
        note("that run was stopped before its end")
    if wrong := [f"{name} is wrong for {cell.label}" for cell in report.cells for name in cell.wrong]:
        raise NarrowcastError("; ".join(wrong))
    if chart:
        charts.draw(report, chart)


def _time_casts(
    formats: list[str], settings: Settings, environment: dict[str, str], as_json: bool, out: Path | None
) -> None:
    cases = [case for case in cast_bench.CASES if not formats or get_format(case.split()[1]).name in formats]
    if not cases:
        raise ArgumentError(
            f"the cast benchmark covers {', '.join(dict.fromkeys(case.split()[1] for case in cast_bench.CASES))}"
        )
    if any(rows % 16 or (rows > 16 and rows % 32) or cols % 256 for rows, cols in settings.shapes):
        raise ArgumentError("the plain formulas need 16 rows or a multiple of 32, and a multiple of 256 columns")
    cells = []
    for (rows, cols), case in itertools.product(settings.shapes, cases):
        cells.append(cast_bench.measure(case, rows, cols, settings.dtype, settings.device))
        note(tables.cast_line(cells[-1]))
        finished = len(cells) == len(settings.shapes) * len(cases)
        document = {"environment": environment, "finished": finished, "cells": [cell._asdict() for cell in cells]}
        _save(document, out)
    if as_json:
        print(json.dumps(document, indent=2))
    else:
        _print(environment, [tables.cast_table(cells)])


def _settings(
    device: torch.device, dtype: torch.dtype, given: dict[str, str | None], casts: bool, prepared: bool
) -> Settings:
    defaults = _CPU_SIZES if device.type != "cuda" else _GPU_SIZES | ({"shapes": _CAST_SHAPES} if casts else {})
    sizes = {option: _numbers(option, given[option] or default) for option, default in defaults.items()}
    expert_shapes = [ExpertShape(*shape) for shape in sizes["experts"]]
    if any(shape.top_k > shape.experts for shape in expert_shapes):
        raise ArgumentError("--experts takes COUNTxTOPKxNxK, and a token cannot pick more experts than there are")
    rows, tokens = ([count for (count,) in sizes[option]] for option in ("rows", "tokens"))
    return Settings(device, dtype, sizes["shapes"], rows, expert_shapes, tokens, prepared)


def _numbers(option: str, text: str) -> list[tuple[int, ...]]:
    example = _EXAMPLES[option]
    pattern = "x".join([r"([1-9]\d*)"] * len(example.split("x")))
    matches = [re.fullmatch(pattern, item.lower()) for item in _names(text)]
    if not all(matches):
        raise ArgumentError(f"--{option} takes a list such as {example},{example}, not {text!r}")
    return [tuple(map(int, match.groups())) for match in matches if match]


def _names(text: str | None) -> list[str]:
    return [name.strip() for name in text.split(",")] if text else []


def _refuse(option: str, **others: object) -> None:
    if given := [f"--{name}" for name, value in others.items() if value]:
        raise ArgumentError(f"--{option} does not go with {', '.join(given)}")


def _save(document: dict[str, Any], out: Path | None) -> None:
    if out:
        write_whole(out, f"{json.dumps(document, indent=2)}\n".encode())


def _print(environment: dict[str, str], items: Iterable[str | Table]) -> None:
    print(one_line(", ".join(f"{key} {value}" for key, value in environment.items())))
    for item in items:
        console().print(item)
