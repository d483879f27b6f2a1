"""narrowcast bench"""

import contextlib
import itertools
import json
import re
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.table import Table

from narrowcast.bench import casts as cast_bench
from narrowcast.bench.contenders import HUMMING, OURS
from narrowcast.bench.linear import Cell, mean_speedup, measure
from narrowcast.cli.terminal import console, note, plain_dtype, progress_bar
from narrowcast.environment import describe_environment
from narrowcast.errors import ArgumentError
from narrowcast.formats.catalog import get_format
from narrowcast.targets import usable_device

_GPU_SHAPES, _GPU_ROWS = "6144x4096,28672x4096,4096x14336,8192x28672", "1,16,64,256,4096"
_CPU_SHAPES, _CPU_ROWS = "1536x512", "1,16"
_CAST_SHAPES = "16384x16384,16x8192"


def bench(
    format: Annotated[str | None, typer.Option(help="Formats, separated by commas. For linear: nvfp4,mxfp4.")] = None,
    shapes: Annotated[
        str | None, typer.Option(help=f"Weights as NxK, or what is cast. For linear: {_GPU_SHAPES}.")
    ] = None,
    rows: Annotated[str | None, typer.Option(help=f"Values of M for linear. On a GPU: {_GPU_ROWS}.")] = None,
    casts: Annotated[bool, typer.Option("--casts", help="Time the casts in place of linear.")] = False,
    dtype: Annotated[str, typer.Option(help="The plain input: bf16, fp16 or fp32.")] = "bf16",
    device: Annotated[str | None, typer.Option(help="By default a GPU if there is one.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")] = False,
) -> None:
    """Time `linear` beside cuBLAS and, where it is installed, Humming; or the casts beside torch.compile."""
    chosen, x_dtype = usable_device(device), plain_dtype(dtype)
    on_gpu = chosen.type == "cuda"
    formats = [get_format(name.strip()).name for name in format.split(",")] if format else []
    default_shapes = _CPU_SHAPES if not on_gpu else _CAST_SHAPES if casts else _GPU_SHAPES
    sizes = _numbers("--shapes", shapes or default_shapes, "4096x14336")
    counts = [m for (m,) in _numbers("--rows", rows or (_GPU_ROWS if on_gpu else _CPU_ROWS), "16")]
    if not on_gpu:
        note("no GPU in use: timing the plain PyTorch reference")

    with torch.cuda.device(chosen) if on_gpu else contextlib.nullcontext():
        if casts:
            cells = _time_casts(formats, sizes, x_dtype, chosen)
        else:
            cells = _time_linear(formats or ["nvfp4", "mxfp4"], sizes, counts, x_dtype, chosen)
    chip = torch.cuda.get_device_name(chosen) if on_gpu else chosen.type
    environment = {"device": chip, **describe_environment(), "activations": dtype.lower()}
    if as_json:
        print(json.dumps({"environment": environment, "cells": [cell._asdict() for cell in cells]}, indent=2))
        return
    print(", ".join(f"{key} {value}" for key, value in environment.items()))
    for table in [_cast_table(cells)] if casts else _linear_tables(cells):
        for column in table.columns[1:]:
            column.justify = "right"
        console().print(table)


def _time_linear(
    formats: list[str], sizes: list[tuple[int, ...]], counts: list[int], dtype: torch.dtype, device: torch.device
) -> list[Any]:
    cells: list[Cell] = []
    with progress_bar("timing") as progress:
        for name, (n, k) in itertools.product(formats, sizes):
            for cell in measure(name, n, k, counts, dtype, device):
                cells.append(cell)
                progress(len(cells), len(formats) * len(sizes) * len(counts))
    if device.type == "cuda" and not any(HUMMING in cell.microseconds for cell in cells):
        note("Humming was not timed: it needs humming-kernels, an NVIDIA GPU, and a format and shape that it takes")
    return cells


def _time_casts(
    formats: list[str], sizes: list[tuple[int, ...]], dtype: torch.dtype, device: torch.device
) -> list[Any]:
    cases = [case for case in cast_bench.CASES if not formats or get_format(case.split()[1]).name in formats]
    if not cases:
        raise ArgumentError(
            f"the cast benchmark covers {', '.join(dict.fromkeys(case.split()[1] for case in cast_bench.CASES))}"
        )
    if any(rows % 16 or (rows > 16 and rows % 32) or cols % 256 for rows, cols in sizes):
        raise ArgumentError("the plain formulas need 16 rows or a multiple of 32, and a multiple of 256 columns")
    cells = []
    with progress_bar("timing") as progress:
        for (rows, cols), case in itertools.product(sizes, cases):
            cells.append(cast_bench.measure(case, rows, cols, dtype, device))
            progress(len(cells), len(sizes) * len(cases))
    return cells


def _numbers(option: str, text: str, example: str) -> list[tuple[int, ...]]:
    pattern = "x".join([r"([1-9]\d*)"] * len(example.split("x")))
    matches = [re.fullmatch(pattern, item.strip().lower()) for item in text.split(",")]
    if not all(matches):
        raise ArgumentError(f"{option} takes a list such as {example},{example}, not {text!r}")
    return [tuple(map(int, match.groups())) for match in matches if match]


def _linear_tables(cells: list[Cell]) -> list[Table]:
    peers = [name for name in dict.fromkeys(name for cell in cells for name in cell.microseconds) if name != OURS]
    times = Table("format", "N x K", "M", OURS, *peers, title="Microseconds a call", box=box.SIMPLE)
    for cell in cells:
        figures = (_figure(cell.microseconds.get(name), ".1f") for name in (OURS, *peers))
        times.add_row(cell.format, f"{cell.n}x{cell.k}", str(cell.m), *figures)
    means = Table("format", "M", *peers, title="Their time over ours (geometric mean)", box=box.SIMPLE, min_width=44)
    for format, m in dict.fromkeys((cell.format, cell.m) for cell in cells):
        group = [cell for cell in cells if (cell.format, cell.m) == (format, m)]
        means.add_row(format, str(m), *(_figure(mean_speedup(group, peer), ".2f") for peer in peers))
    return [times, means]


def _cast_table(cells: list[cast_bench.CastCell]) -> Table:
    table = Table("cast", "shape", OURS, cast_bench.COMPILED, "of copy", title="Microseconds a call", box=box.SIMPLE)
    for cell in cells:
        figures = (f"{cell.microseconds[name]:.1f}" for name in (OURS, cast_bench.COMPILED))
        table.add_row(cell.case, f"{cell.rows}x{cell.cols}", *figures, f"{cell.share_of_copy:.0%}")
    return table


def _figure(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)
