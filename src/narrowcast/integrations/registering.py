"""narrowcast.register"""

import importlib
import importlib.util
import json
import re
from pathlib import Path
from typing import Any

from narrowcast.checkpoints import dialects
from narrowcast.errors import CheckpointError, MissingExtraError
from narrowcast.integrations.config import LIBRARIES

is_registered = False
# How compressed-tensors, Quark and ModelOpt name integer elements.
_INTEGERS = re.compile(r'"(type|dtype|quant_algo|quant_type)": "(u?int\d*|w4a8_awq|w8a8_sq)', re.IGNORECASE)


def register() -> None:
    """From here on, transformers' and diffusers' own loaders open every dialect that narrowcast reads, packed.

    Checkpoints in other schemes, such as the integer ones, go to the quantizers that they went to before.
    """
    global is_registered
    installed = [library for library in LIBRARIES if importlib.util.find_spec(library)]
    if not installed:
        raise MissingExtraError("this needs transformers or diffusers: install one, or narrowcast with that extra")
    for library in installed:
        importlib.import_module(f"narrowcast.integrations.{library}.hooks").introduce()
    is_registered = True


def are_ours(settings: Any) -> bool:
    """Whether a checkpoint with these quantization settings is for us to open, or to refuse with a reason."""
    if not is_registered or not isinstance(settings, dict) or _INTEGERS.search(json.dumps(settings, default=str)):
        return False
    try:
        return dialects.dialect_of(settings, Path()) is not None
    except CheckpointError:
        return False
