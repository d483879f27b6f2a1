"""Everything in a checkpoint's folder but its weights and config: the tokenizer, a licence, extra heads."""

import os
import shutil
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from narrowcast.checkpoints import files
from narrowcast.checkpoints.output import DRAFT_NAME
from narrowcast.errors import CheckpointError

# The same weights for other runtimes, and what training left behind. They are not downloaded either.
OTHER_COPIES = (
    *("pytorch_model*", "tf_model*", "flax_model*", "rust_model*", "diffusion_flax_model*", "consolidated*"),
    *("*.gguf", "*.tflite", "*.nemo", "model*.onnx*", "original/*", "onnx/*", "openvino/*", "coreml/*", "metal/*"),
    *("checkpoint-*/*", "runs/*"),
)
_OWN_NAMES = tuple(
    stem + end
    for stem in (files.STEM, files.DIFFUSERS_STEM)
    for end in (
        ".*safetensors",
        ".safetensors.index*.json",
        "*-of-*",
        ".bin",
        ".*.bin",
        ".bin.index*.json",
        ".pt",
        ".pth",
    )
)
_WHOLE_PIPELINES = ("*.safetensors", "*.ckpt")  # in one file, beside the subfolders
_TOOLS_OWN = (".git", ".cache", ".ipynb_checkpoints")
_MOST_FILES = 100_000


class SideFiles(NamedTuple):
    carried: list[Path]
    left_behind: list[Path]


def find(root: Path, models: Collection[Path], rewritten: Collection[Path], destination: Path) -> SideFiles:
    """`models` are the folders whose files of weights and settings, `rewritten`, are written anew."""
    found = SideFiles([], [])
    for folder, subfolders, names in os.walk(root, onerror=_fail, followlinks=True):
        here = Path(folder)
        inner = [here / name for name in sorted(subfolders) if name not in _TOOLS_OWN]
        inner = [path for path in inner if not DRAFT_NAME.fullmatch(path.name) and path.resolve() != destination]
        if loops := [path for path in inner if here.resolve().is_relative_to(path.resolve())]:
            raise CheckpointError(f"{loops[0]} is a link to a folder that holds it, so it cannot be copied")
        copies = [path for path in inner if here in models and (_matches(f"{path.name}/") or _is_twin(path))]
        found.left_behind.extend(copies)
        subfolders[:] = [path.name for path in inner if path not in copies]
        patterns = (*OTHER_COPIES, *_OWN_NAMES) if here in models else _WHOLE_PIPELINES if here == root else ()
        for path in (here / name for name in sorted(names) if here / name not in rewritten and name not in _TOOLS_OWN):
            is_copy = _matches(path.name, patterns)
            if not is_copy and not path.is_file():
                raise CheckpointError(f"{path} is a broken link or no ordinary file, so it cannot be copied")
            (found.left_behind if is_copy else found.carried).append(path)
        if len(found.carried) > _MOST_FILES:
            raise CheckpointError(f"{root} has too many files to copy; the limit is {_MOST_FILES:,}")
    return found


def copy(paths: Collection[Path], root: Path, destination: Path) -> None:
    for path in paths:
        target = destination / path.relative_to(root)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch(path.stat().st_mode & 0o777 | 0o600)  # what was private stays so
        shutil.copyfile(path, target)


def _matches(name: str, patterns: Collection[str] = OTHER_COPIES) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)


def _is_twin(folder: Path) -> bool:
    """Whether it holds the same model as its parent, as an earlier conversion does."""
    paths = [at / files.CONFIG for at in (folder, folder.parent)]
    if not all(path.is_file() for path in paths) or not files.find_weights(folder):
        return False
    own, parents = (files.read_json(path) for path in paths)
    return all(own.get(key) == value for key, value in parents.items() if key != "quantization_config")


def _fail(error: OSError) -> None:
    raise error
