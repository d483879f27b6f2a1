"""Write a checkpoint's files, holding one shard in memory at a time."""

import json
import math
import warnings
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from narrowcast.checkpoints import dialects, files
from narrowcast.checkpoints.contents import Contents
from narrowcast.checkpoints.dialect import Stored
from narrowcast.checkpoints.writing import Encoder, ModelFacts, parted

SHARD_BYTES = 1_000_000_000
SHARD_TENSORS = 50_000  # keeps a header far below the limit on its size


def write(
    folder: Path, encoder: Encoder, contents: Contents, tensors: Iterable[tuple[str, Tensor]], facts: ModelFacts
) -> None:
    stem = files.DIFFUSERS_STEM if "_class_name" in contents.config else files.STEM
    is_one_file = encoder.writer.describe is None
    limits = (math.inf, math.inf) if is_one_file else (SHARD_BYTES, SHARD_TENSORS)
    _write_shards(folder, stem, encoder.encode_all(contents, tensors), contents.metadata, *limits)
    config = encoder.finish(contents.config, facts)
    if config or not is_one_file:
        files.write_json(folder / files.CONFIG, config)
    settings = config.get("quantization_config")
    for name, content in encoder.writer.side_files(settings).items() if settings else ():
        files.write_json(folder / name, content)
    with warnings.catch_warnings(action="ignore"):
        dialects.read(folder, headers_only=True)  # what we could not open again must not be handed over


def _write_shards(
    folder: Path, stem: str, groups: Iterable[Stored], metadata: dict[str, str], most_bytes: float, most_tensors: float
) -> None:
    shards: list[tuple[Path, list[str]]] = []
    pending: Stored = {}
    size = total = 0

    def flush() -> None:
        path, (tensors, own) = folder / f".shard-{len(shards)}", parted([pending])
        path.touch()
        mode = path.stat().st_mode
        try:
            save_file(unshared(tensors), path, metadata | own | {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write to {folder.parent}: {error}") from error
        _sort_metadata(path)
        path.chmod(mode)  # safetensors ignores the umask, and leaves it private
        shards.append((path, list(tensors)))
        pending.clear()

    for group in groups:
        added = sum(tensor.nbytes for tensor in group.values() if not isinstance(tensor, str))
        if pending and (size + added > most_bytes or len(pending) > most_tensors):
            flush()
            size = 0
        pending |= {name: value if isinstance(value, str) else value.cpu() for name, value in group.items()}
        size, total = size + added, total + added
    flush()

    weight_map: dict[str, str] = {}
    for at, (path, names) in enumerate(shards, 1):
        name = stem + (f"-{at:05}-of-{len(shards):05}" if len(shards) > 1 else "") + files.SUFFIX
        path.rename(folder / name)
        weight_map |= dict.fromkeys(names, name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        files.write_json(folder / f"{stem}{files.INDEX_SUFFIX}", index)


def _sort_metadata(path: Path) -> None:
    """safetensors writes it in another order at each run, so that equal files would have different hashes."""
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()  # the shortest spelling
        assert len(text) <= size
        file.seek(8)
        file.write(text.ljust(size))


def unshared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous, and copied where they overlap, which safetensors refuses."""
    tensors, end = {name: tensor.contiguous() for name, tensor in tensors.items()}, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].data_ptr()):
        if tensor.data_ptr() < end:
            tensors[name] = tensor.clone()
        end = max(end, tensor.data_ptr() + tensor.nbytes)
    return tensors
