"""A pickled model names its classes and hooks by module. Those that have moved since a release are found here."""

import functools
import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType

# The name in a release's pickles, and today's. tests/test_releases.py fails where a line is missing.
MOVED = {
    "narrowcast.integrations.diffusers.quantizer:Quantizer": (
        "narrowcast.integrations.diffusers.hf_quantizer:NarrowcastDiffusersQuantizer"
    ),
    "narrowcast.integrations.transformers.quantizer:Quantizer": (
        "narrowcast.integrations.transformers.hf_quantizer:NarrowcastHfQuantizer"
    ),
    "narrowcast.generation.optimize:Optimized": "narrowcast.integrations.transformers.generation.optimize:Optimized",
    "narrowcast.models.load_into:scale_input": "narrowcast.models.linear:scale_input",
}


def forward_old_names(moved: Mapping[str, str]) -> None:
    """A new place is imported only when a pickle asks for it. An old one that still exists is imported now."""
    for name in {old.partition(":")[0] for old in moved}:
        vars(_module(name))["__getattr__"] = functools.partial(_find, moved, name)


def _find(moved: Mapping[str, str], module: str, name: str) -> object:
    if (new := moved.get(f"{module}:{name}")) is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(new)


def _module(name: str) -> ModuleType:
    """An empty one stands in for one that is gone."""
    if name not in sys.modules:
        _module(name.rpartition(".")[0])
        if importlib.util.find_spec(name) is None:
            sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
    return importlib.import_module(name)
