"""Find where a model's channels can be rescaled without changing its output.

Dividing a norm's weight by a factor for each channel, and multiplying the columns of the layers that read it by the
same, changes nothing. Nor does it between a gated MLP's up and down projections. Such a place is a fold. No list of
architectures says where they are: one pass shows which modules follow each other, and another tries them.
"""

import functools
import re
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from narrowcast.calibration.copies import hollow_copy, matrix_of, moved, output_of
from narrowcast.calibration.runs import Call
from narrowcast.calibration.samples import forward_arguments, output_tensors
from narrowcast.calibration.widening import widened_products
from narrowcast.checkpoints.contents import INPUT_ROTATION
from narrowcast.checkpoints.rotations import rotate
from narrowcast.models.linear import input_dim
from narrowcast.weights.packing import attach_transforms

# Powers of two change no rounding, so an exact fold gives the same bits. But float16's small values lose some.
_FLOAT16_TOLERANCE = 0.01


class Fold(NamedTuple):
    source: str  # a norm or a linear layer. The channels are its last outputs, as up's are in a joined gate and up.
    readers: tuple[str, ...]  # the linear layers that take them
    width: int


class Rescaling(NamedTuple):
    """Of one module: the factors that its inputs come divided by, and those that it divides its last outputs by."""

    inputs: Tensor | None = None
    outputs: Tensor | None = None
    rotation: Tensor | None = None  # of an nn.Linear's inputs, after those factors

    def attach(self, module: nn.Module, device: torch.device | None = None) -> None:
        """Make the module rotate its inputs, which its weight expects after `apply`. They come on `device`."""
        if self.rotation is not None:
            attach_transforms(module, {INPUT_ROTATION[1:]: self.rotation})
            setattr(module, INPUT_ROTATION[1:], module.get_buffer(INPUT_ROTATION[1:]).to(device))

    def apply(self, module: nn.Module) -> nn.Module:
        """Its parameters are replaced, never written to, so a copy's changes do not reach the model."""
        for name, before in list(module._parameters.items()):
            if before is None or name not in ("weight", "bias"):
                continue
            after = before.detach().to(torch.promote_types(before.dtype, torch.float32), copy=True)
            by_output = after.T if after.ndim == 2 and input_dim(module) == -1 else after
            if self.outputs is not None:
                by_output[..., -len(self.outputs) :] /= self.outputs.to(after.device)
            if self.inputs is not None and after.ndim == 2:
                by_output *= self.inputs.to(after.device).unsqueeze(1)
            if self.rotation is not None and after.ndim == 2:
                after = rotate(after, self.rotation.to(after.device))
            module._parameters[name] = nn.Parameter(after.to(before.dtype), before.requires_grad)
        return module


def rescalings_of(factors: dict[Fold, Tensor]) -> dict[str, Rescaling]:
    inputs = {name: each for fold, each in factors.items() for name in fold.readers}
    outputs = {fold.source: each for fold, each in factors.items()}
    return {name: Rescaling(inputs.get(name), outputs.get(name)) for name in inputs | outputs}


class DenseModel(NamedTuple):
    """Runs the model without touching it, with one of `layers` on the device at a time."""

    model: nn.Module
    layers: dict[str, nn.Module]
    device: torch.device | None

    def hollow(self, rescalings: dict[str, Rescaling]) -> nn.Module:
        def handle(call: Call) -> Tensor:
            layer = moved(self.layers[call.layer], call.args[0].device)
            return output_of(rescalings[call.layer].apply(layer) if call.layer in rescalings else layer, *call.args)

        hollow = hollow_copy(self.model, self.layers, self.device, handle)
        rescale_norms(hollow, self.layers, rescalings)
        return hollow

    def run(self, hollow: nn.Module, batch: dict[str, Any]) -> list[Tensor]:
        with widened_products(hollow):
            return output_tensors(hollow(**forward_arguments(self.model, batch, self.device)))


def rescale_norms(model: nn.Module, layers: dict[str, nn.Module], rescalings: dict[str, Rescaling]) -> None:
    for name in rescalings.keys() - layers.keys():
        rescalings[name].apply(model.get_submodule(name))


