"""Write a checkpoint in a dialect, a shard at a time."""

import json
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from narrowcast.checkpoints import files
from narrowcast.checkpoints.contents import Contents, Recipe, Scheme
from narrowcast.checkpoints.dialects import check_is_explained, compressed_tensors, gpt_oss, modelopt
from narrowcast.checkpoints.reading import check_scales, multiplier, word
from narrowcast.errors import ArgumentError, UnsupportedError
from narrowcast.formats.catalog import FORMATS
from narrowcast.tensor import QTensor, canonical_parts, wrap

SHARD_BYTES = 1_000_000_000  # one shard is held in memory

# Runtimes multiply these as one matrix, with one NVFP4 global scale.
_FUSED_ELSEWHERE = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))


class Writer(Protocol):
    """A dialect's module."""

    @property
    def NAME(self) -> str: ...
    @property
    def WEIGHT_FORMATS(self) -> tuple[str, ...]: ...
    def nearest_scheme(self, scheme: Scheme) -> Scheme: ...
    def encode(self, name: str, weight: QTensor, scheme: Scheme, input_scale: Tensor | None) -> dict[str, Tensor]: ...
    def encode_kv_scale(self, name: str, scale: Tensor) -> dict[str, Tensor]: ...
    def describe(self, schemes: dict[str, Scheme], ignore: list[str], has_kv_scales: bool) -> dict[str, Any]: ...


_WRITERS: list[Writer] = [compressed_tensors, modelopt, gpt_oss]


def writer_for(dialect: str) -> Writer:
    for writer in _WRITERS:
        if word(dialect).replace("_", "-") == writer.NAME:
            return writer
    raise ArgumentError(
        f"cannot write the dialect {dialect!r}; those written are {', '.join(w.NAME for w in _WRITERS)}"
    )


def check_format(writer: Writer, format: str, subject: str) -> None:
    if format not in writer.WEIGHT_FORMATS:
        raise UnsupportedError(
            f"{subject} is {format}, but {writer.NAME} holds only {', '.join(writer.WEIGHT_FORMATS)}"
        )


def fused_group(name: str) -> str:
    """A name that the weights which other runtimes fuse have in common."""
    owner, _, layer = name.removesuffix(".weight").rpartition(".")
    return next((f"{owner}.{group[0]}" for group in _FUSED_ELSEWHERE if layer in group), name)


