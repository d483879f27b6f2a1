"""narrowcast eval"""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.filesize import decimal
from torch import Tensor

from narrowcast.bench.chart import check_destination
from narrowcast.bench.report import write_whole
from narrowcast.calibration.samples import row_length
from narrowcast.calibration.tokenizing import token_rows
from narrowcast.cli.terminal import note, one_line, plain_dtype, progress_bar, quiet_transformers, warnings_as_notes
from narrowcast.errors import ArgumentError, UnsupportedError
from narrowcast.evaluation.chart import chart
from narrowcast.evaluation.comparison import Row, sizes, speeds
from narrowcast.evaluation.layer_losses import layer_losses
from narrowcast.evaluation.scoring import Score, evaluate
from narrowcast.formats.catalog import get_format
from narrowcast.integrations import adapters
from narrowcast.integrations.transformers.generation.optimize import optimize
from narrowcast.integrations.transformers.loading import load
from narrowcast.integrations.transformers.tokenizer import load_tokenizer, vocabulary_files
from narrowcast.ops.compute import checked_compute, least_rows
from narrowcast.targets import target_of, usable_device

_ROWS_FOR_LAYERS = 4  # a backward pass costs three forward ones, and a ranking needs few tokens
_WIDTH, _NAME_WIDTH = 80, 30
_SHARED_TOKENS = 0.95  # a fine-tuned model may rename a few special ones


def evaluate_command(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="Checkpoint folders or Hugging Face hub ids.")
    ],
    text: Annotated[Path, typer.Option(metavar="FILE", help="What to predict: text, JSONL, JSON or Parquet.")],
    reference: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model to compare with, usually the unquantized one.")
    ] = None,
    format: Annotated[
        list[str] | None,
        typer.Option(help="Quantize MODEL to this, and compare with MODEL itself. Repeatable, or a list with commas."),
    ] = None,
    adapter: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="A PEFT adapter for each MODEL, but not for --reference.")
    ] = None,
    compute: Annotated[
        list[str] | None,
        typer.Option(help="Multiply packed weights so: exact, 8bit, fp8 or int8. Repeatable, or a list with commas."),
    ] = None,
    samples: Annotated[int | None, typer.Option(min=1, help="Stop after this many rows. By default, all.")] = None,
    length: Annotated[int | None, typer.Option(min=2, help="Tokens a row: 512, or the model's context.")] = None,
    worst: Annotated[int, typer.Option(min=0, help="List this many of the layers that lose most.")] = 5,
    speed: Annotated[bool, typer.Option("--speed/--no-speed", help="Time each model's generation.")] = True,
    device: Annotated[str | None, typer.Option(help="Such as cpu or cuda:1. By default a GPU if there is one.")] = None,
    dtype: Annotated[str | None, typer.Option(help="bf16, fp16 or fp32. By default the checkpoint's.")] = None,
    json_path: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write all figures here.")] = None,
    chart_path: Annotated[
        Path | None, typer.Option("--chart", metavar="FILE", help="Draw quality against size: .svg or .png.")
    ] = None,
) -> None:
    """Measure perplexity, distance from a reference, size and speed. The table goes to stdout."""
    formats = [get_format(name).name for name in _listed(format)]
    computes = [None if name.lower() == "exact" else checked_compute(name) for name in _listed(compute)]
    if formats and len(models) > 1:
        raise ArgumentError("--format quantizes one MODEL; give either several formats or several models")
    where, precision = usable_device(device), None if dtype is None else plain_dtype(dtype)
    # Shorter rows would be multiplied exactly.
    least = max((least_rows(target_of(where), each) for each in computes if each), default=0)
    if length is not None and length < least:
        raise ArgumentError(f"--compute takes effect from {least} tokens a row here, but --length is {length}")
    _check_files(text, json_path, chart_path)
    quiet_transformers()
    folders = {each: adapters.locate(each, adapter) for each in models}
    candidates = [
        (name, folders[models[0]], name) if formats else (name, folders[name], None) for name in formats or models
    ]
    is_by_compute = any(computes) and len(models) == 1
    compared = adapters.locate(reference) if reference else folders[models[0]] if formats or is_by_compute else None
    reference = reference or models[0]
    tokenizer = _common_tokenizer([*([compared] if compared else []), *folders.values()])

    def loaded(source: adapters.Folders, format: str | None = None, compute: str | None = None) -> Any:
        with progress_bar("loading") as progress:  # quantized inputs as calibrated, even on a chip that emulates them
            model = load(
                source.model, where, precision, "checkpoint", format=format, compute=compute, progress=progress
            )
        if not model.can_generate():
            raise UnsupportedError(f"{source.name} is a {type(model).__name__}, not a causal language model")
        return adapters.attach(model, source.adapters)

    def rows_for(model: Any) -> Iterator[Tensor]:
        return itertools.islice(token_rows(text, tokenizer, max(least, row_length(model, length))), samples)

    def row_of(name: str, model: Any, score: Score, layers: dict[str, float]) -> Row:
        size, bits = sizes(model)  # before fusing, which repeats NVFP4's global scales
        prompt, decode = speeds(optimize(model), next(rows_for(model)), least) if speed else (None, None)
        return Row(one_line(name), score, size, bits, prompt, decode, layers)

    with warnings_as_notes():
        next(token_rows(text, tokenizer, 2))  # a bad file is refused before the weights are read
        original, rows = None if compared is None else loaded(compared), []
        for (stem, source, its_format), its_compute in itertools.product(candidates, computes or [None]):
            name = f"{stem}, {its_compute}" if its_compute else stem
            model = loaded(source, its_format, its_compute)
            count = sum(1 for _ in rows_for(model))
            with progress_bar(f"scoring {one_line(name)}") as progress:
                score = evaluate(model, rows_for(model), original, progress=lambda at, n=count: progress(at, n))  # type: ignore[misc]
            layers = {}
            if original is not None and worst:
                layers = layer_losses(model, original, list(itertools.islice(rows_for(model), _ROWS_FOR_LAYERS)))
            rows.append(row_of(name, model, score, layers))
            del model
        if original is not None:
            rows.insert(0, row_of(f"{reference} (reference)", original, _of_reference(rows[0].score), {}))

    _print_table(rows)
    _print_worst(rows, worst)
    note(f"{rows[0].score.tokens} tokens of {text} on {_name_of(where)}; ± is one standard error")
    if json_path is not None:
        report = {"text": str(text), "device": _name_of(where), "models": [row.as_json() for row in rows]}
        write_whole(json_path, (json.dumps(report, indent=2) + "\n").encode())
    if chart_path is not None:
        write_whole(chart_path, chart(rows, f"Quality on {one_line(text.name)}", chart_path.suffix[1:].lower()))


