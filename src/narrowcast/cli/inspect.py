"""narrowcast inspect"""

import dataclasses
import json
from collections.abc import Sequence
from typing import Annotated

import typer
from rich.filesize import decimal
from torch import Tensor

from narrowcast.checkpoints import dialects, files
from narrowcast.checkpoints.contents import Contents, Settings
from narrowcast.cli.terminal import Revision, Subfolder, one_line, warnings_as_notes
from narrowcast.formats.catalog import PLAIN_FORMATS
from narrowcast.ops.supports import resolve_target, supports
from narrowcast.tensor import QTensor


def inspect(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder, a safetensors file or a hub id.")],
    target: Annotated[
        str | None, typer.Option(help="A chip such as sm_90 or gfx942. By default this machine's.")
    ] = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")] = False,
) -> None:
    """Say what a checkpoint holds and how a chip will run it. Reads headers and config only."""
    resolve_target(target)
    with warnings_as_notes():
        summary = _summary(_headers(model, revision, subfolder), target)
    print(json.dumps(summary, indent=2) if as_json else "\n".join(_as_text(summary)))


def _headers(model: str, revision: str | None, subfolder: str | None) -> Contents:
    if files.is_hub_id(model):
        return dialects.read_hub_headers(model, revision, subfolder)
    return dialects.read(
        files.locate(model, may_be_file=True, revision=revision, subfolder=subfolder), headers_only=True
    )


def _summary(contents: Contents, target: str | None) -> Settings:
    groups: dict[tuple[str, str, str | None, bool], list[QTensor]] = {}
    for name, weight in contents.packed.items():
        recipe, op = (
            contents.recipes.get(name),
            "grouped_linear" if ".experts." in name or weight.ndim == 3 else "linear",
        )
        is_static = recipe is not None and recipe.scale is not None
        groups.setdefault((op, weight.format, recipe and recipe.format, is_static), []).append(weight)
    tensors = list(contents.tensors.values())
    plain = [tensor for tensor in tensors if not isinstance(tensor, QTensor)]
    dtype = next(
        (PLAIN_FORMATS[t.dtype] for t in sorted(plain, key=lambda t: -t.numel()) if t.dtype in PLAIN_FORMATS), "bf16"
    )
    return {
        "dialect": contents.dialect,
        "model_type": contents.config.get("model_type") or contents.config.get("_class_name"),
        "target": resolve_target(target).name,
        **_sizes(tensors),
        "formats": [
            {"format": format, "op": op, "tensors": len(weights), **_sizes(weights), "activations": inputs}
            | {"static_activations": is_static, **_running(op, inputs, dtype, format, target)}
            for (op, format, inputs, is_static), weights in groups.items()
        ],
        "unquantized": {"dtype": dtype, "tensors": len(plain), **_sizes(plain)},
        "kv_scales": len(contents.kv_scales),
    }


def _sizes(tensors: Sequence[Tensor]) -> Settings:
    count, size = sum(tensor.numel() for tensor in tensors), sum(tensor.nbytes for tensor in tensors)
    return {"parameters": count, "bytes": size, "bits_per_weight": round(8 * size / max(count, 1), 3)}


def _running(op: str, inputs: str | None, dtype: str, format: str, target: str | None) -> Settings:
    """What `load` does by default, and what the checkpoint's recipe would come to."""
    calibrated = supports(op, inputs, format, target=target) if inputs else None
    x_format = inputs if inputs and calibrated and calibrated.level == "native" else dtype
    return {
        "runs": {"activations": x_format, **dataclasses.asdict(supports(op, x_format, format, target=target))},
        "as_calibrated": calibrated and dataclasses.asdict(calibrated),
    }


def _as_text(summary: Settings) -> list[str]:
    def sizes(part: Settings) -> str:
        return f"{part['parameters']:,} weights at {part['bits_per_weight']:.2f} bits, {decimal(part['bytes'])}"

    lines = [f"dialect: {summary['dialect'] or 'none (unquantized)'}"]
    if summary["model_type"]:
        lines.append(one_line(f"model: {summary['model_type']}"))
    lines.append(f"memory: {sizes(summary)}")
    for group in summary["formats"]:
        runs, calibrated = group["runs"], group["as_calibrated"]
        kind = "tensors of experts" if group["op"] == "grouped_linear" else "layers"
        lines.append(f"{group['format']}: {group['tensors']} {kind}, {sizes(group)}")
        lines.append(f"  on {summary['target']}, with {runs['activations']} inputs: {runs['level']}; {runs['reason']}")
        if calibrated and calibrated["level"] != "native":
            lines.append(f'  with {group["activations"]} inputs (activations="checkpoint"): {calibrated["level"]}')
    plain = summary["unquantized"]
    lines.append(f"unquantized: {plain['tensors']} tensors, {sizes(plain)}")
    return lines + ([f"KV-cache scales: {summary['kv_scales']}, for a quantized cache"] if summary["kv_scales"] else [])
