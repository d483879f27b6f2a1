"""Go on from calibration by training: the quantized model learns the dense model's outputs, through the rounding.

Scales stay as calibration chose them. Each weight has a float32 position that starts at its code, and its code changes
once the gradients have pushed that position half a step. It then starts again from the new code. So a code changes only
for a gradient that persists, and does not swing back and forth. The norms' weights, which are not rounded, train too.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from narrowcast.calibration.copies import sharing_copy
from narrowcast.calibration.fitting import Fitted
from narrowcast.calibration.grids import round_
from narrowcast.calibration.moments import real_tokens
from narrowcast.calibration.samples import Batch, on_device, output_tensors, padding_mask
from narrowcast.calibration.walk import Walk
from narrowcast.calibration.widening import widened_products
from narrowcast.errors import ArgumentError
from narrowcast.formats.catalog import FORMATS
from narrowcast.models.aware import Rounded, TrainingForward, rounded_forward, scales_of, set_forward, with_elements
from narrowcast.models.linear import input_dim
from narrowcast.tensor import QTensor, canonical_parts, wrap
from narrowcast.weights.packing import can_quantize_inputs

_ROUNDS = 8  # after each, the held-out samples are scored and the state is written
# How far a gradient of pure noise moves a position over the whole run, in the format's widest steps. Each code that
# noise changes adds a whole step's error. For SmolLM2 on unrepeated text, 0.035 took 2% off the KL; 0.055 added 35%.
_WALK = 0.03
_NORM_WALK = 0.005  # likewise, as a share of each of a norm's weights. That took 2% off too; 0.05 added 3%.
_BETAS = (0.8, 0.98)


class _Weight:
    def __init__(self, fitted: QTensor, activations: str | None, scale: Tensor | None) -> None:
        self.best = fitted  # on the held-out samples, so far
        self._element, self._scales = FORMATS[fitted.format].element, scales_of(fitted)
        self._activations, self._scale = activations, scale
        self.widest_step = 2.0 ** (self._element.max_exponent - self._element.mantissa_bits)
        elements = (fitted.dequantize(torch.float32) / self._scales).nan_to_num_(0)
        self.positions = round_(elements, self._element).contiguous().requires_grad_()
        self.note_codes()

    def note_codes(self) -> None:
        self._elements = round_(self.positions.clone(), self._element).bfloat16()  # which holds them exactly

    def settle(self) -> None:
        """After a step."""
        nearest = round_(self.positions.clone(), self._element)
        self.positions.copy_(torch.where(nearest == self._elements, self.positions, nearest))
        self.positions.clamp_(-self._element.max, self._element.max)
        self._elements.copy_(nearest)

    def rounded(self) -> Rounded:
        stored = with_elements(self.best, self.positions.detach())
        return Rounded(self.positions * self._scales, stored, self._activations, lambda _: self._scale)


class _Norm:
    """A norm's weight. Its values span orders of magnitude, so each changes by a share of itself."""

    def __init__(self, start: Tensor) -> None:
        self._start = self.best = start.detach()
        self.changes = torch.zeros_like(start, dtype=torch.float32, requires_grad=True)

    def changed(self) -> Tensor:
        return (self._start * (1 + self.changes)).to(self._start.dtype)


def distill(
    model: nn.Module,
    walk: Walk,
    batches: list[Batch],
    held_out: list[Batch],
    steps: int,
    device: torch.device,
    advance: Callable[[], None],
) -> dict[str, Tensor]:
    """Replaces `walk.fits` by those that did best on `held_out`, which may be themselves.

    Returns the norms' weights that go with them. The model is not touched.
    """
    teacher = sharing_copy(model).to(device)
    for name, rescaling in walk.rescalings.items():
        rescaling.attach(rescaling.apply(teacher.get_submodule(name)))
    student = sharing_copy(teacher)
    weights = _make_aware(student, walk, device)
    vectors = {key: each for key, each in student.named_parameters() if each.ndim == 1 and each.is_floating_point()}
    norms = {key: _Norm(each) for key, each in vectors.items() if key.endswith(".weight")}
    by_walk = defaultdict(list, {_NORM_WALK: [each.changes for each in norms.values()]})
    for weight in weights.values():
        by_walk[_WALK * weight.widest_step].append(weight.positions)
    optimizer = torch.optim.Adam([{"params": each} for each in by_walk.values()], betas=_BETAS, eps=1e-12, fused=True)

    def loss_of(batch: Batch) -> Tensor:
        changed = {key: each.changed() for key, each in norms.items()}
        with widened_products(teacher):
            found = functional_call(student, changed, kwargs=on_device(batch, device))
            return _distance(found, teacher(**on_device(batch, device)), padding_mask(batch))

    def score() -> float:
        return sum(float(loss_of(batch)) for batch in held_out)

    stored = None if walk.journal is None else walk.journal.read("distilling")
    start, least = (0, score()) if stored is None else _restore(weights, norms, optimizer, *stored)
    for step in range(steps):
        if step >= start:
            epoch, at = divmod(step, len(batches))
            order = torch.randperm(len(batches), generator=torch.Generator().manual_seed(epoch))
            for group, distance in zip(optimizer.param_groups, by_walk, strict=True):
                group["lr"] = distance * math.sqrt(3 / steps) * (1 - step / steps)
            with torch.enable_grad():
                loss = loss_of(batches[int(order[at])])
                if not loss.isfinite():
                    raise ArgumentError("the model's output holds a NaN or an infinity on these samples")
                if loss.requires_grad:
                    loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            for weight in weights.values():
                weight.settle()
            if (steps - 1 - step) % math.ceil(steps / _ROUNDS) == 0:
                if (now := score()) < least:
                    least = now
                    for weight in weights.values():
                        weight.best = weight.rounded().stored
                    for norm in norms.values():
                        norm.best = norm.changed()
                if walk.journal is not None:
                    walk.journal.write("distilling", _state(weights, norms, optimizer), (step + 1, least))
        advance()
    for key, weight in weights.items():
        layer, _, name = key.rpartition(".")
        home = walk.fits[layer][name]
        walk.fits[layer][name] = Fitted(on_device(weight.best, home.weight.device), home.activation_scale)
    return {key: each.best for key, each in norms.items()}