def exact_folds(dense: DenseModel, batch: dict[str, Any]) -> list[Fold]:
    """Those that leave the model's output on this batch as it was, and that of every other module with weights."""
    hollow = dense.hollow({})
    tracer = _Tracer(hollow, dense.layers)
    expected, generator = _effects(dense, hollow, batch), torch.Generator().manual_seed(0)
    candidates = _triable(tracer.folds(), dense.model, tracer.idle)
    tolerance = _FLOAT16_TOLERANCE * any(each.dtype == torch.float16 for each in dense.model.parameters())

    def are_exact(folds: list[Fold]) -> bool:
        factors = {fold: 2.0 ** torch.randint(-2, 3, (fold.width,), generator=generator) for fold in folds}
        found = _effects(dense, dense.hollow(rescalings_of(factors)), batch)
        others = (found.keys() | expected.keys()) - {fold.source for fold in folds}
        return all(_agree(found[name], expected[name], tolerance) for name in others)

    if not candidates or not expected[None]:
        return []
    if are_exact(candidates):
        return candidates
    alike = defaultdict(list)  # one trial serves the same fold of every block
    for fold in candidates:
        alike[re.sub(r"\b\d+\b", "", " ".join([fold.source, *fold.readers]))].append(fold)
    return [fold for folds in alike.values() if are_exact(folds) for fold in folds]


def _effects(dense: DenseModel, hollow: nn.Module, batch: dict[str, Any]) -> dict[str | None, list[Tensor]]:
    """The model's outputs under None, and the size of each module's: a sparse attention's indexer, for one, reads a
    norm too, but changes the model's output only on long texts.
    """
    effects: dict[str | None, list[Tensor]] = defaultdict(list)

    def record(name: str, module: nn.Module, args: Any, output: Any) -> None:
        effects[name] += [each.float().nan_to_num(0, 0, 0).norm() for each in output_tensors(output)]

    for name, module in hollow.named_modules():
        if module._parameters:
            module.register_forward_hook(functools.partial(record, name))
    effects[None] = dense.run(hollow, batch)
    return effects


def _agree(ours: list[Tensor], theirs: list[Tensor], tolerance: float) -> bool:
    return [each.shape for each in ours] == [each.shape for each in theirs] and all(
        torch.equal(mine, other) or (mine.float() - other.float()).norm() < tolerance * other.float().norm()
        for mine, other in zip(ours, theirs, strict=True)
    )


def _triable(folds: list[Fold], model: nn.Module, idle: set[str]) -> list[Fold]:
    """A trial cannot show what becomes of a tied weight once saved, or of a layer that only other inputs reach."""
    owners = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))

    def is_triable(fold: Fold) -> bool:
        parent = fold.source[: fold.source.rfind(".") + 1]
        weights = [each for name in (fold.source, *fold.readers) for each in model.get_submodule(name).parameters()]
        return all(owners[id(each)] == 1 for each in weights) and not any(name.startswith(parent) for name in idle)

    return list(filter(is_triable, folds))


class _Tracer:
    """Pairs each norm or linear layer with the linear layers that next share an input."""

    def __init__(self, hollow: nn.Module, layers: dict[str, nn.Module]) -> None:
        self.idle: set[str] = set()  # the norms and layers that have not run
        self._found: list[tuple[str, list[str], int]] = []
        self._latest: tuple[str, range] | None = None  # the one that ran last, and the widths that it could rescale
        self._input: Tensor | None = None
        self._readers: list[str] = []  # of that input
        for name, module in hollow.named_modules():
            if input_dim(module) if name in layers else _is_norm(module):
                module.register_forward_hook(functools.partial(self._record, name), with_kwargs=True)
                self.idle.add(name)

    def folds(self) -> list[Fold]:
        return [Fold(source, tuple(readers), width) for source, readers, width in self._found if readers]

    def _record(self, name: str, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        if name not in self.idle:
            self._latest = None
            return
        self.idle.remove(name)
        if _is_norm(module):
            self._latest = (name, range(len(module.weight), len(module.weight) + 1))
            return
        if (x := first_argument(args, kwargs)) is not self._input:
            self._input, self._readers = x, []
            if self._latest is not None and x.shape[-1] in self._latest[1]:
                self._found.append((self._latest[0], self._readers, x.shape[-1]))
        if x.shape[-1] == matrix_of(module).shape[1]:
            self._readers.append(name)
        self._latest = (name, range(1, len(matrix_of(module)) + 1))


def first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    x: Tensor = [*args, *kwargs.values()][0]
    return x


def _is_norm(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return weight is not None and weight.ndim == 1
