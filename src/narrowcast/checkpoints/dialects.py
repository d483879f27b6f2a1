"""Hand a checkpoint to its dialect's reader, and refuse whatever is left unexplained."""

from pathlib import Path
from typing import Any

from narrowcast.checkpoints import compressed_tensors
from narrowcast.checkpoints.contents import Contents
from narrowcast.checkpoints.files import read_tensors
from narrowcast.errors import CheckpointError

_READERS = {"compressed-tensors": compressed_tensors.read}
_SCALE_NAMES = (
    "weight_scale",
    "weight_global_scale",
    "weight_zero_point",
    "weight_g_idx",
    "input_scale",
    "input_global_scale",
)


def read(folder: Path, settings: Any) -> Contents:
    """`settings` is config.json's quantization_config, or None."""
    if not settings:
        contents = Contents(read_tensors(folder))
    else:
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        reader = _READERS.get(str(method).lower().replace("_", "-"))
        if reader is None:
            raise CheckpointError(
                f"{folder / 'config.json'} has quant_method {method!r}; "
                "only unquantized and compressed-tensors NVFP4 checkpoints are read"
            )
        contents = reader(settings, read_tensors(folder))
    for name, tensor in contents.tensors.items():
        # Loading either as an ordinary weight would give a model that runs and is wrong.
        if name.rpartition(".")[2].startswith(_SCALE_NAMES):
            raise CheckpointError(f"{name} belongs to no weight that config.json's scheme describes")
        if tensor.is_floating_point() and tensor.element_size() == 1:
            raise CheckpointError(f"{name} is {tensor.dtype}, which config.json's scheme does not explain")
    return contents
