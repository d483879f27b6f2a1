"""narrowcast convert"""

import importlib.util
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from narrowcast.cli.calibrating import Calibration, convert_calibrated
from narrowcast.cli.terminal import (
    Revision,
    Subfolder,
    formats_by_layer,
    note,
    one_line,
    progress_bar,
    quiet_transformers,
    warnings_as_notes,
)
from narrowcast.integrations.transformers import converting


def convert(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A folder, a safetensors file or a hub id.")],
    destination: Annotated[Path, typer.Argument(metavar="DST", help="The folder or safetensors file to make.")],
    format: Annotated[str | None, typer.Option(help="Quantize an unquantized model's weights to this.")] = None,
    formats: Annotated[
        list[str] | None,
        typer.Option(metavar="LAYER=FORMAT", help="Another format for a layer, head or embedding. Repeatable."),
    ] = None,
    dialect: Annotated[
        str | None, typer.Option(help="compressed-tensors, modelopt, gpt-oss or comfyui. By default, by the model.")
    ] = None,
    activations: Annotated[
        str | None, typer.Option(help="With --format: a format for inputs, scaled as they come.")
    ] = None,
    skip: Annotated[list[str] | None, typer.Option(help="With --format: a module to leave alone. Repeatable.")] = None,
    scale_rule: Annotated[str | None, typer.Option(help="With --format: such as mse.")] = None,
    calibrate: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Round so that the output on this text, JSONL, JSON or Parquet changes least."
        ),
    ] = None,
    bits: Annotated[float | None, typer.Option(help="With --calibrate: mix in FP8, up to these bits a weight.")] = None,
    recipe: Annotated[str | None, typer.Option(help="With --calibrate: default, thorough or distill.")] = None,
    smooth: Annotated[
        bool | None,
        typer.Option("--smooth/--no-smooth", help="With --calibrate: even out channels; on for 4-bit activations."),
    ] = None,
    rotate: Annotated[
        bool | None, typer.Option("--rotate", help="With --calibrate: mix inputs as the model runs. It helps MXFP4.")
    ] = None,
    kv_cache: Annotated[str | None, typer.Option(help="With --calibrate: fp8_e4m3 adds the cache's scales.")] = None,
    samples: Annotated[int | None, typer.Option(min=1, help="With --calibrate: rows of text; 32 or more.")] = None,
    length: Annotated[int | None, typer.Option(min=2, help="With --calibrate: tokens a row; 512.")] = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    device: Annotated[str | None, typer.Option(help="Where to quantize. By default a GPU if there is one.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the checkpoint at DST.")] = False,
) -> None:
    """Quantize a checkpoint, or change its dialect. Each layer's error goes to stdout."""
    calibration = Calibration(calibrate, bits, recipe, smooth, rotate, kv_cache, samples, length)
    calibration.check(scale_rule)
    options: dict[str, Any] = {"activations": activations, "skip": skip or [], "formats": formats_by_layer(formats)}
    options |= {"revision": revision, "subfolder": subfolder, "overwrite": overwrite, "device": device}
    if importlib.util.find_spec("transformers"):
        quiet_transformers()
    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the draft is removed
    try:
        with warnings_as_notes():
            if calibrate is not None:
                layers = convert_calibrated(source, destination, format, dialect, calibration, **options)
            else:
                with progress_bar("converting") as progress:
                    layers = converting.convert(
                        *(source, destination, format, dialect),
                        scale_rule=scale_rule,
                        progress=lambda done, total: progress(100 * done // max(total, 1), 100),
                        **options,
                    )
    finally:
        signal.signal(signal.SIGTERM, usual)
    width = max(len(one_line(layer.name)) for layer in layers)
    for layer in layers:
        error = "error 0 (codes kept)" if layer.error is None else f"error {layer.error:.4f}"
        print(f"{one_line(layer.name):{width}}  {layer.format}" + ("" if calibrate else f"  {error}"))
    written = destination.expanduser()
    size = sum(path.stat().st_size for path in ([written] if written.is_file() else written.rglob("*.safetensors")))
    note(f"wrote {destination}: {len(layers)} quantized layers, {decimal(size)} of weights")