def _make_aware(student: nn.Module, walk: Walk, device: torch.device) -> dict[str, _Weight]:
    """By each weight's key. Layers that compute in a way of their own stay as calibration left them."""
    weights: dict[str, _Weight] = {}
    for path, fit in walk.fits.items():
        layer = student.get_submodule(path)
        packed = {name: on_device(tuple(each), device) for name, each in fit.items()}
        if not (can_quantize_inputs(layer) or input_dim(layer) == -2):
            layer._parameters.update({name: weight.dequantize() for name, (weight, _) in packed.items()})
            continue
        own = {name: _Weight(weight, walk.choices[path].activations, scale) for name, (weight, scale) in packed.items()}
        bias = getattr(layer, "bias", None)
        set_forward(layer, TrainingForward(rounded_forward, layer, lambda name, own=own: own[name].rounded(), bias))
        weights |= {f"{path}.{name}".lstrip("."): each for name, each in own.items()}
    return weights


def _distance(ours: Any, theirs: Any, mask: Tensor | None) -> Tensor:
    """The mean KL for a model with logits, and the relative squared error for any other."""
    logits = getattr(theirs, "logits", None)
    if isinstance(logits, Tensor) and logits.ndim > 1 and logits.shape[-1] > 1:
        real = real_tokens(logits, mask)
        wanted, found = (
            each.logits[real].log_softmax(-1, dtype=torch.float32).clamp(min=-1e4) for each in (theirs, ours)
        )
        return nn.functional.kl_div(found, wanted, reduction="batchmean", log_target=True)
    pairs = zip(output_tensors(ours), output_tensors(theirs), strict=True)
    found, wanted = next(
        (each.float(), other.float()) for each, other in pairs if each.is_floating_point() and each.ndim
    )
    real = real_tokens(wanted, mask)
    return (found - wanted)[real].square().sum() / wanted[real].square().sum().clamp(min=1e-30)


def _state(weights: dict[str, _Weight], norms: dict[str, _Norm], optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    own = {key: (each.positions, each.best.codes) for key, each in weights.items()}
    own |= {key: (each.changes, each.best) for key, each in norms.items()}
    return {
        f"{key}.{part}": tensor
        for key, (trained, best) in own.items()
        for part, tensor in ({"trained": trained, "best": best} | optimizer.state[trained]).items()
    }


def _restore(
    weights: dict[str, _Weight],
    norms: dict[str, _Norm],
    optimizer: torch.optim.Optimizer,
    tensors: dict[str, Tensor],
    notes: tuple[int, float],
) -> tuple[int, float]:
    """Returns the steps done, and the least loss on the held-out samples."""
    trained = {key: each.positions for key, each in weights.items()} | {
        key: each.changes for key, each in norms.items()
    }
    for key, stored in tensors.items():
        owner, _, part = key.rpartition(".")
        tensor = stored.to(trained[owner].device)
        if part == "trained":
            trained[owner].copy_(tensor)
        elif part != "best":
            optimizer.state[trained[owner]][part] = tensor
        elif owner in norms:
            norms[owner].best = tensor
        else:
            best = weights[owner].best
            weights[owner].best = wrap(canonical_parts(best)._replace(codes=tensor), best.block_dim, best.dtype)
    for weight in weights.values():
        weight.note_codes()
    return notes
