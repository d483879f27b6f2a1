"""narrowcast support"""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated

import typer
from rich import box
from rich.table import Table

from narrowcast.cli.terminal import console
from narrowcast.ops.supports import Support, resolve_target, supports
from narrowcast.targets import TARGETS

Request = tuple[str, ...]

# A name, then a request that stands for its kind.
_MATMULS: dict[str, Request] = {
    "16-bit x any": ("linear", "bf16", "nvfp4"),
    "FP8": ("linear", "fp8_e4m3", "fp8_e4m3"),
    "mixed FP8": ("linear", "fp8_e4m3", "fp8_e5m2"),
    "FNUZ": ("linear", "fp8_e4m3fnuz", "fp8_e4m3fnuz"),
    "mixed FNUZ": ("linear", "fp8_e4m3fnuz", "fp8_e5m2fnuz"),
    "MXFP8": ("linear", "mxfp8", "mxfp8"),
    "MXFP6": ("linear", "mxfp6_e2m3", "mxfp6_e2m3"),
    "MXFP4": ("linear", "mxfp4", "mxfp4"),
    "MXFP8 x MXFP4": ("linear", "mxfp8", "mxfp4"),
    "NVFP4": ("linear", "nvfp4", "nvfp4"),
}
_CASTS: dict[str, Request] = {
    "FP8": ("quantize", "bf16", "fp8_e4m3"),
    "FNUZ": ("quantize", "bf16", "fp8_e4m3fnuz"),
    "FP4": ("quantize", "bf16", "nvfp4"),
}
# The other ops follow from those, so only the view of one chip lists them.
_REQUESTS: tuple[Request, ...] = (
    *_MATMULS.values(),
    *_CASTS.values(),
    ("grouped_linear", "bf16", "nvfp4"),
    ("grouped_linear", "fp8_e4m3:row", "mxfp4"),
    ("quantize_both", "bf16", "mxfp8"),
    ("silu_mul_quantize", "bf16", "nvfp4"),
    ("rms_norm_quantize", "bf16", "fp8_e4m3:row"),
    ("dequantize", "fp8_e4m3", "bf16"),
    ("dequantize", "nvfp4", "bf16"),
    ("attention", "bf16", "fp8_e4m3:row"),
)
_TYPICAL = _MATMULS["16-bit x any"]
CHIPS = [name for name in TARGETS if name != "cpu"]  # that one stands for whichever this machine has


def support(
    target: Annotated[
        str | None, typer.Option(help="A chip such as sm_90 or gfx942, or a device. By default all.")
    ] = None,
    triton: Annotated[str | None, typer.Option(help="Answer for this Triton version, not the installed one.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")] = False,
) -> None:
    """Say what is native, emulated or plain PyTorch on each chip, and why. Needs no GPU."""
    if as_json:
        records = [
            {"target": resolve_target(each).name, "op": op, "formats": formats, **dataclasses.asdict(answer)}
            for each in (TARGETS if target is None else [target])
            for (op, *formats), answer in zip(_REQUESTS, _answers(each, triton), strict=True)
        ]
        print(json.dumps(records, indent=2))
    elif target is None:
        console().print(overview([triton]))
        here, kernel = resolve_target(None).name, supports(*_TYPICAL, triton=triton).kernel
        print("\nA matmul's format is that of both operands. All else is emulated.")
        print(f"This machine is {here}, with the {kernel} kernel. For reasons, add --target.")
    else:
        _print_one(resolve_target(target).name, _answers(target, triton))


def _answers(target: str, triton: str | None) -> list[Support]:
    return [supports(*request, target=target, triton=triton) for request in _REQUESTS]


def overview(tritons: Sequence[str | None]) -> Table:
    """What is native on each chip. Of several Tritons, oldest first, it names the one that an answer needs."""
    alike = defaultdict(list)
    for chip in CHIPS:
        alike[_native(_MATMULS, chip, tritons), _native(_CASTS, chip, tritons)].append(chip)
    table = Table("Chips", "Native matmuls", "Native casts to", box=box.HORIZONTALS, show_lines=True, show_edge=False)
    for cells, chips in alike.items():
        table.add_row(", ".join(chips), *cells)
    return table


def _native(requests: dict[str, Request], chip: str, tritons: Sequence[str | None]) -> str:
    if supports(*_TYPICAL, target=chip, triton=tritons[-1]).level == "reference":
        return "plain PyTorch"
    by_first_triton = defaultdict(list)
    for name, request in requests.items():
        levels = [supports(*request, target=chip, triton=triton).level for triton in tritons]
        if levels[-1] == "native":
            by_first_triton[levels.index("native")].append(name)
    lines = [
        (f"from Triton {tritons[first]}: " if first else "") + ", ".join(names)
        for first, names in sorted(by_first_triton.items())
    ]
    return "; ".join(lines) or "none"


def _print_one(name: str, row: list[Support]) -> None:
    table = Table("request", "level, kernel, evidence", "reason", title=name, box=box.HORIZONTALS, show_lines=True)
    table.columns[0].no_wrap = table.columns[1].no_wrap = True
    for (op, *formats), answer in zip(_REQUESTS, row, strict=True):
        facts = (answer.level, answer.kernel, answer.evidence)
        table.add_row("\n".join([op, *formats]), "\n".join(fact or "-" for fact in facts), answer.reason)
    console().print(table)
