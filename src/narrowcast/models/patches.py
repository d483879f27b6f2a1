"""Tell the code that libraries ship from what a user has put in its place."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FunctionType

from torch import nn

# Their modules keep no count or switch in Python that changes from one token to the next.
_KNOWN_PACKAGES = {"torch", "transformers", "kernels", "peft", "narrowcast", *sys.stdlib_module_names} - {"unittest"}

Binding = tuple[object, str]  # a class or a Python module, and a name in it


def is_shipped(function: object) -> bool:
    """By where its code and that of its wrappers was written, which `functools.wraps` does not copy."""
    while isinstance(function, functools.partial) or inspect.ismethod(function):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    if isinstance(function, FunctionType):
        package = function.__globals__.get("__name__", "")
    else:
        package = "builtins" if inspect.isbuiltin(function) else type(function).__module__
    inner = vars(function).get("__wrapped__") if isinstance(function, FunctionType) else None
    return package.partition(".")[0] in _KNOWN_PACKAGES and (inner is None or is_shipped(inner))


def called_by(function: Callable[..., object], owner: type | None = None) -> Iterator[Binding]:
    """The functions of its module and the methods of `owner` that one of transformers' functions names."""
    pending, seen = [function], set[str]()
    while pending:
        inner = inspect.unwrap(pending.pop())
        if not isinstance(inner, FunctionType) or not inner.__module__.startswith("transformers."):
            continue
        for name in set(inner.__code__.co_names) - seen:
            seen.add(name)
            for place in (sys.modules[inner.__module__], owner):
                found = getattr(place, name, None)
                if callable(found) and not isinstance(found, type) and not hasattr(nn.Module, name):
                    pending += _inside(found)
                    yield place, name


def _inside(function: Callable[..., object]) -> list[Callable[..., object]]:
    """The `kernels` library turns a function into a module, whose forward has it in its closure."""
    if not isinstance(function, nn.Module):
        return [function]
    return [each for each in inspect.getclosurevars(type(function).forward).nonlocals.values() if callable(each)]


def bindings_of(model: nn.Module) -> list[Binding]:
    """Every name through which its forward reaches code that could be patched."""
    bindings: dict[Binding, None] = {}
    for kind in dict.fromkeys(base for module in model.modules() for base in type(module).__mro__):
        if issubclass(kind, nn.Module):
            bindings |= dict.fromkeys([(kind, "forward"), *called_by(kind.forward, kind)])
    return list(bindings)


def first_foreign(bindings: list[Binding]) -> str | None:
    for place, name in bindings:
        if not is_shipped(getattr(place, name)):
            return f"{getattr(place, '__name__', place)}.{name}"
    return None
