"""Turn one checkpoint into another, a tensor at a time: quantize it, or change its dialect."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from narrowcast.checkpoints import dialects, files, model_card, output, shards, side_files
from narrowcast.checkpoints.contents import Contents
from narrowcast.checkpoints.dialects import DEFAULT_DIALECT, gpt_oss
from narrowcast.checkpoints.writing import Encoder, ModelFacts, dialect_to_write
from narrowcast.errors import ArgumentError
from narrowcast.formats.catalog import get_format
from narrowcast.integrations.config import QuantizationConfig
from narrowcast.integrations.transformers import sources
from narrowcast.integrations.transformers.quantizing_files import QuantizedFiles
from narrowcast.integrations.transformers.saving import ModelTensors
from narrowcast.integrations.transformers.sources import SourceFiles
from narrowcast.integrations.transformers.tensor_names import ToFiles, in_layer_order
from narrowcast.integrations.vllm.obstacles import vllm_obstacles
from narrowcast.printable import warn
from narrowcast.targets import usable_device
from narrowcast.weights.planning import DEFAULT_SKIP, Formats, checked_formats, format_to_apply

Place = str | os.PathLike[str]
Advance = Callable[[int], None]


class Converted(NamedTuple):
    name: str
    format: str
    error: float | None  # relative L2, against the source; None where the bytes were carried over


@dataclass
class _Job:
    """One model to write."""

    contents: Contents
    tensors: Callable[[Advance], Iterable[tuple[str, Tensor]]]
    facts: ModelFacts
    errors: dict[str, float] = field(default_factory=dict)


def convert(
    source: Place,
    destination: Place,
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
    config = None
    if format or formats:
        config = QuantizationConfig(format, activations, [*DEFAULT_SKIP, *skip], formats=formats, scale_rule=scale_rule)
    if activations == "nvfp4":
        raise ArgumentError("nvfp4 activations need calibration; add --calibrate, or leave --activations out")
    found = check_destination(source, destination, dialect, revision=revision, subfolder=subfolder, overwrite=overwrite)
    has_options = bool(activations or skip or scale_rule or formats)
    if dialect is None and encoder.dialect.name == DEFAULT_DIALECT and not activations and not formats:
        dialect = _usual_dialect(found, format)
        encoder = _encoder(dialect, destination)
    jobs = {path: _job(path, config, has_options, encoder, chosen_device) for path in found.models}
    done, total = 0, sum(tensor.nbytes for job in jobs.values() for tensor in job.contents.tensors.values())

    def advance(count: int) -> None:
        nonlocal done
        done += count
        progress(done, total)

    options = {"format": format, "formats": formats, "skip": skip, "activations": activations, "scale_rule": scale_rule}
    recipe = model_card.recipe("Rounded to nearest, with no calibration", options) if config else None
    return _write(found, jobs, destination, dialect, overwrite, advance, model_card.Provenance(source, recipe))


def _usual_dialect(source: SourceFiles, format: str | None) -> str:
    """Other runtimes read gpt-oss only in its own dialect, in which MXFP4 is for the experts alone."""
    config, settings = dialects.read_config(source.root) if source.root.is_dir() else ({}, None)
    is_mxfp4 = dialects.dialect_of(settings, source.root) is gpt_oss.DIALECT if settings else format == "mxfp4"
    return gpt_oss.DIALECT.name if is_mxfp4 and config.get("model_type") == gpt_oss.MODEL_TYPE else DEFAULT_DIALECT


def check_destination(
    source: Place,
    destination: Place,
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
    source: Place,
    destination: Place,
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
    dialect, provenance = tensors.encoder(dialect).dialect.name, model_card.Provenance(source, recipe)
    jobs = {found.models[0]: _Job(tensors.contents, lambda _: tensors, tensors.facts)}
    return _write(
        SourceFiles(found.root, list(jobs)), jobs, destination, dialect, overwrite, lambda _: None, provenance
    )


def _encoder(dialect: str | None, destination: Place) -> Encoder:
    usual = "comfyui" if Path(destination).suffix.lower() == files.SUFFIX else DEFAULT_DIALECT
    return Encoder(dialect_to_write(dialect or usual))


def _job(
    path: Path, config: QuantizationConfig | None, has_options: bool, encoder: Encoder, device: torch.device
) -> _Job:
    """Everything that can be checked without reading a weight's values is checked here."""
    contents = sources.read(path)
    format_to_apply({weight.format for weight in contents.packed.values()}, config.format if config else None, path)
    if contents.packed and has_options:
        raise ArgumentError("--activations, --skip, --formats and --scale-rule apply only to an unquantized source")
    if not contents.packed and config is None:
        raise ArgumentError(f"{path} is not quantized; name a --format, such as nvfp4")
    if (only := encoder.writer.model_type) not in (None, found := contents.config.get("model_type")):
        raise ArgumentError(f"the {encoder.dialect.name} dialect is for {only} models, not {found}")
    for name, weight in contents.packed.items():
        encoder.check_format(weight.format, name)
    fitted = sources.fitting_model(path, contents, is_needed=not contents.packed)
    if fitted and config and not contents.packed:
        quantized = QuantizedFiles(*fitted, contents, config, encoder, device)
        return _Job(contents, quantized.tensors, quantized.facts, quantized.errors)

    def unchanged(advance: Advance) -> Iterator[tuple[str, Tensor]]:
        for name in sorted(contents.tensors, key=in_layer_order):
            yield name, contents.tensors[name]
            advance(contents.tensors[name].nbytes)

    if fitted is None:
        return _Job(contents, unchanged, ModelFacts())
    return _Job(contents, unchanged, ToFiles(fitted[0].model, ()).facts(fitted[1]))


def _write(
    source: SourceFiles,
    jobs: dict[Path, _Job],
    destination: Place,
    dialect: str | None,
    overwrite: bool,
    advance: Advance,
    provenance: model_card.Provenance,
) -> list[Converted]:
    is_file = _encoder(dialect, destination).writes_one_file(destination)
    carried = source.side_files(Path(destination).expanduser().resolve(), is_file)
    target, report = output.checked_destination(destination, overwrite, carried, is_file=is_file), []
    with output.drafted(target, overwrite, is_file=is_file) as draft:
        side_files.copy(carried, source.root, draft)
        encoders, obstacles = [], []
        for path, job in jobs.items():
            encoder, inside = _encoder(dialect, destination), Path() if is_file else path.relative_to(source.root)
            (draft / inside).mkdir(exist_ok=True)
            shards.write(draft / inside, encoder, job.contents, job.tensors(advance), job.facts)
            encoders.append(encoder)
            obstacles += vllm_obstacles(encoder, job.contents.config, job.facts)
            for layer in sorted(encoder.schemes, key=in_layer_order):
                name = "/".join((*inside.parts, layer))
                report.append(Converted(name, encoder.schemes[layer].weights, job.errors.get(layer)))
        for obstacle in obstacles:
            warn(obstacle)
        if misread := encoders[0].misread:
            warn(f"transformers would misread {misread}, so it refuses this checkpoint until narrowcast.register()")
        if not is_file and report:
            model_card.write(draft, provenance, encoders, vllm_opens=not obstacles)
    return report
