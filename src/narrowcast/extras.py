"""Optional dependencies, imported when a feature first needs them."""

import importlib
import importlib.util
from types import ModuleType

from narrowcast.errors import MissingExtraError


def require(module: str, extra: str) -> ModuleType:
    if importlib.util.find_spec(module) is None:
        raise MissingExtraError(f"this needs {module}: install it, or narrowcast with its [{extra}] extra")
    return importlib.import_module(module)
