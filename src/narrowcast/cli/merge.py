"""narrowcast merge"""

from pathlib import Path
from typing import Annotated

import typer

from narrowcast.calibration.samples import enough_tokens, row_length
from narrowcast.calibration.tokenizing import token_rows
from narrowcast.checkpoints import output
from narrowcast.cli.calibrating import rows_of
from narrowcast.cli.terminal import note, progress_bar, quiet_transformers
from narrowcast.errors import ArgumentError
from narrowcast.formats.catalog import get_format
from narrowcast.integrations import adapters
from narrowcast.integrations.transformers import converting
from narrowcast.integrations.transformers.loading import load
from narrowcast.integrations.transformers.tokenizer import load_tokenizer
from narrowcast.targets import usable_device
from narrowcast.training.adapters import adapted_layers
from narrowcast.training.merging import merge_lora


def merge(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="[MODEL] ADAPTER", help="Folders or hub ids. By default, the model that ADAPTER names."),
    ],
    destination: Annotated[Path, typer.Argument(metavar="DST", help="The folder to make.")],
    format: Annotated[str | None, typer.Option(help="Quantize an unquantized MODEL to this, as for training.")] = None,
    calibrate: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The training data. Without it, the model writes its own.")
    ] = None,
    samples: Annotated[int | None, typer.Option(min=1, help="With --calibrate: take this many rows.")] = None,
    length: Annotated[int | None, typer.Option(min=2, help="With --calibrate: most tokens a row; 512.")] = None,
    dense: Annotated[bool, typer.Option("--dense", help="Leave the adapted weights unquantized.")] = False,
    max_loss: Annotated[float, typer.Option(min=0, help="Refuse to lose more of the adapter than this share.")] = 0.5,
    dialect: Annotated[str | None, typer.Option(help="As for convert.")] = None,
    device: Annotated[str | None, typer.Option(help="Such as cpu or cuda:1. By default a GPU if there is one.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the checkpoint at DST.")] = False,
) -> None:
    """Fold a LoRA adapter into a model's quantized weights."""
    if len(sources) > 2:
        raise ArgumentError("give an adapter and a destination, or a model, an adapter and a destination")
    if calibrate is None and (samples or length):
        raise ArgumentError("--samples and --length need --calibrate and a file of samples")
    if destination.suffix.lower() == ".safetensors":
        raise ArgumentError("merge writes a folder, not one file")
    format, where = format and get_format(format).name, usable_device(device)
    quiet_transformers()
    folders = adapters.locate(*sources)
    if not folders.adapters:
        raise ArgumentError(f"{sources[0]} is no adapter; give the adapter's folder after it")
    converting.check_destination(folders.model, destination, dialect, overwrite=overwrite)
    kept = [*folders.adapters.values(), *([calibrate] if calibrate else [])]
    target = output.checked_destination(destination, overwrite, kept)
    has_own_tokenizer = folders.tokenizer != folders.model
    tokenizer = load_tokenizer(folders.tokenizer) if calibrate or has_own_tokenizer else None
    if calibrate is not None:
        next(token_rows(calibrate, tokenizer, 2))  # a bad file is refused before the weights are read

    with progress_bar("loading") as progress:
        base = load(folders.model, where, activations="checkpoint", format=format, progress=progress)
    model = adapters.attach(base, folders.adapters)
    length = row_length(base, length)
    wanted = enough_tokens([each.layer for each in adapted_layers(base).values()], length)
    rows = None if calibrate is None else rows_of(calibrate, tokenizer, length, samples, wanted)
    with progress_bar("merging") as progress:
        merged, report = merge_lora(model, rows, dense, max_loss=max_loss, progress=progress)
    with output.drafted(target, overwrite) as draft:
        converting.write_model(merged, folders.model, draft, dialect, recipe="`narrowcast merge` added an adapter.")
        if has_own_tokenizer and tokenizer is not None:
            tokenizer.save_pretrained(draft)
    print(f"lost {report.lost:.1%} of the adapter's effect; {report.distance:.1%} as far off as no adapter")
    note(f"wrote {destination}")