def write(folder: Path, writer: Writer, contents: Contents, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """`tensors` stands in for those of `contents`, so that they can be made one at a time."""
    schemes: dict[str, Scheme] = {}
    unquantized: list[str] = []
    _write_shards(folder, _encoded(writer, contents, tensors, schemes, unquantized))
    config = dict(contents.config)
    if schemes:
        ignore = sorted({*unquantized, "lm_head"} - schemes.keys())  # a tied head has no tensor of its own
        config["quantization_config"] = described = writer.describe(schemes, ignore, bool(contents.kv_scales))
        if writer is compressed_tensors and "text_config" in config:
            compressed_tensors.allow_for_renaming(described, list(schemes))
        if writer is modelopt:
            write_json(folder / modelopt.SETTINGS_FILE, modelopt.as_settings_file(described))
    write_json(folder / files.CONFIG, config)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _encoded(
    writer: Writer,
    contents: Contents,
    tensors: Iterable[tuple[str, Tensor]],
    schemes: dict[str, Scheme],
    unquantized: list[str],
) -> Iterator[dict[str, Tensor]]:
    """Each tensor as the dialect stores it. Fills `schemes` and `unquantized` on the way."""
    global_scales: dict[str, set[float]] = {}
    changes: dict[str, str] = {}
    for name, tensor in tensors:
        if tensor.is_meta:
            raise ArgumentError(f"{name} is on the meta device or offloaded, so it has no values to save")
        if not isinstance(tensor, QTensor):
            check_is_explained(name, tensor)
            if name.endswith(".weight") and tensor.ndim == 2:
                unquantized.append(name.removesuffix(".weight"))
            yield {name: tensor}
            continue
        recipe = contents.recipes.get(name)
        weight = _storable(writer, name, tensor)
        wanted = Scheme(weight.format, recipe and recipe.format, recipe is not None and recipe.scale is not None)
        schemes[name.removesuffix(".weight")] = scheme = writer.nearest_scheme(wanted)
        if scheme != wanted:
            changes.setdefault(f"{_in_words(wanted)}, so it says {_in_words(scheme)}", name)
        if weight.global_scale is not None:
            global_scales.setdefault(fused_group(name), set()).add(weight.global_scale.item())
        yield writer.encode(name, weight, scheme, _input_scale(name, recipe) if scheme.is_static else None)
    for name, scale in contents.kv_scales.items() if schemes else ():
        if scale.numel() != 1:
            raise UnsupportedError(f"{name} has a scale for each head; only one a layer can be written")
        yield writer.encode_kv_scale(name, scale.clone())
    for change, name in changes.items():
        warnings.warn(f"{writer.NAME} cannot say {change} (first for {name}); the weights are exact", stacklevel=2)
    if unshared := [group for group, scales in global_scales.items() if len(scales) > 1]:
        warnings.warn(
            f"{unshared[0]} and the layers fused with it have different NVFP4 global scales, which vLLM misreads; "
            "`narrowcast convert --format nvfp4` on the unquantized checkpoint gives them one",
            stacklevel=2,
        )


def _in_words(scheme: Scheme) -> str:
    kind = "static" if scheme.is_static else "dynamic"
    return f"{scheme.weights} with {f'{kind} {scheme.activations}' if scheme.activations else 'unquantized'} inputs"


def _input_scale(name: str, recipe: Recipe | None) -> Tensor:
    assert recipe is not None and recipe.scale is not None
    if recipe.scale.numel() != 1:
        raise UnsupportedError(f"the input of {name} has several static scales, but dialects hold one")
    return recipe.scale.cpu().reshape(())


def _storable(writer: Writer, name: str, weight: QTensor) -> QTensor:
    """Canonical, on the CPU, and with one scale a tensor wherever the format promises that."""
    check_format(writer, weight.format, name)
    if weight.ndim == 3 and writer is not gpt_oss:
        raise UnsupportedError(f"{name} holds all its experts in one tensor, which only the gpt-oss dialect stores")
    if weight.ndim != (3 if writer is gpt_oss else 2) or weight.block_dim != -1:
        raise UnsupportedError(f"{name} is {weight}, which {writer.NAME} cannot store; leave that layer unquantized")
    parts = canonical_parts(weight).map(Tensor.cpu)
    format, columns = parts.format, weight.shape[-1]
    if format.scale_type != "float32" and columns % format.block_cols:
        raise UnsupportedError(
            f"{name} has {columns} inputs, but {writer.NAME} needs a multiple of {format.block_cols} for "
            f"{format.name}; leave that layer unquantized"
        )
    if (rows := parts.row_scales) is not None:
        if format.reach != "row" and rows.allclose(rows[0], rtol=0, atol=0, equal_nan=True):
            parts = parts.with_row_scales(multiplier(rows[0].reshape(()), f"the scale of {name}"))
        elif format.has_global_scale:
            raise UnsupportedError(f"{name} has a global scale for each row, but {writer.NAME} holds one a tensor")
        else:
            parts = parts._replace(format=FORMATS[f"fp8_{format.element.name}:row"], scales=rows)
    check_scales(parts.scales, parts.format, name)
    return wrap(parts, -1, weight.dtype)


def _write_shards(folder: Path, groups: Iterable[dict[str, Tensor]]) -> None:
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    addresses: set[int] = set()
    size = total = 0

    def flush() -> None:
        path = folder / str(len(shards))
        try:
            save_file(pending, path, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write to {folder.parent}: {error}") from error
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask, and leaves it private
        shards.append(list(pending))
        pending.clear()
        addresses.clear()

    for group in groups:
        added = sum(tensor.nbytes for tensor in group.values())
        if pending and size + added > SHARD_BYTES:
            flush()
            size = 0
        for name, tensor in group.items():
            pending[name] = _unshared(tensor.detach().cpu().contiguous(), addresses)
        size, total = size + added, total + added
    flush()

    count = len(shards)
    names = [files.SINGLE] if count == 1 else [f"model-{at + 1:05}-of-{count:05}.safetensors" for at in range(count)]
    for at, name in enumerate(names):
        (folder / str(at)).rename(folder / name)
    if count > 1:
        weight_map = {tensor: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
        write_json(folder / files.INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _unshared(tensor: Tensor, addresses: set[int]) -> Tensor:
    """safetensors refuses tensors that overlap."""
    if tensor.data_ptr() in addresses:
        return tensor.clone()
    addresses.add(tensor.data_ptr())
    return tensor
