"""Quantize one layer, or one set of experts, from the calls that it got."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from narrowcast.calibration.copies import matrix_of, output_of
from narrowcast.calibration.moments import Moments, finite_amax, real_tokens, token_weights
from narrowcast.calibration.rounding import Problem, round_matrices
from narrowcast.calibration.samples import on_device
from narrowcast.calibration.widening import widened_products
from narrowcast.formats.catalog import FORMATS
from narrowcast.models.aware import static_scale
from narrowcast.models.experts import expert_weights, stack
from narrowcast.models.linear import input_dim
from narrowcast.models.packed import set_origin
from narrowcast.models.weights import Rounding, quantized_weights, weight_dims
from narrowcast.tensor import QTensor, wrap
from narrowcast.weights.packing import pack_weight

# Each expert also sees this many tokens that were not routed to it, which together count as much as the second number
# of its own. So an expert that few tokens reached, or none, is calibrated on the text at large.
_BACKGROUND_TOKENS, _BACKGROUND_WORTH = 512, 32
_ELEMENTS_AT_ONCE = 2**27  # of the Hessians and weights of the experts that are rounded together


class Choice(NamedTuple):
    """The formats of a layer."""

    weights: str
    activations: str | None
    kept: dict[str, list[Tensor]] | None = None  # float32 scales that stay, by the weight's name and then by expert

    def kept_scales(self, weight_name: str, expert: int = 0) -> Tensor | None:
        return None if self.kept is None else self.kept[weight_name][expert]


class Fitted(NamedTuple):
    weight: QTensor
    activation_scale: Tensor | None


Fit = dict[str, Fitted]  # by the weight's name


class Seen(NamedTuple):
    """One batch's call of a layer."""

    args: tuple[Any, ...]  # in the model as quantized so far
    dense: Tensor | None  # its input in the dense model
    mask: Tensor | None


class Inputs(NamedTuple):
    hessian: Tensor
    drift: Tensor | None
    activation_scale: Tensor | None
    tokens: int

    def problem(self, weight: Tensor, kept_scales: Tensor | None) -> Problem:
        weight = weight.detach().to(self.hessian.device).float()
        pull = None if self.drift is None else weight @ self.drift
        return Problem(weight, self.hessian, pull, kept_scales=kept_scales)


def install(layer: nn.Module, fit: Fit, choice: Choice, device: torch.device) -> None:
    for weight_name, (weight, scale) in fit.items():
        moved: Any = weight.to(device)
        pack_weight(layer, weight_name, moved, choice.activations, scale)
        set_origin(layer, weight_name, choice.weights)


def quantized_forward(layer: Any, fit: Fit, format: str, device: torch.device) -> Callable[..., Tensor]:
    """`layer` is a copy, which is changed. Its inputs are not rounded, even if they will be: weights that aim to undo
    that noise did worse on held-out text (on SmolLM2 with NVFP4 activations, by a tenth in KL).
    """
    if input_dim(layer):  # for many tokens, decoding a matrix once is quickest on every device
        layer._parameters["weight"] = on_device(fit["weight"].weight, device).dequantize()
    else:
        install(layer, {name: Fitted(each.weight, None) for name, each in fit.items()}, Choice(format, None), device)
    return functools.partial(output_of, layer)


def linear_inputs(name: str, calls: list[Seen], activations: str | None) -> Inputs:
    batches = [(each.args[0], each.dense, token_weights(each.args[0], each.mask)) for each in calls]
    return _inputs(name, batches, activations)


def _inputs(name: str, batches: list[tuple[Tensor, Tensor | None, Tensor]], activations: str | None) -> Inputs:
    """Each batch is the input, the dense model's, and each token's weight."""
    width = batches[0][0].shape[-1]
    peaks = [
        finite_amax(name, each, weights != 0) for *inputs, weights in batches for each in inputs if each is not None
    ]
    scale, moments = static_scale(activations, torch.stack(peaks).amax()), Moments(width, batches[0][0])
    for x, dense, weights in batches:
        moments.add(x.reshape(-1, width), None if dense is None else dense.reshape(-1, width), weights)
    return Inputs(*moments.finish(), scale, moments.tokens)


def no_inputs(width: int, device: torch.device) -> Inputs:
    """With these, rounding takes the least error in the weights themselves."""
    return Inputs(torch.eye(width, device=device), None, None, 0)


