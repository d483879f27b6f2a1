"""narrowcast convert --calibrate"""

import contextlib
import itertools
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from narrowcast.calibration import journal
from narrowcast.calibration.calibrate import DEFAULT_WIDER, calibrate, checked_settings, tokens_wanted
from narrowcast.calibration.samples import first_rows, row_length
from narrowcast.calibration.tokenizing import token_rows
from narrowcast.checkpoints import model_card
from narrowcast.checkpoints.dialects import DEFAULT_DIALECT
from narrowcast.checkpoints.writing import Encoder, dialect_to_write
from narrowcast.cli.terminal import note, progress_bar, quiet_transformers, show_log
from narrowcast.errors import ArgumentError, UnsupportedError
from narrowcast.integrations.transformers import converting
from narrowcast.integrations.transformers.loading import load
from narrowcast.integrations.transformers.quantizing_files import storable
from narrowcast.integrations.transformers.tokenizer import load_tokenizer
from narrowcast.models.adapter_guards import note_erasing_formats
from narrowcast.targets import usable_device
from narrowcast.weights.planning import DEFAULT_SKIP, Formats, chosen_layers, planned_formats, planned_roundings
from narrowcast.weights.quantize_model import quantize_model


@dataclass(frozen=True)
class Calibration:
    """The options that only calibration has."""

    text: Path | None
    bits: float | None
    recipe: str | None
    smooth: bool | None
    rotate: bool | None
    kv_cache: str | None
    samples: int | None
    length: int | None

    def check(self, scale_rule: str | None) -> None:
        given = [name for name, value in vars(self).items() if value is not None]
        if self.text is None and given:
            raise ArgumentError(f"--{given[0].replace('_', '-')} needs --calibrate and a file of samples")
        if self.text is not None and scale_rule is not None:
            raise ArgumentError("--calibrate chooses the scales itself; leave --scale-rule out")
        if self.text is not None and not self.text.is_file():
            raise ArgumentError(f"--calibrate {self.text} is not a file")


def convert_calibrated(
    source: str,
    destination: Path,
    format: str | None,
    dialect: str | None,
    options: Calibration,
    *,
    activations: str | None,
    skip: list[str],
    formats: Formats,
    device: str | None,
    **places: Any,
) -> list[converting.Converted]:
    """`places` are the revision, the subfolder and whether to overwrite. The dense model stays in the CPU's memory."""
    assert options.text is not None
    recipe, where = (options.recipe or "default").lower(), usable_device(device)
    if format is None:
        raise ArgumentError("--calibrate needs a --format, such as nvfp4")
    used, _, _ = checked_settings(format, activations, options.bits, recipe, options.kv_cache, DEFAULT_WIDER)
    if destination.suffix.lower() == ".safetensors":
        raise ArgumentError("--calibrate writes a folder, not one file")
    encoder = Encoder(dialect_to_write(dialect or DEFAULT_DIALECT))
    for subject, each in [("--format", used[0]), *(("the wider format of --bits", each) for each in used[1:])]:
        encoder.check_format(each, subject)
    found = converting.check_destination(source, destination, dialect, **places)
    if found.models != [found.root] or not found.root.is_dir():
        raise UnsupportedError("--calibrate takes a language model's folder; for other models, call nc.calibrate")
    quiet_transformers()
    show_log()
    tokenizer = load_tokenizer(found.root)
    next(token_rows(options.text, tokenizer, 2))  # a bad file is refused before the weights are read
    with progress_bar("loading") as progress:
        model = load(found.root, "cpu", progress=progress)
    if model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        raise UnsupportedError(f"a {type(model).__name__} needs more than text; give nc.calibrate its inputs")

    note_erasing_formats(model, [])  # calibration keeps a merged adapter
    named = planned_formats(model, None, (), formats)
    for name, each in named.items():
        encoder.check_format(each, name)
    left_out = [*DEFAULT_SKIP, *skip, *formats]
    left_out += _unstorable(model, chosen_layers(model, left_out), used[0], encoder)
    wanted = tokens_wanted(model, chosen_layers(model, left_out), recipe, None, options.length)
    samples = rows_of(options.text, tokenizer, row_length(model, options.length), options.samples, wanted)
    resolved = destination.expanduser().resolve()
    folder = resolved.with_name(f"{resolved.name}.calibrating")
    note(f"calibrating on {sum(map(len, samples))} tokens on {where}; if stopped, this command resumes")
    settings: dict[str, Any] = {"recipe": recipe, "smooth": options.smooth, "kv_cache": options.kv_cache}
    settings |= {"skip": left_out, "device": where, "resume": folder, "rotate": bool(options.rotate)}
    try:
        with progress_bar("calibrating") as progress:
            calibrate(model, format, samples, activations, options.bits, progress=progress, **settings)
        if named:
            quantize_model(model, None, formats=formats)
        given = {"format": format, "formats": formats, "skip": skip, "activations": activations}
        given |= vars(options) | {"calibrate": options.text.name, "text": None}
        how = model_card.recipe(f"Calibrated with the {recipe} recipe", given)
        layers = converting.write_model(model, source, destination, dialect, recipe=how, **places)
        for path in folder.glob(journal.PATTERN):
            path.unlink()
    except torch.OutOfMemoryError:
        note(f"the activations of all {len(samples)} rows are on {where}; fewer --samples need less memory")
        raise
    finally:
        with contextlib.suppress(OSError):  # it stays if anything is in it
            folder.rmdir()
    return layers


def _unstorable(model: Any, layers: dict[str, nn.Module], format: str, encoder: Encoder) -> list[str]:
    """The layers that a conversion without calibration leaves alone too, found before the long work."""
    planned = planned_roundings(model, dict.fromkeys(layers, format), None)
    if tied := planned.keys() & {key for pair in model.all_tied_weights_keys.items() for key in pair}:
        warnings.warn(f"{min(tied)} is tied to another weight, and stays unquantized", stacklevel=2)
    kept = {key.rpartition(".")[0] for key in storable(model, planned, encoder).keys() - tied}
    return [path for path in layers if path not in kept]


def rows_of(path: Path, tokenizer: Any, length: int, count: int | None, tokens: int) -> list[Tensor]:
    """The file's first `count` rows, or else as many as hold that many `tokens`."""
    rows = token_rows(path, tokenizer, length)
    if count is None:
        return first_rows(rows, tokens)
    if len(taken := list(itertools.islice(rows, count))) < count:
        warnings.warn(f"{path} gives only {len(taken)} of the {count} rows wanted", stacklevel=2)
    return taken
