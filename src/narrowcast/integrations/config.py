"""narrowcast.QuantizationConfig and narrowcast.register: how transformers and diffusers are told to load through us."""

import enum
import importlib.util
import json
import re
import sys
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, fields
from pathlib import Path
from typing import Self

import torch

from narrowcast.checkpoints import dialects, misreading
from narrowcast.checkpoints.contents import Contents
from narrowcast.errors import ArgumentError, CheckpointError, MissingExtraError
from narrowcast.formats.catalog import get_format
from narrowcast.formats.scale_rules import check_rule
from narrowcast.ops.compute import checked_compute
from narrowcast.weights.planning import DEFAULT_SKIP, Formats, checked_formats, checked_patterns
from narrowcast.weights.progress import Progress
from narrowcast.weights.recipes import RECIPE_MODES

LIBRARIES = ("transformers", "diffusers")
# How compressed-tensors, Quark and ModelOpt name integer elements.
_INTEGERS = re.compile(r'"(type|dtype|quant_algo|quant_type)": "(u?int\d*|w4a8_awq|w8a8_sq)', re.IGNORECASE)

is_registered = False


class Method(enum.StrEnum):
    NARROWCAST = "narrowcast"


@dataclass(frozen=True)
class QuantizationConfig:
    """For `from_pretrained(..., quantization_config=...)`, in transformers and in diffusers.

    With a `format` or `formats`, dense weights are quantized as they are read, and the arguments are
    those of `quantize_model`. For a quantized checkpoint, `activations` is None (weights only),
    "checkpoint" (as calibrated, on any chip) or "auto" (as calibrated where that is native).
    `fuse` and `compute` apply to both kinds.
    """

    format: str | None = None
    activations: str | None = "auto"
    skip: Iterable[str] | None = DEFAULT_SKIP
    _: KW_ONLY
    formats: Formats | None = None
    scale_rule: str | None = None
    fuse: bool = False
    compute: str | None = None

    def __post_init__(self) -> None:
        own = vars(self)
        own["format"] = None if self.format is None else get_format(self.format).name
        own["compute"] = checked_compute(self.compute)
        own["formats"] = checked_formats(self.formats) or None
        own["skip"] = checked_patterns("skip", self.skip)
        if not self.format and not self.formats:
            if self.activations not in RECIPE_MODES:
                raise ArgumentError(
                    f"with no format, activations must be None, 'checkpoint' or 'auto', not {self.activations!r}"
                )
            if self.scale_rule is not None or self.skip not in (DEFAULT_SKIP, ()):
                raise ArgumentError("skip and scale_rule apply to weights that are quantized now; name a format")
        elif self.activations not in RECIPE_MODES:
            own["activations"] = get_format(self.activations).name
        if self.format and not self.formats:
            check_rule(get_format(self.format), self.scale_rule)

    @property
    def quant_method(self) -> Method:
        """Both libraries read this to find the quantizer, which they must know by then."""
        _introduce(filter(sys.modules.__contains__, LIBRARIES))
        return Method.NARROWCAST

    def to_dict(self) -> dict[str, object]:
        settings = {field.name: getattr(self, field.name) for field in fields(QuantizationConfig)}
        return {"quant_method": Method.NARROWCAST.value, **settings, "skip": list(self.skip or ())}

    def __deepcopy__(self, memo: object) -> Self:
        """transformers' Auto classes copy their arguments first, and let a quantized checkpoint choose soon after."""
        _introduce(filter(sys.modules.__contains__, LIBRARIES))
        return self


@dataclass(frozen=True, kw_only=True, repr=False)
class LoadConfig(QuantizationConfig):
    """What `load` knows and `from_pretrained` has no argument for."""

    contents: Contents | None = None  # None until the library has found the files
    device: torch.device | None = None  # for the whole model, where there is no device map
    may_offload: bool = True  # to a folder; or else what a device map puts on disk stays in the checkpoint
    progress: Progress | None = None


def register() -> None:
    """From here on, transformers' and diffusers' own loaders open every dialect that narrowcast reads, packed.

    Checkpoints in other schemes, such as the integer ones, go to the quantizers that they went to before.
    """
    global is_registered
    installed = [library for library in LIBRARIES if importlib.util.find_spec(library)]
    if not installed:
        raise MissingExtraError("this needs transformers or diffusers: install one, or narrowcast with that extra")
    _introduce(installed)
    is_registered = True


def are_ours(settings: object) -> bool:
    """Whether a checkpoint with these quantization settings is for us to open, or to refuse with a reason."""
    if not is_registered or not isinstance(settings, dict) or _INTEGERS.search(json.dumps(settings, default=str)):
        return False
    try:
        return settings == misreading.DIFFUSERS_MARK or dialects.dialect_of(settings, Path()) is not None
    except CheckpointError:
        return False


def _introduce(libraries: Iterable[str]) -> None:
    for library in libraries:
        importlib.import_module(f"narrowcast.integrations.{library}.hf_quantizer").introduce()
