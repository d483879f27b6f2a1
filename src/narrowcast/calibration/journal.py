"""Finished layers on disk, so that a calibration that was stopped goes on where it was."""

import hashlib
import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from narrowcast.calibration.fitting import Fit, Fitted
from narrowcast.formats.catalog import PLAIN_DTYPES, PLAIN_FORMATS
from narrowcast.tensor import QTensor, canonical_parts

logger = logging.getLogger("narrowcast")
PATTERN = "calibrated-*"  # all that is ever written to the folder
_PROBED = 2**16  # values of each output


def description_of(model: nn.Module) -> list[object]:
    """Its tensors, and its modules' classes and plain settings, such as whether an adapter is on."""

    def plain(value: object) -> object:
        if isinstance(value, dict):
            return sorted((key, repr(plain(each))) for key, each in value.items() if isinstance(key, str))
        if isinstance(value, list | tuple):
            return [plain(each) for each in value]
        return value if isinstance(value, bool | int | float | str) else None

    settings = [
        (name, type(each).__name__, plain(vars(each) | {"training": False})) for name, each in model.named_modules()
    ]
    return [model.state_dict(), list(model.buffers()), repr(settings), repr(getattr(model, "config", None))]


class Journal:
    """File names start with a hash of all that decides the result, so another job's files are never read.

    No hash shows a hook or a patched function. The dense model's `outputs` on some samples do, and are compared too.
    """

    def __init__(self, folder: Path, job: Iterable[object], outputs: list[Tensor]) -> None:
        digest = hashlib.sha256()
        for leaf in job:
            for part in canonical_parts(leaf).tensors if isinstance(leaf, QTensor) else [leaf]:
                if isinstance(part, Tensor):
                    digest.update(part.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
                    part = (part.shape, part.dtype)
                digest.update(repr(part).encode())
        self._folder, self._stem = folder, PATTERN.replace("*", digest.hexdigest()[:16])
        folder.mkdir(parents=True, exist_ok=True)
        if any(not path.name.startswith(self._stem) for path in folder.glob(PATTERN)):
            logger.info("%s holds work on other weights, samples or settings, which is not used", folder)
        self._keep_only_if_same({str(at): each.flatten()[-_PROBED:].cpu() for at, each in enumerate(outputs)})

    def _keep_only_if_same(self, outputs: dict[str, Tensor]) -> None:
        before, _ = self.read("outputs") or ({}, None)
        if before.keys() != outputs.keys() or not all(_agree(before[key], each) for key, each in outputs.items()):
            for path in list(self._folder.glob(f"{self._stem}-*")):
                path.unlink()
            self.write("outputs", outputs)

    def write(self, key: str, tensors: dict[str, Tensor], notes: Any = None) -> None:
        draft = self._path(key).with_suffix(".partial")
        copies = {name: each.detach().to("cpu", copy=True).contiguous() for name, each in tensors.items()}
        try:
            save_file(copies, draft, {"notes": json.dumps(notes)})
        except SafetensorError as error:
            raise OSError(f"cannot write to {self._folder}: {error}") from error
        draft.replace(self._path(key))

    def read(self, key: str) -> tuple[dict[str, Tensor], Any] | None:
        """None for what is absent or cut short, which is then done again."""
        try:
            with safe_open(self._path(key), "pt") as file:
                tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
                return tensors, json.loads(file.metadata()["notes"])
        except (FileNotFoundError, SafetensorError):
            return None

    def write_fit(self, layer: str, fit: Fit) -> None:
        tensors: dict[str, Tensor] = {}
        notes = {}
        for name, (weight, scale) in fit.items():
            parts = {"codes": weight.codes, "scales": weight.scales.view(canonical_parts(weight).scales.dtype)}
            optional = {"global_scale": weight.global_scale, "activation_scale": scale}
            tensors |= {f"{name}.{part}": each for part, each in (parts | optional).items() if each is not None}
            notes[name] = (weight.format, tuple(weight.shape), weight.block_dim, PLAIN_FORMATS[weight.dtype])
        self.write(f"layer {layer}", tensors, notes)

    def read_fit(self, layer: str) -> Fit | None:
        if (stored := self.read(f"layer {layer}")) is None:
            return None
        (tensors, notes), fit = stored, {}
        for name, (format, shape, dim, dtype) in notes.items():
            parts = (tensors[f"{name}.codes"], tensors[f"{name}.scales"], tensors.get(f"{name}.global_scale"))
            weight = QTensor.from_parts(format, *parts, shape=shape, dim=dim, dtype=PLAIN_DTYPES[dtype])
            fit[name] = Fitted(weight, tensors.get(f"{name}.activation_scale"))
        return fit

    def _path(self, key: str) -> Path:
        return self._folder / f"{self._stem}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.safetensors"


def _agree(before: Tensor, now: Tensor) -> bool:
    """Up to the order of sums, which another device or thread count changes."""
    if before.shape != now.shape:
        return False
    tolerance = 0.03 if now.element_size() == 2 else 1e-4
    before, now = (each.double().nan_to_num(0, 0, 0) for each in (before, now))
    return bool((before - now).norm() <= tolerance * now.norm())
