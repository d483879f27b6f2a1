"""Hand a checkpoint to its dialect's reader, and refuse whatever is left unexplained."""

import os
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from narrowcast.checkpoints import files, hub, limits
from narrowcast.checkpoints.contents import INPUT_FACTORS, Contents
from narrowcast.checkpoints.dialect import Dialect
from narrowcast.checkpoints.dialects import (
    comfyui,
    compressed_tensors,
    fbgemm,
    fine_grained_fp8,
    gpt_oss,
    modelopt,
    quark,
    unmarked_fp8,
)
from narrowcast.checkpoints.reading import table, word
from narrowcast.errors import CheckpointError
from narrowcast.tensor import QTensor

DIALECTS: tuple[Dialect, ...] = tuple(
    module.DIALECT
    for module in (compressed_tensors, modelopt, fine_grained_fp8, fbgemm, gpt_oss, quark, comfyui, unmarked_fp8)
)
DEFAULT_DIALECT = compressed_tensors.NAME
_BY_METHOD = {method.replace("_", "-"): dialect for dialect in DIALECTS for method in dialect.methods}
_INTEGER_METHODS = ("gptq", "awq", "bitsandbytes", "hqq", "auto-round")
_MISTRAL_CONFIG = "params.json"
# The last part of a name that belongs to a quantized weight.
_PART_NAME = re.compile(
    r"((gate_)?up_proj_|down_proj_)?(weight_(scale(_2|_inv)?|global_scale|packed|zero_point|g_idx)"
    r"|input_(global_)?scale(_2)?|scale_(weight|input)|qscale_(weight|act)|qweight|qzeros|pre_quant_scale)"
    r"|((gate_)?up|down)_proj_(blocks|packed|(global_)?scale(s|_inv)?)"
)


def load_tensors(
    path: str | os.PathLike[str], *, revision: str | None = None, subfolder: str | None = None
) -> dict[str, Tensor]:
    """Every tensor of a checkpoint by its unquantized name, on the CPU, with quantized weights as QTensors.

    `path` is a folder, one safetensors file, an index of shards or a hub id. The file's grouping is kept:
    separate experts stay separate. KV-cache scales come as `<attention>.k_scale` and `.v_scale`.
    """
    contents = read(files.locate(path, may_be_file=True, revision=revision, subfolder=subfolder))
    return contents.tensors | contents.kv_scales


def read(path: Path, *, headers_only: bool = False, variant: str | None = None) -> Contents:
    """A folder or a file; of a diffusers pipeline, its denoiser.

    With `headers_only` the tensors are meta tensors, and their values go unchecked.
    """
    path = next(iter(files.denoisers(path)), path)
    folder = path if path.is_dir() else path.parent
    config, settings = read_config(folder)
    if path.is_dir():
        dialect_of(settings, folder)  # an unknown scheme is the cause to report, whatever its files look like
    tensors, metadata = files.read_tensors(files.weights_of(path, variant))
    if headers_only:
        tensors = {name: t if name.endswith(comfyui.LAYER_SETTINGS) else t.to("meta") for name, t in tensors.items()}
    # FP8 without its scales is a loss, and no plain cast, in a part of a checkpoint or beside a config that is silent.
    is_whole = "model_type" not in config if path.is_dir() else not re.search(r"-\d+-of-\d+\.", path.name)
    return interpret(folder, config, settings, tensors, metadata, may_be_unmarked=is_whole)


def read_hub_headers(hub_id: str, revision: str | None = None, subfolder: str | None = None) -> Contents:
    """As `read` with `headers_only`. No weight is downloaded, and a model in the cache needs no network."""
    at = f"{subfolder.strip('/')}/" if subfolder else ""
    places = [at] if at else ["", *(f"{name}/" for name in files.DENOISERS)]
    names = (files.CONFIG, files.PIPELINE, modelopt.SETTINGS_FILE, f"*{files.INDEX_SUFFIX}")
    root = hub.download(hub_id, [place + name for place in places for name in names], revision=revision)
    folder = next(iter(files.denoisers(root / at)), root / at)
    config, settings = read_config(folder)
    stem = files.DIFFUSERS_STEM if "_class_name" in config else files.STEM
    shards = files.shards_of(files.find_weights(folder) or folder / f"{stem}{files.SUFFIX}")
    if all(shard.exists() for shard in shards):
        return read(folder, headers_only=True)
    tensors = hub.headers(hub_id, [shard.relative_to(root).as_posix() for shard in shards], revision)
    return interpret(folder, config, settings, tensors)


