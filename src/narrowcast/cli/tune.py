"""narrowcast tune"""

import contextlib
import re
from typing import Annotated

import torch
import typer

from narrowcast import stores
from narrowcast.bench import tuning
from narrowcast.cli.terminal import note, plain_dtype, quiet_transformers
from narrowcast.errors import ArgumentError, NarrowcastError
from narrowcast.formats.catalog import PLAIN_FORMATS, get_format
from narrowcast.integrations.transformers.loading import load
from narrowcast.kernels.contract.specs.linear import MAX_EXPERTS, LinearVariant
from narrowcast.ops.compute import checked_compute
from narrowcast.runtime import tuned
from narrowcast.targets import usable_device

_ROWS = ",".join(str(1 << power) for power in range(13))
_MOST_ROWS, _MOST_WEIGHTS = 1 << 16, 1 << 33


def tune(
    model: Annotated[str | None, typer.Argument(help="A language model's folder or hub id.")] = None,
    shapes: Annotated[str | None, typer.Option(help="In place of a model: NxK or ExNxK, separated by commas.")] = None,
    format: Annotated[str | None, typer.Option(help="Of the weights. By default the model's.")] = None,
    activations: Annotated[str | None, typer.Option(help="With --shapes: the format that x is quantized to.")] = None,
    dtype: Annotated[str | None, typer.Option(help="bf16, fp16 or fp32. By default bf16, or the model's.")] = None,
    fuse: Annotated[bool, typer.Option(help="Join q, k and v, and gate and up, as generating does.")] = True,
    compute: Annotated[str | None, typer.Option(help="Tune many rows as this runs them: 8bit, fp8 or int8.")] = None,
    rows: Annotated[str, typer.Option(help="The values of M to time, separated by commas.")] = _ROWS,
    device: Annotated[str | None, typer.Option(help="By default the current GPU, or else the CPU.")] = None,
) -> None:
    """Time every tile of the matmul kernels on this card, check their values, and store the fastest for later runs."""
    chosen, row_counts, compute = usable_device(device), _row_counts(rows), checked_compute(compute)
    plain = None if dtype is None else plain_dtype(dtype)
    if (model is None) == (shapes is None):
        raise ArgumentError("name a model or give --shapes, and not both")
    if model is not None and activations is not None:
        raise ArgumentError("--activations goes with --shapes; a model's come from its checkpoint")
    if model is not None:
        variants = _of_model(model, format, fuse, plain, chosen)
    else:
        variants = _of_shapes(shapes or "", format, activations, plain or torch.bfloat16)
    with torch.cuda.device(chosen) if chosen.type == "cuda" else contextlib.nullcontext():
        products = tuning.products(variants, row_counts, compute, chosen)
        trials = [_printed(trial) for each, counts in products.items() for trial in tuning.trials(each, counts, chosen)]
    if timed := {trial.key: trial.tile for trial in trials if trial.own_microseconds}:
        path = tuned.save(chosen, timed)
        stores.reset()
        print(f"another tile is faster in {sum(map(bool, timed.values()))} of {len(timed)} cases; stored in {path}")
    else:
        print("nothing to tune: no kernel for these calls has more than one tile here")
    if faults := sum(len(trial.faults) for trial in trials):
        raise NarrowcastError(f"{faults} tiles gave wrong values. Please report this with `narrowcast doctor`")


def _row_counts(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(re.fullmatch(r"[0-9]{1,9}", word) and 0 < int(word) <= _MOST_ROWS for word in words):
        raise ArgumentError(f"--rows must be numbers from 1 to {_MOST_ROWS}, separated by commas, not {text!r}")
    return sorted(set(map(int, words)))


def _of_model(
    name: str, format: str | None, fuse: bool, dtype: torch.dtype | None, device: torch.device
) -> list[LinearVariant]:
    quiet_transformers()
    model = load(name, device, dtype, format=format, activations="auto", fuse=fuse)
    if getattr(model, "main_input_name", None) != "input_ids" or model.config.is_encoder_decoder:
        raise ArgumentError(f"{name} needs other input than token ids; give its layers' --shapes")
    if not (variants := tuning.variants_called_by(model, device)):
        raise ArgumentError("the model has no quantized layers; name a --format for them, such as nvfp4")
    return variants


def _of_shapes(text: str, format: str | None, activations: str | None, dtype: torch.dtype) -> list[LinearVariant]:
    if format is None:
        raise ArgumentError("--shapes needs the weights' --format, such as nvfp4")
    formats = (get_format(activations).name if activations else PLAIN_FORMATS[dtype], get_format(format).name)
    variants = []
    for shape in text.lower().split(","):
        match = re.fullmatch(r"(?:([1-9][0-9]{0,8})x)?([1-9][0-9]{0,8})x([1-9][0-9]{0,8})", shape.strip())
        if match is None:
            raise ArgumentError(f"{shape!r} is not a shape such as 6144x4096, or 32x4096x7168 for experts")
        experts, n, k = map(int, match.groups("0"))
        if experts > MAX_EXPERTS or max(experts, 1) * n * k > _MOST_WEIGHTS:
            raise ArgumentError(f"{shape} has more than {MAX_EXPERTS} experts or {_MOST_WEIGHTS} weights")
        op = "grouped_linear" if experts else "linear"
        variants.append(LinearVariant(op, formats, k, n, dtype, has_bias=False, experts=experts))
    return list(dict.fromkeys(variants))


def _printed(trial: tuning.Trial) -> tuning.Trial:
    outcome = (
        f"its own choice, {trial.own_microseconds:.1f} us" if trial.own_microseconds else "no tiles to choose from"
    )
    if trial.tile is not None:
        outcome = f"tile {trial.tile}, {trial.microseconds:.1f} us for {trial.own_microseconds:.1f}"
    print(f"{trial.key[1]}: {outcome}", flush=True)
    for fault in trial.faults:
        note(f"{trial.key[1]}: {fault}")
    return trial
