"""The gradient at each layer's output, with the device holding one layer's weights at a time.

It is taken of a random projection of the model's output, chosen so that its second moment is the curvature of the
loss: of the KL divergence for a model with logits, and of the squared error for any other.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from narrowcast.calibration.copies import hollow_copy, moved, output_of
from narrowcast.calibration.moments import finite_amax
from narrowcast.calibration.runs import Call
from narrowcast.calibration.samples import on_device, output_tensors
from narrowcast.calibration.widening import widened_products
from narrowcast.errors import ArgumentError

_ROWS_AT_ONCE = 128  # of the logits, in float32


def backpropagate(
    model: nn.Module,
    layers: dict[str, nn.Module],
    batches: list[dict[str, Any]],
    device: torch.device | None,
    observe: Callable[[Call, Tensor, Tensor], None],
    advance: Callable[[], None] = lambda: None,
) -> None:
    """`observe` gets each call of these layers, with its output and the gradient there. The model is not touched."""
    anchor = torch.zeros((), requires_grad=True)  # makes the first layers' outputs need a gradient

    def handle(call: Call) -> Tensor:
        layer, where = layers[call.layer], call.args[0].device
        finite_amax(call.layer, call.args[0])
        # The checkpoint fetches the weight again on the way back, in place of keeping it.
        y: Tensor = checkpoint(lambda *args: output_of(moved(layer, where), *args), *call.args, use_reentrant=False)
        y = y if y.requires_grad else y + anchor.to(y)
        if y.numel():
            kept = [(Call(call.layer, tuple(map(_detached, call.args))), y.detach())]
            y.register_hook(lambda gradient: observe(*kept.pop(), gradient))
        return y

    hollow, generator = hollow_copy(model, layers, device, handle), torch.Generator().manual_seed(0)
    for batch in batches:
        with torch.enable_grad(), widened_products(hollow):
            result = hollow(**on_device(batch, device or next(model.parameters()).device))
        output, direction = _projection(result, batch.get("attention_mask"), generator)
        if output.requires_grad:
            torch.autograd.backward(output, direction, inputs=[anchor])
        del result, output, direction
        advance()


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _projection(result: Any, mask: Any, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The model's output, and a random gradient for it."""
    logits = getattr(result, "logits", None)
    if isinstance(logits, Tensor) and logits.ndim > 1 and logits.shape[-1] > 1:
        output, direction = logits, logits.detach().clone(memory_format=torch.contiguous_format)
        for rows in direction.flatten(0, -2).split(_ROWS_AT_ONCE):  # the loss of a token drawn from the model itself
            chances = rows.softmax(-1, dtype=torch.float32)
            draws = torch.rand(len(rows), 1, generator=generator).to(rows.device)
            labels = torch.searchsorted(chances.cumsum(-1), draws).clamp_(max=rows.shape[1] - 1)
            rows.copy_(chances.scatter_add_(1, labels, -torch.ones_like(draws)))
    else:
        outputs = [each for each in output_tensors(result) if each.requires_grad and each.ndim]
        if not outputs:
            raise ArgumentError("bits and the thorough recipe need a model whose output has a gradient")
        output = outputs[0]
        direction = torch.randn(output.shape, generator=generator).to(output)
    if isinstance(mask, Tensor) and mask.shape == output.shape[:-1]:
        direction *= mask.to(output.device).unsqueeze(-1) != 0
    return output, direction