def read_config(folder: Path) -> tuple[dict[str, Any], Any]:
    """config.json without its quantization settings, and those."""
    config = _checked_json(folder / files.CONFIG)
    holders = [holder for holder in (config, config.get("text_config")) if isinstance(holder, dict)]
    found = [holder.pop(key, None) for holder in holders for key in ("quantization_config", "compression_config")]
    settings = next(filter(None, found), None)
    if not config and (params := _checked_json(folder / _MISTRAL_CONFIG)):
        settings = settings or fine_grained_fp8.mistral_settings(params)
    is_complete = isinstance(settings, dict) and (modelopt.NAME not in _method(settings) or "quant_algo" in settings)
    if not is_complete and (own := _checked_json(folder / modelopt.SETTINGS_FILE)):
        settings = own | {"quant_method": modelopt.NAME}
    return config, settings


def _checked_json(path: Path) -> dict[str, Any]:
    content = files.read_json(path) if os.path.lexists(path) else {}
    limits.check_config(path, content)
    return content


def interpret(
    folder: Path,
    config: dict[str, Any],
    settings: Any,
    tensors: dict[str, Tensor],
    metadata: dict[str, str] | None = None,
    *,
    may_be_unmarked: bool = False,
) -> Contents:
    contents = Contents(tensors, config=config, metadata=dict(metadata or {}))
    dialect = next((each for each in DIALECTS if each.recognises(contents)), None) or dialect_of(settings, folder)
    if dialect is None and may_be_unmarked and unmarked_fp8.fits(contents):
        dialect = unmarked_fp8.DIALECT
    if dialect is not None:
        contents.dialect = dialect.name
        dialect.read(settings, contents)
    for name, tensor in contents.tensors.items():
        if name.endswith(INPUT_FACTORS) and dialect is not None and dialect.has_input_factors:
            _check_input_factors(name, tensor, contents.tensors.get(f"{name.removesuffix(INPUT_FACTORS)}.weight"))
        else:
            check_is_explained(name, tensor)
    return contents


def _method(settings: dict[str, Any]) -> str:
    implied = modelopt.NAME if "quant_algo" in settings or "quantization" in settings else None
    return word(settings.get("quant_method", implied)).replace("_", "-")


def dialect_of(settings: Any, folder: Path) -> Dialect | None:
    if not settings:
        return None
    method = _method(table(settings, "a scheme"))
    if method not in _BY_METHOD:
        kind = ", an integer scheme" if method in _INTEGER_METHODS else ""
        raise CheckpointError(
            f"{folder / files.CONFIG} has quant_method {settings.get('quant_method')!r:.80}{kind}; "
            f"those read are {', '.join(method for dialect in DIALECTS for method in dialect.methods)}"
        )
    return _BY_METHOD[method]


def check_is_explained(name: str, tensor: Tensor) -> None:
    """Loading a stray scale or code as an ordinary tensor would give a model that runs and is wrong."""
    part = name.rpartition(".")[2]
    if _PART_NAME.fullmatch(part):
        raise CheckpointError(f"{name} belongs to no weight that the checkpoint's scheme describes")
    is_float = tensor.is_floating_point()
    if (is_float and tensor.dtype.itemsize == 1) or (not is_float and part == "weight"):
        raise CheckpointError(f"{name} is {tensor.dtype}, which the checkpoint's scheme does not explain")


def _check_input_factors(name: str, factors: Tensor, weight: Tensor | None) -> None:
    if not isinstance(weight, QTensor):
        raise CheckpointError(f"{name} belongs to no weight that the checkpoint's scheme describes")
    # ComfyUI pads a weight to whole blocks, but not its factors.
    if factors.ndim != 1 or not 0 <= weight.shape[-1] - len(factors) < 32 or not factors.is_floating_point():
        raise CheckpointError(f"{name} must hold one factor an input, not shape {tuple(factors.shape)}")
    if not factors.is_meta and not factors.float().isfinite().all():
        raise CheckpointError(f"{name} holds a NaN or an infinite scale")
