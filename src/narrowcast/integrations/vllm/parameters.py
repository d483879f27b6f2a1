"""What vLLM sees of a layer of ours: a placeholder where it expects the weight, and the packed tensors beside it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from narrowcast.compat.torch_internals import without_torch_function
from narrowcast.errors import UnsupportedError

# Uses of one weight's values. What vLLM does to all parameters alike, such as moving or zeroing them, is allowed.
_READS = frozenset({
    "__getitem__", "__setitem__", "narrow", "select", "index_select", "embedding", "split", "chunk", "unbind",
    "T", "mT", "t", "transpose", "permute", "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze",
    "cat", "concat", "stack", "pad", "float", "data_ptr",
    "linear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "einsum", "mul", "div", "add",
})  # fmt: skip


class Placeholder(nn.Parameter):
    """An empty parameter, which vLLM finds by name and hands a checkpoint's tensors to.

    Some of its models also compute with a layer's parameter themselves. They would find no values, and not all would
    notice: `torch.cat` skips an empty tensor, and a kernel takes its null address.
    """

    layer_name: str

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Iterable[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__  # type: ignore[attr-defined]
        if name in _READS or _is_custom_op(func):
            layer = _first((*args, *kwargs.values())).layer_name
            own_name = layer.rpartition(".")[2]
            remedy = "" if own_name == "experts" else f'. Add "decode": ["{own_name}"] to the options of narrowcast'
            raise UnsupportedError(f"vLLM reads the weight of {layer} itself, and cannot read it packed{remedy}")
        with without_torch_function():
            result = func(*args, **kwargs)
            if name in ("data", "detach"):
                result = result.as_subclass(cls)
                result.layer_name = args[0].layer_name
        return result


def _is_custom_op(func: Callable[..., Any]) -> bool:
    module = getattr(func, "__module__", None) or ""
    return module.startswith("torch._ops.") and module != "torch._ops.aten"


def _first(arguments: Iterable[Any]) -> Placeholder:
    flat = (each for given in arguments for each in (given if isinstance(given, list | tuple) else [given]))
    return next(each for each in flat if isinstance(each, Placeholder))


def add_placeholder(
    layer: nn.Module, layer_name: str, name: str, dtype: torch.dtype, receive: Callable[..., object], count: int
) -> None:
    """The checkpoint's tensors go to `receive(layer, ...)`.

    vLLM deems a reloaded layer complete once `count` elements have been copied inside `receive`.
    """
    placeholder = Placeholder(torch.empty(0, dtype=dtype), requires_grad=False)
    vars(placeholder).update(layer_name=layer_name, weight_loader=MethodType(receive, layer), weight_loader_numel=count)
    layer.register_parameter(name, placeholder)


def register_packed(layer: nn.Module, tensors: Iterable[Tensor]) -> None:
    """vLLM's deepest sleep frees, and its checksums cover, only the memory of parameters."""
    for index, tensor in enumerate(tensors):
        layer.register_parameter(f"packed_{index}", nn.Parameter(tensor, requires_grad=False))


def register_decoded(layer: nn.Module) -> None:
    """Its one plain matrix takes the placeholder's name and loader."""
    decoded = layer.get_parameter("packed_0")
    vars(decoded).update(vars(layer.weight))
    del layer.packed_0
    layer.weight = decoded
