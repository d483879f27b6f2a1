"""Hand a checkpoint to its dialect's reader, and refuse whatever is left unexplained."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from narrowcast.checkpoints import files
from narrowcast.checkpoints.contents import Contents
from narrowcast.checkpoints.dialects import comfyui, compressed_tensors, fine_grained_fp8, gpt_oss, modelopt, quark
from narrowcast.checkpoints.reading import table, word
from narrowcast.errors import CheckpointError
from narrowcast.tensor import QTensor

Reader = Callable[[dict[str, Any], Contents], None]

# By config.json's quant_method.
_READERS: dict[str, tuple[str, Reader]] = {
    "compressed-tensors": (compressed_tensors.NAME, compressed_tensors.read),
    "modelopt": (modelopt.NAME, modelopt.read),
    "fp8": (fine_grained_fp8.NAME, fine_grained_fp8.read),
    "mxfp4": (gpt_oss.NAME, gpt_oss.read),
    "quark": (quark.NAME, quark.read),
}
_INTEGER_METHODS = ("gptq", "awq", "bitsandbytes", "hqq", "auto-round")
# How the last part of a name starts when it belongs to a quantized weight.
_PART_NAMES = (
    *("weight_scale", "weight_global_scale", "weight_packed", "weight_zero_point", "weight_g_idx"),
    *("input_scale", "input_global_scale", "activation_scale", "scale_weight", "scale_input", "qweight", "qzeros"),
    *("gate_up_proj_blocks", "gate_up_proj_scale", "down_proj_blocks", "down_proj_scale", "pre_quant_scale"),
)


def load_tensors(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Every tensor of a checkpoint by its unquantized name, on the CPU, with quantized weights as QTensors.

    `path` is a folder, one safetensors file or a hub id. The file's grouping is kept: separate experts stay
    separate. KV-cache scales come as `<attention>.k_scale` and `.v_scale`.
    """
    contents = read(files.locate(path, may_be_file=True))
    return contents.tensors | contents.kv_scales


def read(path: Path, *, headers_only: bool = False) -> Contents:
    """A folder or one file. With `headers_only` the tensors are meta tensors, and their values go unchecked."""
    folder = path if path.is_dir() else path.parent
    config, settings = read_config(folder)
    metadata: dict[str, str] = {}
    if path.is_dir():
        _reader_for(settings, folder)  # an unknown scheme is the cause to report, whatever its files look like
        tensors = files.read_tensors(folder)
    else:
        tensors, metadata = files.read_file(path)
    if headers_only:
        tensors = {name: t if name.endswith(comfyui.LAYER_SETTINGS) else t.to("meta") for name, t in tensors.items()}
    if comfyui.recognises(metadata, tensors):
        return _read_with(comfyui.read, metadata, Contents(tensors, dialect=comfyui.NAME, config=config))
    return interpret(folder, config, settings, tensors)


def read_config(folder: Path) -> tuple[dict[str, Any], Any]:
    """config.json without its quantization settings, and those."""
    config = files.read_json(folder / files.CONFIG) if (folder / files.CONFIG).exists() else {}
    holders = [holder for holder in (config, config.get("text_config")) if isinstance(holder, dict)]
    found = [holder.pop(key, None) for holder in holders for key in ("quantization_config", "compression_config")]
    settings = next(filter(None, found), None)
    is_complete = isinstance(settings, dict) and (_method(settings) != modelopt.NAME or "quant_algo" in settings)
    if not is_complete and (folder / modelopt.SETTINGS_FILE).exists():
        settings = files.read_json(folder / modelopt.SETTINGS_FILE) | {"quant_method": modelopt.NAME}
    return config, settings


def interpret(folder: Path, config: dict[str, Any], settings: Any, tensors: dict[str, Tensor]) -> Contents:
    dialect, reader = _reader_for(settings, folder)
    return _read_with(reader, settings, Contents(tensors, dialect=dialect, config=config))


def _method(settings: dict[str, Any]) -> str:
    implied = modelopt.NAME if "quant_algo" in settings or "quantization" in settings else None
    return word(settings.get("quant_method", implied)).replace("_", "-")


def _reader_for(settings: Any, folder: Path) -> tuple[str | None, Reader | None]:
    if not settings:
        return None, None
    method = _method(table(settings, "a scheme"))
    if method not in _READERS:
        kind = ", an integer scheme" if method in _INTEGER_METHODS else ""
        raise CheckpointError(
            f"{folder / files.CONFIG} has quant_method {settings.get('quant_method')!r}{kind}; "
            f"those read are {', '.join(_READERS)}"
        )
    return _READERS[method]


def _read_with(reader: Reader | None, settings: Any, contents: Contents) -> Contents:
    if reader is not None:
        reader(settings, contents)
    for name, tensor in contents.tensors.items():
        owner = contents.tensors.get(name.removesuffix(comfyui.INPUT_FACTORS) + ".weight")
        if not (contents.dialect == comfyui.NAME and isinstance(owner, QTensor)):
            check_is_explained(name, tensor)
    return contents


def check_is_explained(name: str, tensor: Tensor) -> None:
    """Loading a stray scale or code as an ordinary tensor would give a model that runs and is wrong."""
    part = name.rpartition(".")[2]
    if part.startswith(_PART_NAMES):
        raise CheckpointError(f"{name} belongs to no weight that the checkpoint's scheme describes")
    is_float = tensor.is_floating_point()
    if (is_float and tensor.element_size() == 1) or (not is_float and part == "weight"):
        raise CheckpointError(f"{name} is {tensor.dtype}, which the checkpoint's scheme does not explain")
