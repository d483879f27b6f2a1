"""What every module with quantized weights shares."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple, Self, cast

from torch import Tensor, nn

from narrowcast.checkpoints.contents import Recipe
from narrowcast.compat.torch_internals import local_tensor
from narrowcast.errors import UnsupportedError
from narrowcast.formats.parts import CANONICAL
from narrowcast.ops.prepare import prepare
from narrowcast.tensor import QTensor, canonical_parts, stored_parts, wrap


class Origin(NamedTuple):
    """What `save` must know of a weight, and cannot see."""

    format: str  # before joining repeated its scales
    recipe: Recipe | None = None  # the checkpoint's, even where this chip runs weights only
    rule: str | None = None  # the scale rule, if it was quantized here


class PackedModule(nn.Module):
    """Keeps its frozen QTensors in the order its device's kernel reads, and their activation scales in float32."""

    origins: dict[str, Origin]  # by the weight's name
    compute: str | None = None  # as `linear` takes it

    def activations_of(self, weight_name: str) -> str | None:
        raise NotImplementedError

    def hold(self, name: str, weight: Tensor) -> None:
        """Make `weight` the parameter of that name."""
        set_weight(self, name, weight, self.activations_of(name))

    def packed_weights(self) -> dict[str, QTensor]:
        return {
            name: weight
            for name, weight in self.named_parameters(recurse=False, remove_duplicate=False)
            if isinstance(weight, QTensor)
        }

    def _fqn_modifiers(self) -> dict[str, str]:
        return before_distributed_state_dict()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Module._apply would round a scale in .half(), and cannot swap a weight that torch.compile has seen.
        weights = self.packed_weights()
        scales = {name: s for name, s in self._buffers.items() if name.endswith("activation_scale") and s is not None}
        converted = {name: fn(weight) for name, weight in weights.items()}
        self._parameters.update(dict.fromkeys(weights))
        self._buffers.update(dict.fromkeys(scales))
        try:
            super()._apply(fn, recurse)
        finally:
            self._parameters.update(weights)  # type: ignore[arg-type]
            self._buffers.update(scales)
        for name, weight in converted.items():
            self.hold(name, weight)
        for name, scale in scales.items():
            moved = fn(scale)
            self._buffers[name] = moved.float() if scale.is_meta else scale.to(moved.device)
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: object, **kwargs: object
    ) -> None:
        before = self.packed_weights()
        for name, own in self.named_parameters(recurse=False):
            if name not in before and holds_packed(own) and not holds_packed(state_dict.get(prefix + name, own)):
                raise UnsupportedError(f"{prefix}{name} is dense, but the model's is sharded; quantize it first")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        for name, weight in self.packed_weights().items():
            if weight is not before.get(name):  # assign=True
                self.hold(name, weight)


class QuantizedWeights(PackedModule):
    """Mixed into a module whose own forward picks rows from its weights, as an embedding's does.

    They stay in the canonical order, where rows lie apart.
    """

    def activations_of(self, weight_name: str) -> None:
        return None

    def hold(self, name: str, weight: Tensor) -> None:
        assert isinstance(weight, QTensor)
        is_canonical = stored_parts(weight).layout == CANONICAL
        _freeze(self, name, weight if is_canonical else wrap(canonical_parts(weight), weight.block_dim, weight.dtype))


def holds_packed(weight: Tensor) -> bool:
    """Whether it is a QTensor, or a DTensor whose shards are."""
    return isinstance(local_tensor(weight), QTensor)


def before_distributed_state_dict() -> dict[str, str]:
    """torch's distributed state dicts first ask each module's `_fqn_modifiers` how it renames its keys."""
    from narrowcast.distributed.state_dicts import keep_packing_in_broadcasts  # DTensor is slow to import

    keep_packing_in_broadcasts()
    return {}


def set_weight(module: nn.Module, name: str, weight: Tensor, activations: str | None) -> None:
    _freeze(module, name, prepare(weight, activations))  # type: ignore[arg-type]


def _freeze(module: nn.Module, name: str, weight: Tensor) -> None:
    """A frozen parameter stays the object that it is, so that two layers can share it."""
    is_frozen = isinstance(weight, nn.Parameter) and not weight.requires_grad
    setattr(module, name, weight if is_frozen else nn.Parameter(weight, requires_grad=False))


def set_origin(
    module: nn.Module, name: str, format: str, recipe: Recipe | None = None, rule: str | None = None
) -> None:
    vars(module).setdefault("origins", {})[name] = Origin(format, recipe, rule)


def attach_kv_scale(model: nn.Module, key: str, scale: Tensor) -> None:
    """For a quantized cache, if one is asked for. It is no buffer, since .half() would round one."""
    path, _, name = key.rpartition(".")
    with contextlib.suppress(AttributeError):  # of a layer that the model leaves out
        vars(model.get_submodule(path)).setdefault("kv_scales", {})[name] = scale.clone()


def mix_in(module: nn.Module, mixin: type) -> None:
    """Put `mixin`'s methods before a module's own, in place. Its class keeps its name, which transformers reads."""
    if not isinstance(module, mixin):
        module.__class__ = _subclass(mixin, cast(type, type(module)))


def mix_out(module: nn.Module) -> None:
    """Undo `mix_in`."""
    module.__class__ = type(module).__bases__[-1]


@functools.cache
def _subclass(mixin: type, base: type) -> type[nn.Module]:
    def reduce(self: nn.Module, protocol: int) -> tuple[object, ...]:
        return blank_module, (mixin, base), self.__getstate__()

    return type(base.__name__, (mixin, base), {"__reduce_ex__": reduce, "__module__": __name__})


def blank_module(mixin: type, base: type) -> nn.Module:
    """Pickle cannot find a class made at run time by its name."""
    return object.__new__(_subclass(mixin, base))
