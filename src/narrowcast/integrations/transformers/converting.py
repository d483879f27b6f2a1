"""Turn one checkpoint into another, a tensor at a time: quantize it, or change its dialect."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import nn

from narrowcast.checkpoints import dialects, files, model_card, output, shards, side_files
from narrowcast.checkpoints.dialect import Dialect
from narrowcast.checkpoints.dialects import DEFAULT_DIALECT, gpt_oss
from narrowcast.checkpoints.writing import Encoder, dialect_to_write
from narrowcast.errors import ArgumentError
from narrowcast.formats.catalog import get_format
from narrowcast.integrations.config import QuantizationConfig
from narrowcast.integrations.transformers.quantizing_files import FileTensors
from narrowcast.integrations.transformers.saving import ModelTensors
from narrowcast.integrations.transformers.source_files import SourceFiles
from narrowcast.integrations.transformers.tensor_names import in_layer_order
from narrowcast.integrations.vllm.obstacles import vllm_obstacles
from narrowcast.printable import warn
from narrowcast.targets import usable_device
from narrowcast.weights.planning import DEFAULT_SKIP, Formats, checked_formats

Location = str | os.PathLike[str]


class Converted(NamedTuple):
    name: str
    format: str
    error: float | None  # relative L2, against the source; None where the bytes were carried over


def convert(
    source: Location,
    destination: Location,
    format: str | None = None,
    dialect: str | None = None,
    *,
    activations: str | None = None,
    skip: Sequence[str] = (),
    formats: Formats | None = None,
    scale_rule: str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    overwrite: bool = False,
    device: str | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[Converted]:
    """`progress` is called with the bytes of the source done and their total."""
    encoder, chosen_device = _encoder(dialect, destination), usable_device(device)
    format, activations = (None if name is None else get_format(name).name for name in (format, activations))
    for option, each in [("--format", format), *checked_formats(formats).items()]:
        if each is not None:
            encoder.check_format(each, option)
    config = QuantizationConfig()
    if is_rounded := format or formats:
        config = QuantizationConfig(format, activations, [*DEFAULT_SKIP, *skip], formats=formats, scale_rule=scale_rule)
    if activations == "nvfp4":
        raise ArgumentError("nvfp4 activations need calibration; add --calibrate, or leave --activations out")
    found = check_destination(source, destination, dialect, revision=revision, subfolder=subfolder, overwrite=overwrite)
    if dialect is None and encoder.dialect.name == DEFAULT_DIALECT and not activations and not formats:
        encoder = _encoder(_usual_dialect(found, format), destination)
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        progress(done := done + count, total)

    models = {path: FileTensors(path, config, encoder, chosen_device, advance) for path in found.models}
    if (activations or skip or scale_rule or formats) and any(each.contents.packed for each in models.values()):
        raise ArgumentError("--activations, --skip, --formats and --scale-rule apply only to an unquantized source")
    total = sum(tensor.nbytes for each in models.values() for tensor in each.contents.tensors.values())
    options = {"format": format, "formats": formats, "skip": skip, "activations": activations, "scale_rule": scale_rule}
    recipe = model_card.recipe("Rounded to nearest, with no calibration", options) if is_rounded else None
    return _write(found, models, destination, encoder.dialect, overwrite, model_card.Provenance(source, recipe))


def _usual_dialect(source: SourceFiles, format: str | None) -> str:
    """Other runtimes read gpt-oss only in its own dialect, in which MXFP4 is for the experts alone."""
    config, settings = dialects.read_config(source.root) if source.root.is_dir() else ({}, None)
    is_mxfp4 = dialects.dialect_of(settings, source.root) is gpt_oss.DIALECT if settings else format == "mxfp4"
    return gpt_oss.DIALECT.name if is_mxfp4 and config.get("model_type") == gpt_oss.MODEL_TYPE else DEFAULT_DIALECT


def check_destination(
    source: Location,
    destination: Location,
    dialect: str | None = None,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    overwrite: bool = False,
) -> SourceFiles:
    """Find the source, and refuse a destination that cannot be written or that the source depends on."""
    is_file = _encoder(dialect, destination).writes_one_file(destination)
    if files.is_hub_id(source):
        output.checked_destination(destination, overwrite, is_file=is_file)  # before a download that may be long
    found = SourceFiles.at(source, revision, subfolder)
    output.checked_destination(destination, overwrite, [found.root, *found.own_files()], is_file=is_file)
    if is_file and len(found.models) > 1:
        raise ArgumentError(f"{source} has several models, and one file holds one; name a --subfolder")
    return found


def write_model(
    model: nn.Module,
    source: Location,
    destination: Location,
    dialect: str | None = None,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    overwrite: bool = False,
    recipe: str,
) -> list[Converted]:
    """As `convert`, for a model that was loaded from `source` and changed in memory. No errors are measured.

    `recipe` says how, for the model card.
    """
    found = check_destination(source, destination, dialect, revision=revision, subfolder=subfolder, overwrite=overwrite)
    tensors = ModelTensors(model)
    found.models, chosen = found.models[:1], tensors.encoder(dialect).dialect
    provenance = model_card.Provenance(source, recipe)
    return _write(found, {found.models[0]: tensors}, destination, chosen, overwrite, provenance)


def _encoder(dialect: str | None, destination: Location) -> Encoder:
    usual = "comfyui" if Path(destination).suffix.lower() == files.SUFFIX else DEFAULT_DIALECT
    return Encoder(dialect_to_write(dialect or usual))


def _write(
    source: SourceFiles,
    models: Mapping[Path, FileTensors | ModelTensors],
    destination: Location,
    dialect: Dialect,
    overwrite: bool,
    provenance: model_card.Provenance,
) -> list[Converted]:
    is_file = Encoder(dialect).writes_one_file(destination)
    carried = source.side_files(Path(destination).expanduser().resolve(), is_file)
    target, report = output.checked_destination(destination, overwrite, carried, is_file=is_file), []
    with output.drafted(target, overwrite, is_file=is_file) as draft:
        side_files.copy(carried, source.root, draft)
        encoders, obstacles = [], []
        for path, tensors in models.items():
            encoder, inside = Encoder(dialect), Path() if is_file else path.relative_to(source.root)
            (draft / inside).mkdir(exist_ok=True)
            shards.write(draft / inside, encoder, tensors.contents, tensors, tensors.facts)
            encoders.append(encoder)
            obstacles += vllm_obstacles(encoder, tensors.contents.config, tensors.facts)
            errors = tensors.errors if isinstance(tensors, FileTensors) else {}
            for layer in sorted(encoder.schemes, key=in_layer_order):
                name = "/".join((*inside.parts, layer))
                report.append(Converted(name, encoder.schemes[layer].weights, errors.get(layer)))
        for obstacle in obstacles:
            warn(obstacle)
        if misread := encoders[0].misread:
            warn(f"transformers would misread {misread}, so it refuses this checkpoint until narrowcast.register()")
        if not is_file and report:
            model_card.write(draft, provenance, encoders, vllm_opens=not obstacles)
    return report
