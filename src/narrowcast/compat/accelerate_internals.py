"""What accelerate keeps on a module that it has hooked, to move its inputs or to fetch its weights."""

from collections.abc import Iterable
from types import MethodType

from torch import Tensor, nn


def is_hooked(module: nn.Module) -> bool:
    return hasattr(module, "_hf_hook")


def is_offloaded(module: nn.Module) -> bool:
    return bool(getattr(getattr(module, "_hf_hook", None), "offload", False))


def offload_store(model: nn.Module) -> tuple[dict[str, Tensor], str | None]:
    """The tensors that a dispatched model's hooks fetch from memory, by key, and their offload folder."""
    stores = (getattr(getattr(module, "_hf_hook", None), "weights_map", None) for module in model.modules())
    store = next(each for each in stores if each is not None)
    while hasattr(store, "dataset"):  # a view of it, for one module
        store = store.dataset
    return store.state_dict, store.save_folder


def update_hooked_forward(module: nn.Module, earlier_classes: Iterable[type]) -> None:
    """A hook calls the forward that a module had when it was hooked, though its class may have changed."""
    hooked, kinds = vars(module).get("_old_forward"), (*type(module).__mro__, *earlier_classes)
    if isinstance(hooked, MethodType) and any(hooked.__func__ is vars(kind).get("forward") for kind in kinds):
        vars(module)["_old_forward"] = MethodType(type(module).forward, module)
