"""Hand a checkpoint to its dialect's reader, and refuse whatever is left unexplained."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from narrowcast.checkpoints import files, hub, limits, misreading, reading, rotations
from narrowcast.checkpoints.contents import INPUT_FACTORS, Contents, Settings
from narrowcast.checkpoints.dialect import Dialect
from narrowcast.checkpoints.dialects import (
    auto_round,
    auto_round_rotations,
    comfyui,
    compressed_tensors,
    fbgemm,
    fine_grained_fp8,
    gpt_oss,
    modelopt,
    modelopt_images,
    quark,
    torchao,
    unmarked_fp8,
)
from narrowcast.checkpoints.reading import table, word
from narrowcast.errors import CheckpointError
from narrowcast.tensor import QTensor

DIALECTS: tuple[Dialect, ...] = tuple(
    module.DIALECT
    for module in (
        *(compressed_tensors, modelopt, fine_grained_fp8, fbgemm, gpt_oss, quark, auto_round, torchao),
        *(comfyui, unmarked_fp8),
    )
)
DEFAULT_DIALECT = compressed_tensors.NAME
_BY_METHOD = {method.replace("_", "-"): dialect for dialect in DIALECTS for method in dialect.methods}
_INTEGER_METHODS = ("gptq", "awq", "bitsandbytes", "hqq")
# The last part of a name that belongs to a quantized weight.
_PART_NAME = re.compile(
    r"((gate_)?up_proj_|down_proj_)?(weight_(scale(_2|_inv)?|global_scale|packed|zero_point|g_idx)"
    r"|input_(global_)?scale(_2)?|scale_(weight|input)|qscale_(weight|act)|qweight|qzeros|pre_quant_scale)"
    r"|_weight_\w+|(in|out)put_rotation"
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


def read(
    path: Path, *, headers_only: bool = False, variant: str | None = None, shards: Sequence[Path] = ()
) -> Contents:
    """A folder or a file; of a diffusers pipeline, its denoiser.

    With `headers_only` the tensors are meta tensors, and their values go unchecked. `shards` are the folder's
    files, if another library's loader has found them.
    """
    path = next(iter(files.denoisers(path)), path)
    folder = path if path.is_dir() else path.parent
    config, settings = read_config(folder)
    if path.is_dir():
        dialect_of(settings, folder)  # an unknown scheme is the cause to report, whatever its files look like
    stored = files.read_shards(shards) if shards else files.read_tensors(files.weights_of(path, variant))
    tensors = stored.tensors
    if headers_only:
        tensors = {name: t if name.endswith(comfyui.LAYER_SETTINGS) else t.to("meta") for name, t in tensors.items()}
    # FP8 without its scales is a loss, and no plain cast, in a part of a checkpoint or beside a config that is silent.
    is_whole = "model_type" not in config if path.is_dir() else not re.search(r"-\d+-of-\d+\.", path.name)
    contents = interpret(folder, config, settings, tensors, stored.metadata, may_be_unmarked=is_whole)
    contents.file_of = {} if headers_only else stored.file_of
    return contents


def read_hub_headers(hub_id: str, revision: str | None = None, subfolder: str | None = None) -> Contents:
    """As `read` with `headers_only`. No weight is downloaded, and a model in the cache needs no network."""
    at = f"{subfolder.strip('/')}/" if subfolder else ""
    places = [at] if at else ["", *(f"{name}/" for name in files.DENOISERS)]
    names = (files.CONFIG, files.MISTRAL_CONFIG, files.PIPELINE, modelopt.SETTINGS_FILE, f"*{files.INDEX_SUFFIX}")
    root = hub.download(hub_id, [place + name for place in places for name in names], revision=revision)
    folder = next(iter(files.denoisers(root / at)), root / at)
    config, settings = read_config(folder)
    stem = files.DIFFUSERS_STEM if "_class_name" in config else files.STEM
    if not config and (folder / files.MISTRAL_CONFIG).exists():
        stem = files.MISTRAL_STEM
    shards = files.shards_of(files.find_weights(folder) or folder / f"{stem}{files.SUFFIX}")
    if all(shard.exists() for shard in shards):
        return read(folder, headers_only=True)
    names_in_hub = [shard.relative_to(root).as_posix() for shard in shards]
    return interpret(folder, config, settings, *hub.headers(hub_id, names_in_hub, revision))


def read_config(folder: Path) -> tuple[Settings, object]:
    """config.json without its quantization settings, and those."""
    config = _checked_json(folder / files.CONFIG)
    misreading.unmark(config)
    holders = [holder for holder in (config, config.get("text_config")) if isinstance(holder, dict)]
    found = [holder.pop(key, None) for holder in holders for key in ("quantization_config", "compression_config")]
    settings = next(filter(None, found), None)
    if not config and (params := _checked_json(folder / files.MISTRAL_CONFIG)):
        settings = settings or fine_grained_fp8.mistral_settings(params)
    stated = settings if isinstance(settings, dict) else {}
    may_be_apart = not stated or _BY_METHOD.get(_method(stated)) in (modelopt.DIALECT, fine_grained_fp8.DIALECT)
    if may_be_apart and "quant_algo" not in stated and (own := _checked_json(folder / modelopt.SETTINGS_FILE)):
        kept = {key: stated[key] for key in fine_grained_fp8.KNOWN if key in stated}
        settings = {"quant_method": modelopt.NAME} | kept | table(own.get("quantization", own), "quantization")
    return config, settings


def _checked_json(path: Path) -> Settings:
    content = files.read_json(path) if os.path.lexists(path) else {}
    limits.check_config(path, content)
    return content


def interpret(
    folder: Path,
    config: Settings,
    settings: object,
    tensors: dict[str, Tensor],
    metadata: dict[str, str] | None = None,
    *,
    may_be_unmarked: bool = False,
) -> Contents:
    contents = Contents(tensors, config=config, metadata=dict(metadata or {}))
    if (header := modelopt_images.header_settings(contents.metadata)) and (not settings or _is_modelopts(settings)):
        settings = header | table(settings or {}, "a scheme")
    dialect = _writer_of(contents, settings, folder)
    if dialect is None and may_be_unmarked and unmarked_fp8.fits(contents):
        dialect = unmarked_fp8.DIALECT
    if dialect is not None:
        contents.dialect = dialect.name
        stated = table(settings, "a scheme") if dialect.methods and settings else {}
        settings = rotations.without_folded(stated)
        bounds = settings.pop(reading.BOUND, dialect.usual_bound)
        dialect.read(settings, contents)
        if dialect.methods:
            fine_grained_fp8.read_what_is_left(settings, contents)
        reading.take_bounds(contents, bounds)
        auto_round_rotations.check_all_are_named(stated, contents)
        if config.get("model_type") == gpt_oss.MODEL_TYPE:
            gpt_oss.stack_experts(contents)
    for name, tensor in contents.tensors.items():
        if dialect is None or not name.endswith(dialect.transforms):
            check_is_explained(name, tensor)
        else:
            _check_transform(name, tensor, contents.tensors.get(f"{name.rpartition('.')[0]}.weight"))
    return contents


def _writer_of(contents: Contents, settings: object, folder: Path) -> Dialect | None:
    """Marks inside the file count for more than a config beside it."""
    marked = next((each for each in DIALECTS if each.recognises(contents)), None)
    is_modelopt = modelopt_images.header_settings(contents.metadata) is not None
    if marked is not comfyui.DIALECT or not (is_modelopt or _is_modelopts(settings)):
        return marked or dialect_of(settings, folder)
    # Both list their layers in the header. Only ModelOpt puts its settings there, and only ComfyUI has marker tensors.
    has_blocks = any(name.endswith(".weight_scale") and t.dtype.itemsize == 1 for name, t in contents.tensors.items())
    if is_modelopt == comfyui.has_marker_tensors(contents) and has_blocks:
        raise CheckpointError(
            f"the checkpoint in {folder} is marked both as ComfyUI's and as ModelOpt's, which order nibbles and scales "
            "differently under the same names, so its values are unknown"
        )
    return modelopt.DIALECT if is_modelopt and not comfyui.has_marker_tensors(contents) else marked


def _is_modelopts(settings: object) -> bool:
    return isinstance(settings, dict) and modelopt.NAME in _method(settings)


def _method(settings: Settings) -> str:
    """ModelOpt may leave the label out, and both it and AutoRound may use DeepSeek's."""
    label = word(settings.get("quant_method")).replace("_", "-")
    if label in ("none", *fine_grained_fp8.DIALECT.methods) and settings.keys() & {"quantization", *modelopt.MARKS}:
        return modelopt.NAME
    return auto_round.NAME if label == "fp8" and "autoround_version" in settings else label


