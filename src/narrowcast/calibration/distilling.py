"""Go on from calibration by training: the quantized model learns the dense model's outputs, through the rounding.

Scales stay as calibration chose them. Each weight has a float32 value that starts at its code, and its code changes
once the gradients have pushed that value half a step. So a code changes only for a gradient that persists.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from narrowcast.calibration.copies import sharing_copy
from narrowcast.calibration.fitting import Fitted
from narrowcast.calibration.moments import real_tokens
from narrowcast.calibration.samples import Batch, on_device, output_tensors, padding_mask
from narrowcast.calibration.walk import Walk
from narrowcast.calibration.widening import widened_products
from narrowcast.errors import ArgumentError
from narrowcast.models.aware import Rounded, TrainingForward, round_like, rounded_forward, set_forward
from narrowcast.models.linear import input_dim
from narrowcast.tensor import QTensor, canonical_parts, wrap
from narrowcast.weights.packing import can_quantize_inputs

_ROUNDS = 8  # after each, the held-out samples are scored and the state is written
# The learning rates of all steps add up to this many of a weight's typical rounding errors. On a small character model,
# 3 and 5 each halved the KL in 128 steps, and 20 gained nothing.
_TRAVEL = 4.0
_BETAS = (0.9, 0.99)


@dataclass
class _Weight:
    values: Tensor
    best: QTensor  # on the held-out samples, so far
    activations: str | None
    scale: Tensor | None

    def rounded(self) -> Rounded:
        return Rounded(self.values, round_like(self.values, self.best), self.activations, lambda _: self.scale)


def distill(
    model: nn.Module,
    walk: Walk,
    batches: list[Batch],
    held_out: list[Batch],
    steps: int,
    device: torch.device,
    advance: Callable[[], None],
) -> None:
    """Replaces `walk.fits` by those that did best on `held_out`, which may be themselves. The model is not touched."""
    teacher = sharing_copy(model).to(device)
    for name, rescaling in walk.rescalings.items():
        rescaling.apply(teacher.get_submodule(name))
    student = sharing_copy(teacher)
    weights = _make_aware(student, walk, device)
    errors = {
        key: float((each.values.detach() - teacher.get_parameter(key)).square().mean().sqrt())
        for key, each in weights.items()
    }
    optimizer = torch.optim.Adam([{"params": [each.values]} for each in weights.values()], betas=_BETAS, eps=1e-12)

    def loss_of(batch: Batch) -> Tensor:
        with widened_products(teacher):
            return _distance(
                student(**on_device(batch, device)), teacher(**on_device(batch, device)), padding_mask(batch)
            )

    def score() -> float:
        return sum(float(loss_of(batch)) for batch in held_out)

    stored = None if walk.journal is None else walk.journal.read("distilling")
    start, least = (0, score()) if stored is None else _restore(weights, optimizer, *stored)
    for step in range(steps):
        if step >= start:
            epoch, at = divmod(step, len(batches))
            order = torch.randperm(len(batches), generator=torch.Generator().manual_seed(epoch))
            for group, error in zip(optimizer.param_groups, errors.values(), strict=True):
                group["lr"] = error * _TRAVEL * 2 * (steps - step) / (steps * (steps + 1))  # falling to zero
            with torch.enable_grad():
                loss = loss_of(batches[int(order[at])])
                if not loss.isfinite():
                    raise ArgumentError("the model's output holds a NaN or an infinity on these samples")
                if loss.requires_grad:
                    loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if (steps - 1 - step) % math.ceil(steps / _ROUNDS) == 0:
                if (now := score()) < least:
                    least = now
                    for weight in weights.values():
                        weight.best = weight.rounded().stored
                if walk.journal is not None:
                    walk.journal.write("distilling", _state(weights, optimizer), (step + 1, least))
        advance()
    for key, weight in weights.items():
        layer, _, name = key.rpartition(".")
        home = walk.fits[layer][name]
        walk.fits[layer][name] = Fitted(on_device(weight.best, home.weight.device), home.activation_scale)


def _make_aware(student: nn.Module, walk: Walk, device: torch.device) -> dict[str, _Weight]:
    """By each weight's key. Layers that compute in a way of their own stay as calibration left them."""
    weights: dict[str, _Weight] = {}
    for path, fit in walk.fits.items():
        layer = student.get_submodule(path)
        packed = {name: on_device(tuple(each), device) for name, each in fit.items()}
        if not (can_quantize_inputs(layer) or input_dim(layer) == -2):
            layer._parameters.update({name: weight.dequantize() for name, (weight, _) in packed.items()})
            continue
        own = {
            name: _Weight(
                weight.dequantize(torch.float32).requires_grad_(), weight, walk.choices[path].activations, scale
            )
            for name, (weight, scale) in packed.items()
        }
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


def _state(weights: dict[str, _Weight], optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    return {
        f"{key}.{part}": tensor
        for key, each in weights.items()
        for part, tensor in ({"values": each.values, "codes": each.best.codes} | optimizer.state[each.values]).items()
    }


def _restore(
    weights: dict[str, _Weight], optimizer: torch.optim.Optimizer, tensors: dict[str, Tensor], notes: tuple[int, float]
) -> tuple[int, float]:
    """Returns the steps done, and the least loss on the held-out samples."""
    for key, tensor in tensors.items():
        owner, _, part = key.rpartition(".")
        weight = weights[owner]
        if part == "values":
            weight.values.copy_(tensor)
        elif part == "codes":
            parts = canonical_parts(weight.best)._replace(codes=tensor.to(weight.values.device))
            weight.best = wrap(parts, weight.best.block_dim, weight.best.dtype)
        else:
            optimizer.state[weight.values][part] = tensor if part == "step" else tensor.to(weight.values.device)
    return notes
