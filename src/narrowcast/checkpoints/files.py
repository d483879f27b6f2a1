"""Find a checkpoint, and read its JSON and safetensors files. Nothing is unpickled or run."""

import json
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from narrowcast.checkpoints import hub, limits
from narrowcast.checkpoints.contents import Contents, Settings
from narrowcast.errors import ArgumentError, ArgumentTypeError, CheckpointError

CONFIG = "config.json"
MISTRAL_CONFIG = "params.json"
GENERATION_CONFIG = "generation_config.json"
PIPELINE = "model_index.json"  # of a diffusers pipeline, whose models lie in subfolders
DENOISERS = ("transformer", "unet", "transformer_2")
SUFFIX, INDEX_SUFFIX = ".safetensors", ".safetensors.index.json"
STEM, DIFFUSERS_STEM, MISTRAL_STEM = _STEMS = "model", "diffusion_pytorch_model", "consolidated"
_HUB_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_FLOAT_TAG = "__float__"  # transformers writes {"__float__": "Infinity"}, since JSON has no such number


def is_hub_id(source: str | os.PathLike[str]) -> bool:
    if not isinstance(source, str) or source.startswith((".", "~")) or source.lower().endswith((SUFFIX, INDEX_SUFFIX)):
        return False
    return not (Path(source).exists() or Path(source).is_absolute() or source.count("/") > 1)


def locate(
    source: str | os.PathLike[str],
    *,
    may_be_file: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    **hub_options: object,
) -> Path:
    """Where a checkpoint lies, downloaded first if `source` is a hub id."""
    if not isinstance(source, str | os.PathLike):
        raise ArgumentTypeError(f"a checkpoint is named by a path or a hub id, not by a {type(source).__name__}")
    if is_hub_id(source):
        at = f"{subfolder.strip('/')}/" if subfolder else ""
        source = download(str(source), at, _HUB_FILES, [f"{at}*/*"], revision=revision, **hub_options)
    elif revision not in (None, "main"):
        raise ArgumentError(f"a revision is for a hub id, but {source} is a path")
    path = Path(source).expanduser() / (subfolder or "")
    if not path.exists():
        raise CheckpointError(f"there is no {'file or ' if may_be_file else ''}folder {path}")
    if not path.is_dir() and not may_be_file:
        raise CheckpointError(f"{path} is a file; give the folder that holds it and its config.json")
    return path


def download(hub_id: str, at: str, wanted: Sequence[str], unwanted: Sequence[str], **options: object) -> Path:
    """The files in the subfolder `at` that match `wanted`. Many repositories hold their weights a second time in
    Mistral's layout, which is fetched only if there are no others.
    """
    mistrals = f"{at}{MISTRAL_STEM}*"
    root = hub.download(hub_id, [at + name for name in wanted], [*unwanted, mistrals], **options)
    if find_weights(root / at) is None and not denoisers(root / at):
        root = hub.download(hub_id, [mistrals + SUFFIX, mistrals + INDEX_SUFFIX], (), **options)
    return root


def denoisers(path: Path) -> list[Path]:
    """The folders of a diffusers pipeline's main models; none for anything else."""
    return [path / name for name in DENOISERS if (path / PIPELINE).is_file() and (path / name).is_dir()]


def read_json(path: Path, limit: int = limits.CONFIG_BYTES) -> Settings:
    try:
        limits.check_size(path, path.stat().st_size, limit)
        if not path.is_file():
            raise CheckpointError(f"{path} is not a file")
        return parse_json(path.read_bytes(), str(path))
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error


def parse_json(data: bytes, name: str) -> Settings:
    _check_is_no_pointer(data, name)
    try:
        content = json.loads(data, object_hook=_untagged)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{name} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{name} must hold a JSON object")
    return content


def write_json(path: Path, content: Settings) -> None:
    path.write_text(json.dumps(_tagged(content), indent=2) + "\n", newline="\n")


def _untagged(content: Settings) -> object:
    is_tag = len(content) == 1 and content.get(_FLOAT_TAG) in ("Infinity", "-Infinity", "NaN")
    return float(content[_FLOAT_TAG]) if is_tag else content