def dialect_of(settings: object, folder: Path) -> Dialect | None:
    if not settings:
        return None
    settings = table(settings, "a scheme")
    method = _method(settings)
    stated = f"{folder / files.CONFIG} has quant_method {settings.get('quant_method')!r:.80}"
    if method not in _BY_METHOD:
        kind = ", an integer scheme" if method in _INTEGER_METHODS else ""
        raise CheckpointError(
            f"{stated}{kind}; those read are {', '.join(method for dialect in DIALECTS for method in dialect.methods)}"
        )
    if scheme := _BY_METHOD[method].integer_scheme(settings):
        raise CheckpointError(f"{stated} with {scheme}, an integer scheme; only its FP8, MX and NVFP4 are read")
    return _BY_METHOD[method]


def check_is_explained(name: str, tensor: Tensor) -> None:
    """Loading a stray scale or code as an ordinary tensor would give a model that runs and is wrong."""
    part = name.rpartition(".")[2]
    if _PART_NAME.fullmatch(part):
        raise CheckpointError(f"{name} belongs to no weight that the checkpoint's scheme describes")
    is_float = tensor.is_floating_point()
    if (is_float and tensor.dtype.itemsize == 1) or (not is_float and part == "weight"):
        raise CheckpointError(f"{name} is {tensor.dtype}, which the checkpoint's scheme does not explain")


def _check_transform(name: str, factors: Tensor, weight: Tensor | None) -> None:
    if not isinstance(weight, QTensor):
        raise CheckpointError(f"{name} belongs to no weight that the checkpoint's scheme describes")
    if not name.endswith(INPUT_FACTORS):
        return  # its reader made it
    # ComfyUI pads a weight to whole blocks, but not its factors.
    if factors.ndim != 1 or not 0 <= weight.shape[-1] - len(factors) < 32 or not factors.is_floating_point():
        raise CheckpointError(f"{name} must hold one factor an input, not shape {tuple(factors.shape)}")
    if not factors.is_meta and not factors.float().isfinite().all():
        raise CheckpointError(f"{name} holds a NaN or an infinite scale")
