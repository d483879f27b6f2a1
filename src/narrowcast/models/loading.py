"""narrowcast.load"""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from narrowcast import extras
from narrowcast.checkpoints import dialects
from narrowcast.checkpoints.contents import Contents, Recipe
from narrowcast.checkpoints.files import locate, read_json
from narrowcast.errors import ArgumentError, CheckpointError, UnsupportedError
from narrowcast.formats.catalog import PLAIN_FORMATS, get_format
from narrowcast.models.linear import adopt
from narrowcast.models.quantize_model import input_dim, quantize_model
from narrowcast.ops.supports import supports
from narrowcast.targets import usable_device
from narrowcast.tensor import QTensor, check_plain_dtype, stored_parts, wrap

logger = logging.getLogger("narrowcast")


def load(
    path_or_hub_id: str | os.PathLike[str],
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    activations: str | None = "auto",
    *,
    format: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Any:
    """Load a checkpoint as a transformers model whose quantized weights stay packed.

    `device` defaults to the current GPU, or else the CPU; `dtype` to the checkpoint's.
    `activations` is None (weights only), "checkpoint" (as calibrated, on any chip) or "auto"
    (as calibrated where that is native, else weights only). With `format`, an unquantized
    checkpoint goes through `quantize_model`, which also takes `progress`.
    """
    if activations not in (None, "checkpoint", "auto"):
        raise ArgumentError(f"activations must be None, 'checkpoint' or 'auto', not {activations!r}")
    if dtype is not None:
        check_plain_dtype("dtype", dtype)
    format = None if format is None else get_format(format).name
    device = usable_device(device)
    folder = locate(path_or_hub_id)
    config = read_json(folder / "config.json")
    contents = dialects.read(folder, config.pop("quantization_config", None))
    packed = {name: tensor for name, tensor in contents.tensors.items() if isinstance(tensor, QTensor)}
    if format is not None and (other := {weight.format for weight in packed.values()} - {format}):
        raise ArgumentError(f"{path_or_hub_id} is already {min(other)}; going on to {format} would round it twice")
    if expert := next((name for name in packed if ".experts." in name), None):
        raise UnsupportedError(f"{expert} is a quantized expert, and mixture-of-experts checkpoints are not read")

    model = _build(folder, config, contents, dtype)
    model.name_or_path = model.config.name_or_path = str(path_or_hub_id)
    _adopt_layers(model, packed, _wanted_recipes(contents, activations, device))
    if format is not None and not packed:
        return quantize_model(model, format, device=device, progress=progress)
    return model.to(device)


def _build(folder: Path, settings: dict[str, Any], contents: Contents, dtype: torch.dtype | None) -> Any:
    """QTensors pass through transformers' loader like any tensor, so no dense weight is ever made."""
    transformers = extras.require("transformers", "transformers")
    config, model_class = _architecture(transformers, folder, settings)
    plain = (tensor.dtype for tensor in contents.tensors.values() if type(tensor) is torch.Tensor)
    dtype = dtype or config.dtype or next((each for each in plain if each in PLAIN_FORMATS), torch.float32)
    # Relabelled here, since transformers' own cast would copy them.
    tensors = {
        name: wrap(stored_parts(tensor), -1, dtype) if isinstance(tensor, QTensor) else tensor
        for name, tensor in contents.tensors.items()
    }
    generation = None
    if (folder / "generation_config.json").exists():
        generation = transformers.GenerationConfig.from_dict(read_json(folder / "generation_config.json"))
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=dtype,
        generation_config=generation,
        ignore_mismatched_sizes=True,  # to report them ourselves
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise CheckpointError(f"{folder} lacks {min(report['missing_keys'])}")
    if report["mismatched_keys"]:
        name, found, expected = min(report["mismatched_keys"])
        raise CheckpointError(f"{name} has shape {tuple(found)}, but config.json implies {tuple(expected)}")
    return model


def _architecture(transformers: Any, folder: Path, settings: dict[str, Any]) -> tuple[Any, Any]:
    model_type = str(settings.get("model_type")).lower()
    if model_type not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"{folder / 'config.json'} has model_type {model_type!r}, which transformers {transformers.__version__} "
            "does not know; a checkpoint's own code is never run"
        )
    try:
        config = transformers.CONFIG_MAPPING[model_type].from_dict(settings | {"model_type": model_type})
    except Exception as error:  # its validators raise types of their own
        raise CheckpointError(f"{folder / 'config.json'} is not a valid {model_type} config: {error}") from error
    for name in config.architectures or ():
        named = getattr(transformers, str(name), None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return config, named
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise CheckpointError(f"{folder / 'config.json'} names no architecture that transformers has")
    return config, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _wanted_recipes(contents: Contents, activations: str | None, device: torch.device) -> dict[str, Recipe]:
    if activations != "auto":
        return contents.recipes if activations else {}
    pairs = {name: (recipe.format, contents.tensors[name].format) for name, recipe in contents.recipes.items()}  # type: ignore[attr-defined]
    native = {pair: supports("linear", *pair, target=device).level == "native" for pair in set(pairs.values())}
    for (x_format, w_format), is_native in native.items():
        choice = "is native: activations are quantized" if is_native else "is not native: running weights only"
        logger.info("%s x %s on %s %s", x_format, w_format, device, choice)
    return {name: recipe for name, recipe in contents.recipes.items() if native[pairs[name]]}


def _adopt_layers(model: nn.Module, packed: dict[str, QTensor], recipes: dict[str, Recipe]) -> None:
    # transformers may rename a tensor as it loads it; its storage then tells which it was.
    by_storage = {weight.codes.data_ptr(): name for name, weight in packed.items()}
    unplaced = set(packed)
    for path, weight in list(model.named_parameters()):
        if isinstance(weight, QTensor):
            owner = path.rpartition(".")[0]
            layer, name = model.get_submodule(owner), by_storage.get(weight.codes.data_ptr(), path)
            unplaced.discard(name)
            if input_dim(layer) != -1:
                raise UnsupportedError(
                    f"{name} is quantized, but belongs to a {type(layer).__name__}, not a linear layer"
                )
            adopt(layer, owner, weight, *recipes.get(name, (None, None)))
    if unplaced:
        raise CheckpointError(f"{min(unplaced)} is quantized, but the model has no such layer")
