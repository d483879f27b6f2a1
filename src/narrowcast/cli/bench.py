"""narrowcast bench"""

import contextlib
import itertools
import json
import re
from typing import Annotated

import torch
import typer
from rich import box
from rich.table import Table

from narrowcast.bench.contenders import HUMMING, OURS
from narrowcast.bench.linear import Cell, mean_speedup, measure
from narrowcast.cli.terminal import console, note, plain_dtype, progress_bar
from narrowcast.environment import describe_environment
from narrowcast.errors import ArgumentError
from narrowcast.formats.catalog import get_format
from narrowcast.targets import usable_device

_GPU_SHAPES, _GPU_ROWS = "6144x4096,28672x4096,4096x14336,8192x28672", "1,16,64,256,4096"
_CPU_SHAPES, _CPU_ROWS = "1536x576", "1,16"


def bench(
    format: Annotated[str, typer.Option(help="Weight formats, separated by commas.")] = "nvfp4,mxfp4",
    shapes: Annotated[str | None, typer.Option(help=f"Weights as NxK. On a GPU: {_GPU_SHAPES}.")] = None,
    rows: Annotated[str | None, typer.Option(help=f"Values of M. On a GPU: {_GPU_ROWS}.")] = None,
    dtype: Annotated[str, typer.Option(help="The activations: bf16, fp16 or fp32.")] = "bf16",
    device: Annotated[str | None, typer.Option(help="By default a GPU if there is one.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")] = False,
) -> None:
    """Time `linear` beside cuBLAS and, where it is installed, Humming."""
    chosen = usable_device(device)
    on_gpu = chosen.type == "cuda"
    formats = [get_format(name.strip()).name for name in format.split(",")]
    sizes = _numbers("--shapes", shapes or (_GPU_SHAPES if on_gpu else _CPU_SHAPES), "4096x14336")
    counts = [m for (m,) in _numbers("--rows", rows or (_GPU_ROWS if on_gpu else _CPU_ROWS), "16")]
    x_dtype = plain_dtype(dtype)
    if not on_gpu:
        note("no GPU in use: timing the plain PyTorch reference")

    cells: list[Cell] = []
    with progress_bar("timing") as progress, torch.cuda.device(chosen) if on_gpu else contextlib.nullcontext():
        for name, (n, k) in itertools.product(formats, sizes):
            for cell in measure(name, n, k, counts, x_dtype, chosen):
                cells.append(cell)
                progress(len(cells), len(formats) * len(sizes) * len(counts))
    chip = torch.cuda.get_device_name(chosen) if on_gpu else chosen.type
    environment = {"device": chip, **describe_environment(), "activations": dtype.lower()}
    if as_json:
        print(json.dumps({"environment": environment, "cells": [cell._asdict() for cell in cells]}, indent=2))
        return
    print(", ".join(f"{key} {value}" for key, value in environment.items()))
    _print_tables(cells)
    if on_gpu and not any(HUMMING in cell.microseconds for cell in cells):
        note("Humming was not timed: it needs humming-kernels, an NVIDIA GPU, and a format and shape that it takes")


def _numbers(option: str, text: str, example: str) -> list[tuple[int, ...]]:
    pattern = "x".join([r"([1-9]\d*)"] * len(example.split("x")))
    matches = [re.fullmatch(pattern, item.strip().lower()) for item in text.split(",")]
    if not all(matches):
        raise ArgumentError(f"{option} takes a list such as {example},{example}, not {text!r}")
    return [tuple(map(int, match.groups())) for match in matches if match]


def _print_tables(cells: list[Cell]) -> None:
    peers = [name for name in dict.fromkeys(name for cell in cells for name in cell.microseconds) if name != OURS]
    times = Table("format", "N x K", "M", OURS, *peers, title="Microseconds a call", box=box.SIMPLE)
    for cell in cells:
        figures = (_figure(cell.microseconds.get(name), ".1f") for name in (OURS, *peers))
        times.add_row(cell.format, f"{cell.n}x{cell.k}", str(cell.m), *figures)
    means = Table("format", "M", *peers, title="Their time over ours (geometric mean)", box=box.SIMPLE, min_width=44)
    for format, m in dict.fromkeys((cell.format, cell.m) for cell in cells):
        group = [cell for cell in cells if (cell.format, cell.m) == (format, m)]
        means.add_row(format, str(m), *(_figure(mean_speedup(group, peer), ".2f") for peer in peers))
    for table in (times, means):
        for column in table.columns[1:]:
            column.justify = "right"
        console().print(table)


def _figure(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)