def fit_linear(
    layer: Any, inputs: Inputs, choice: Choice, importance: Tensor | None, shared_amax: Tensor | None
) -> Fit:
    problem = inputs.problem(matrix_of(layer), choice.kept_scales("weight"))
    (parts,) = round_matrices(
        [problem._replace(importance=importance, shared_amax=shared_amax)], FORMATS[choice.weights]
    )
    return {"weight": Fitted(wrap(parts, input_dim(layer) or -1, layer.weight.dtype), inputs.activation_scale)}


def fit_plainly(layer: nn.Module, format: str, device: torch.device) -> Fit:
    """For experts that run in a way of their own, so that we cannot tell what each matrix is given."""
    rule = "mse" if FORMATS[format].has_global_scale else None
    roundings = {name: Rounding(format, dim, rule) for name, dim in weight_dims(layer).items()}
    weights = quantized_weights(roundings, lambda name: layer.get_parameter(name).detach().to(device))
    return {name: Fitted(weight, None) for name, weight in weights}


def fit_experts(name: str, module: Any, calls: list[Seen], choice: Choice, device: torch.device) -> Fit:
    """Every expert gets its own Hessians, from its tokens, each counted by its share in the routing."""
    first, last = expert_weights(module)
    if not calls:

        def unseen(weight_name: str) -> Fitted:
            width = _matrix(module, weight_name, 0).shape[1]
            return _fit_stack(module, weight_name, choice, lambda _: no_inputs(width, device))

        return {first: unseen(first), last: unseen(last)}

    x, routes, shares = (torch.cat([each.args[at] for each in calls]) for at in range(3))
    dense = torch.cat([each.args[0] if each.dense is None else each.dense for each in calls])
    real = torch.cat([real_tokens(each.args[0], each.mask) for each in calls])
    background = real.nonzero().flatten()[:: max(int(real.sum()) // _BACKGROUND_TOKENS, 1)]
    least = shares.float().square().mean() * _BACKGROUND_WORTH / max(len(background), 1)

    def tokens_of(expert: int) -> tuple[Tensor, Tensor]:
        weights = ((routes == expert) * shares).sum(1).float().square() * real
        weights[background] += least
        rows = weights.nonzero().flatten()
        return rows, weights[rows]

    def first_inputs(expert: int) -> Inputs:
        rows, weights = tokens_of(expert)
        return _inputs(name, [(x[rows], dense[rows], weights * token_weights(x[rows]))], choice.activations)

    fitted = _fit_stack(module, first, choice, first_inputs)

    def hidden(rows: Tensor, weight: Tensor, expert: int) -> Tensor:
        bias = getattr(module, f"{first}_bias")[expert].to(device) if module.has_bias else None
        with widened_products(module):
            sums = F.linear(rows, weight.to(device), bias)
        result: Tensor = module._apply_gate(sums) if module.has_gate else module.act_fn(sums)
        return result

    def last_inputs(expert: int) -> Inputs:
        rows, weights = tokens_of(expert)
        rounded = fitted.weight.transpose(1, 2) if module.is_transposed else fitted.weight
        ours = hidden(x[rows], rounded[expert].dequantize(), expert)
        theirs = hidden(dense[rows], _matrix(module, first, expert), expert)
        return _inputs(name, [(ours, theirs, weights * token_weights(ours))], choice.activations)

    return {first: fitted, last: _fit_stack(module, last, choice, last_inputs)}


def _matrix(module: Any, weight_name: str, expert: int) -> Tensor:
    matrix: Tensor = getattr(module, weight_name).detach()[expert]
    return matrix.T if module.is_transposed else matrix


def _fit_stack(module: Any, weight_name: str, choice: Choice, inputs_of: Callable[[int], Inputs]) -> Fitted:
    weight, scales = getattr(module, weight_name), []
    rows, width = _matrix(module, weight_name, 0).shape

    def matrices() -> Iterator[QTensor]:
        for experts in torch.arange(len(weight)).split(max(_ELEMENTS_AT_ONCE // (width * (rows + width)), 1)):
            problems = []
            for expert in experts.tolist():
                inputs = inputs_of(expert)
                scales.append(inputs.activation_scale)
                problems.append(
                    inputs.problem(_matrix(module, weight_name, expert), choice.kept_scales(weight_name, expert))
                )
            for parts in round_matrices(problems, FORMATS[choice.weights]):
                yield wrap(parts, -2 if module.is_transposed else -1, weight.dtype)

    stacked = stack(list(matrices()))
    return Fitted(stacked, None if scales[0] is None else torch.stack(scales))  # type: ignore[arg-type]
