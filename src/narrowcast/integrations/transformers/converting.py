"""Turn one checkpoint into another, a tensor at a time: quantize it, or change its dialect."""

import math
import os
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from narrowcast.checkpoints import dialects, output, writing
from narrowcast.checkpoints.contents import Contents, Recipe
from narrowcast.checkpoints.dialects import gpt_oss
from narrowcast.checkpoints.files import is_hub_id, locate
from narrowcast.errors import ArgumentError, CheckpointError
from narrowcast.formats import codec, scale_rules
from narrowcast.formats.catalog import FORMATS, PLAIN_FORMATS, get_format
from narrowcast.formats.windows import windows
from narrowcast.integrations.transformers.loading import format_to_apply
from narrowcast.integrations.transformers.skeleton import Skeleton
from narrowcast.models.experts import stack
from narrowcast.models.linear import input_dim
from narrowcast.ops.quantize import quantize
from narrowcast.targets import usable_device
from narrowcast.tensor import QTensor, stored_parts
from narrowcast.transforms.quantize_model import DEFAULT_SKIP, chosen_layers


class Converted(NamedTuple):
    name: str
    format: str
    error: float | None  # relative L2, against the source; None where the bytes were carried over


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    format: str | None = None,
    dialect: str = "compressed-tensors",
    *,
    activations: str | None = None,
    skip: Sequence[str] = (),
    scale_rule: str | None = None,
    overwrite: bool = False,
    device: str | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[Converted]:
    """`progress` is called with the bytes of the source done and their total."""
    writer, chosen_device = writing.writer_for(dialect), usable_device(device)
    format, activations = (None if name is None else get_format(name).name for name in (format, activations))
    if format is not None:
        writing.check_format(writer, format, "--format")
        scale_rules.check_rule(FORMATS[format], scale_rule)
    if activations == "nvfp4":
        raise ArgumentError("nvfp4 activations need calibration, which convert does not do; leave --activations out")
    if is_hub_id(source):
        output.checked_destination(destination, overwrite)  # before a download that may be long
    folder = locate(source)
    target = output.checked_destination(destination, overwrite, folder)
    contents = dialects.read(folder)
    format = format_to_apply(contents, format, source)
    if format is None and not contents.packed:
        raise ArgumentError(f"{source} is not quantized; name a --format, such as nvfp4")
    if format is None and (activations or skip or scale_rule):
        raise ArgumentError("--activations, --skip and --scale-rule apply only to an unquantized source")
    for name, weight in contents.packed.items():
        writing.check_format(writer, weight.format, name)
    chosen = [] if format is None else _chosen_tensors(folder, contents, format, skip, writer is gpt_oss)
    if activations is not None:
        contents.recipes = dict.fromkeys(chosen, Recipe(activations, None))
    quantizer = _Quantizer(contents.tensors, chosen, format, scale_rule, chosen_device)

    report: list[Converted] = []
    companions = output.companions(folder)
    with output.drafted(target, overwrite) as draft:
        for path in companions:
            copy = draft / path.relative_to(folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        writing.write(draft, writer, contents, _converted(contents, quantizer, report, progress))
    return report


def _chosen_tensors(folder: Path, contents: Contents, format: str, skip: Sequence[str], stacked: bool) -> list[str]:
    """Only the model can tell a linear layer's matrix from an embedding's. `stacked` picks stacks of experts."""
    skeleton = Skeleton(folder, contents.config)
    layers = chosen_layers(skeleton.model, [*DEFAULT_SKIP, *skip])
    keys = skeleton.own_weights({path: layer for path, layer in layers.items() if input_dim(layer) != -2})
    sources = [source for key, source in skeleton.sources(contents.tensors).items() if key in keys]
    names = [name for source in sources if not source.is_converted for name in source.names]
    if stacked and skeleton.config.model_type != "gpt_oss":
        raise ArgumentError(f"the gpt-oss dialect is for gpt-oss models, not {skeleton.config.model_type}")
    if not stacked and (
        stacks := [name for source in sources for name in source.names if contents.tensors[name].ndim == 3]
    ):
        hint = "; --dialect gpt-oss quantizes them" if skeleton.config.model_type == "gpt_oss" else ""
        warnings.warn(f"{stacks[0]} and its like hold stacked experts, which stay unquantized here{hint}", stacklevel=2)
    block = 1 if FORMATS[format].scale_type == "float32" else FORMATS[format].block_cols
    names = [name for name in names if contents.tensors[name].ndim == (3 if stacked else 2)]
    ragged = {name for name in names if contents.tensors[name].shape[1] % block}  # K, in either rank
    if ragged:
        warnings.warn(
            f"{len(ragged)} weights, such as {min(ragged)}, stay unquantized: K is no multiple of {block}", stacklevel=2
        )
    if len(ragged) == len(names):
        raise ArgumentError(f"{folder} has no linear layer to quantize to {format}")
    return [name for name in names if name not in ragged]


class _Quantizer:
    def __init__(
        self, tensors: dict[str, Tensor], chosen: list[str], format: str | None, rule: str | None, device: torch.device
    ) -> None:
        self.chosen = set(chosen)
        self._tensors, self._format, self._rule, self._device = tensors, str(format), rule, device
        self._groups: dict[str, list[str]] = {}
        self._amax: dict[str, Tensor] = {}
        for name in chosen:
            self._groups.setdefault(writing.fused_group(name), []).append(name)

    def __call__(self, name: str) -> tuple[QTensor, float]:
        """The quantized weight and its relative error."""
        scale = None
        amax = torch.stack([self._amax_of(each) for each in self._groups[writing.fused_group(name)]]).amax()
        if FORMATS[self._format].has_global_scale:  # other runtimes take one for q, k and v, and one for gate and up
            scale = scale_rules.nvfp4_global_scale(amax).to(self._device)
        tensor = self._tensors[name]
        pieces, lost, total = [], 0.0, 0.0
        for matrix in [tensor] if tensor.ndim == 2 else tensor.mT:
            matrix = matrix.to(self._device)
            piece = quantize(matrix, self._format, scale=scale, scale_rule=self._rule)
            for window in windows(matrix.shape, self._device, FORMATS[self._format].block_rows):
                values = matrix[window].float()
                lost += (codec.dequantize_window(stored_parts(piece), window) - values).norm().item() ** 2
                total += values.norm().item() ** 2
            pieces.append(piece)
        return pieces[0] if tensor.ndim == 2 else stack(pieces), math.sqrt(lost / total) if total else 0.0

    def _amax_of(self, name: str) -> Tensor:
        if name not in self._amax:
            tensor = self._tensors[name]
            if tensor.dtype not in PLAIN_FORMATS:
                raise CheckpointError(f"{name} is {tensor.dtype}; only bfloat16, float16 and float32 are quantized")
            self._amax[name] = torch.stack(torch.aminmax(tensor)).abs().amax().float()
            if not self._amax[name].isfinite():
                raise CheckpointError(f"{name} holds a NaN or an infinity")
        return self._amax[name]


def _converted(
    contents: Contents, quantizer: _Quantizer, report: list[Converted], progress: Callable[[int, int], None]
) -> Iterator[tuple[str, Tensor]]:
    done, total = 0, sum(tensor.nbytes for tensor in contents.tensors.values())
    for name in sorted(contents.tensors, key=_in_layer_order):
        tensor, error = contents.tensors[name], None
        done += tensor.nbytes
        if name in quantizer.chosen:
            tensor, error = quantizer(name)
        if isinstance(tensor, QTensor):
            report.append(Converted(name.removesuffix(".weight"), tensor.format, error))
        yield name, tensor
        progress(done, total)


def _in_layer_order(name: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in name.split(".")]