def _tagged(value: object) -> object:
    if isinstance(value, dict):
        return {key: _tagged(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_tagged(each) for each in value]
    return {_FLOAT_TAG: json.dumps(value)} if isinstance(value, float) and not math.isfinite(value) else value


def find_weights(folder: Path, variant: str | None = None) -> Path | None:
    """A folder's one safetensors file, or else the index of its shards. A variant is such as "fp16"."""
    tag = f".{variant}" if variant else ""
    names = (name for stem in _STEMS for name in (f"{stem}{tag}{SUFFIX}", f"{stem}{SUFFIX}.index{tag}.json"))
    return next((folder / name for name in names if os.path.lexists(folder / name)), None)


def weights_of(path: Path, variant: str | None = None) -> Path:
    """As `find_weights`, but a file stands for itself, and a folder must have them."""
    if found := find_weights(path, variant) if path.is_dir() else path:
        return found
    names, hint = sorted(each.name for each in path.iterdir()), ""
    if parts := [name for name in names if (path / name / CONFIG).is_file()]:
        hint = f"; to read a part such as {parts[0]}, name that subfolder"
    elif PIPELINE in names:
        hint = "; it is a pipeline, so name a subfolder such as transformer"
    elif others := [name for name in names if name.lower().endswith(SUFFIX)]:
        hint = f"; to read one file such as {others[0]}, give its path to load_tensors, load_into, inspect or convert"
    elif any(name.endswith(_PICKLES) for name in names):
        hint = "; pickled weights (.bin, .pt) are never read"
    raise CheckpointError(f"{path} has no {STEM}{f'.{variant}' * bool(variant)}{SUFFIX} or {STEM}{INDEX_SUFFIX}{hint}")


def shards_of(weights: Path) -> list[Path]:
    return [weights.parent / name for name in sorted(set(_weight_map(weights).values()))] or [weights]


def read_tensors(weights: Path) -> Contents:
    """Every tensor of a file, or of an index's shards."""
    contents, weight_map = read_shards(shards_of(weights)), _weight_map(weights)
    if absent := weight_map.keys() - contents.tensors.keys():
        shard = weight_map[min(absent)]
        raise CheckpointError(f"{min(absent)} is missing from {weights.parent / shard}, despite the index")
    return contents


def read_shards(paths: Iterable[Path]) -> Contents:
    """Their tensors as they are stored, mapped rather than copied."""
    contents = Contents({})
    for path in paths:
        tensors, metadata = read_file(path)
        if repeated := tensors.keys() & contents.tensors.keys():
            raise CheckpointError(f"{min(repeated)} is in {path} and in another shard")
        contents.tensors |= tensors
        contents.metadata |= metadata
        contents.file_of |= dict.fromkeys(tensors, path)
        limits.check_size(path.parent, len(contents.tensors), limits.TENSORS, "tensors")
    return contents


def _weight_map(index: Path) -> dict[str, str]:
    """Empty if that is no index."""
    if index.suffix.lower() != ".json":
        return {}
    weight_map = read_json(index, limits.INDEX_BYTES).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict) or not all(isinstance(n, str) for n in weight_map.values()):
        raise CheckpointError(f"{index} has no weight_map from tensor names to file names")
    limits.check_names(index, [*weight_map])
    for name in set(weight_map.values()):
        if Path(name).anchor or ".." in Path(name).parts:
            raise CheckpointError(f"{index} points outside its folder, to {name!r}")
    return weight_map


def read_file(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """One safetensors file's tensors, mapped, and its metadata."""
    if not os.path.isfile(path):
        raise CheckpointError(f"{path} is missing")
    if path.suffix.lower() in _PICKLES:
        raise CheckpointError(f"{path} is not a safetensors file; pickled weights are never read")
    check_is_utf8(path)
    with path.open("rb") as file:
        start = file.read(64)
    _check_is_no_pointer(start, str(path))
    if start[8:9] == b"{":
        limits.check_size(f"the header of {path}", int.from_bytes(start[:8], "little"), limits.HEADER_BYTES)
    try:
        with safe_open(path, "pt") as opened:
            limits.check_names(path, opened.keys())
            return opened.get_tensors(), opened.metadata() or {}
    except (SafetensorError, RuntimeError, TypeError) as error:  # torch raises the last two for shapes it cannot hold
        raise CheckpointError(f"{path} is truncated or not a safetensors file: {error}") from error


def check_is_utf8(path: Path) -> None:
    if any("\ud800" <= char <= "\udfff" for char in str(path)):
        raise CheckpointError(f"the path {str(path)!a} is not UTF-8, which safetensors needs; rename it")


def _check_is_no_pointer(data: bytes, name: str) -> None:
    if data.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{name} is a Git LFS pointer; run `git lfs pull` to fetch it")