def _listed(options: list[str] | None) -> list[str]:
    return [name.strip() for names in options or () for name in names.split(",")]


def _check_files(text: Path, json_path: Path | None, chart_path: Path | None) -> None:
    if not text.is_file():
        raise ArgumentError(f"--text {text} is not a file")
    outputs = [path.resolve() for path in (json_path, chart_path) if path is not None]
    if len({text.resolve(), *outputs}) <= len(outputs):
        raise ArgumentError("--text, --json and --chart must be different files")
    for path in outputs:
        if path.is_dir() or not path.parent.is_dir():
            raise ArgumentError(f"cannot write {path}: it is a folder, or its own folder does not exist")
    if chart_path is not None:
        check_destination(chart_path)


def _common_tokenizer(models: list[adapters.Folders]) -> Any:
    """The first one's. Scores are by token, so they compare only where every id means the same."""
    first, *others = models
    tokenizer = load_tokenizer(first.tokenizer)
    ids = tokenizer.get_vocab()
    for other in others:
        is_own = other.tokenizer != first.tokenizer and vocabulary_files(other.tokenizer)
        theirs = load_tokenizer(other.tokenizer).get_vocab() if is_own else ids
        if sum(theirs.get(token) == at for token, at in ids.items()) < _SHARED_TOKENS * len(ids):
            raise ArgumentError(f"{other.name} and {first.name} have different tokenizers, so scores do not compare")
    return tokenizer


def _of_reference(score: Score) -> Score:
    assert score.reference_perplexity is not None and score.reference_perplexity_error is not None
    return Score(
        score.tokens, score.reference_perplexity, score.reference_perplexity_error, 0.0, 0.0, 1.0, 0.0, kl_p99=0.0
    )


def _name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)


def _print_table(rows: list[Row]) -> None:
    def shown(value: float | None, spec: str, error: float | None = None) -> str:
        return "" if value is None else f"{value:{spec}}" + (f" ± {error:{spec}}" if error else "")

    columns = {
        "Model": [row.name if len(row.name) <= _NAME_WIDTH else f"...{row.name[3 - _NAME_WIDTH :]}" for row in rows],
        "Size": [decimal(row.bytes) for row in rows],
        "Bits": [shown(row.bits, ".2f") for row in rows],
        "Perplexity": [shown(row.score.perplexity, ".2f", row.score.perplexity_error) for row in rows],
        "KL": [shown(row.score.kl, ".4f", row.score.kl_error) for row in rows],
        "KL p99": [shown(row.score.kl_p99, ".3f") for row in rows],
        "Top-1": [shown(row.score.top1, ".1%", row.score.top1_error) for row in rows],
        "Prompt tok/s": [shown(row.prompt_speed, ".0f") for row in rows],
        "Decode tok/s": [shown(row.decode_speed, ".1f") for row in rows],
    }
    names, *others = (_aligned(title, cells) for title, cells in columns.items() if any(cells))
    tables = [[names]]
    for column in others:  # what does not fit goes into another table below
        if sum(len(each[0]) + 2 for each in tables[-1]) + len(column[0]) > _WIDTH:
            tables.append([names])
        tables[-1].append(column)
    print("\n\n".join("\n".join(map("  ".join, zip(*table, strict=True))) for table in tables))


def _aligned(title: str, cells: list[str]) -> list[str]:
    width = max(map(len, [title, *cells]))
    return [(str.ljust if title == "Model" else str.rjust)(cell, width) for cell in (title, *cells)]


def _print_worst(rows: list[Row], count: int) -> None:
    for row in rows:
        if total := sum(row.layers.values()):
            print(f"\nLayers that lose most in {row.name}, by estimated share of the KL:")
            for name, loss in itertools.islice(row.layers.items(), count):
                print(f"  {loss / total:6.1%}  {one_line(name)}")
