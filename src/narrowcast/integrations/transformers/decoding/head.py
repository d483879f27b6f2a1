"""An unquantized output head on a CPU. In a small FP4 model it is half of the bytes that a token reads."""

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from narrowcast.integrations.transformers.decoding.shadow import shallow_copy
from narrowcast.ops.plain_linear import is_faster_on_cpu, plain_linear


def use_our_head(shadow: Any) -> None:
    """Changes the shadow in place, if its head is an ordinary linear layer."""
    head = shadow._modules.get("lm_head")
    if (
        type(head) is nn.Linear
        and type(head.weight) is nn.Parameter
        and head.weight.is_cpu
        and "forward" not in vars(head)
    ):
        shadow.lm_head = shallow_copy(head)
        shadow.lm_head.forward = functools.partial(_logits, head)


def _logits(head: nn.Linear, x: Tensor) -> Tensor:
    return (plain_linear if is_faster_on_cpu(x, head.weight) else F.linear)(x, head.weight, head.bias)
