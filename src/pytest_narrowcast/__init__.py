"""Pytest markers that skip by what the chip can do.

It stands outside the narrowcast package so that a test run which does not use it never imports torch.
"""

from collections.abc import Callable
from typing import Any

import pytest

_LEVELS = ("unsupported", "reference", "emulated", "native")
_UNMET = pytest.StashKey[str]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("narrowcast")
    group.addoption("--narrowcast-strict", action="store_true", help="fail tests that a narrowcast marker would skip")
    group.addoption("--narrowcast-target", metavar="T", help="judge narrowcast markers for this chip or device")


def pytest_configure(config: pytest.Config) -> None:
    for line in (
        "narrowcast_requires(op, *formats, level='native'): skip unless the op runs at this level or a better one",
        "narrowcast_arch(*specs): skip unless the chip is one of these, such as 'gfx942' or '>=sm_89,<sm_120'",
    ):
        config.addinivalue_line("markers", line)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    target = item.config.getoption("narrowcast_target")
    for marker in item.iter_markers():
        judge = _JUDGES.get(marker.name)
        reason = judge(*marker.args, **{"target": target, **marker.kwargs}) if judge else None
        if reason and item.config.getoption("narrowcast_strict"):
            item.stash[_UNMET] = reason
        elif reason:
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    if _UNMET in item.stash:
        pytest.fail(item.stash[_UNMET], pytrace=False)


def _unmet_support(op: str, *formats: str, level: str = "native", **options: Any) -> str | None:
    import narrowcast

    if level not in _LEVELS[1:]:
        raise ValueError(f"level must be one of {', '.join(_LEVELS[1:])}, not {level!r}")
    found = narrowcast.supports(op, *formats, **options)
    if _LEVELS.index(found.level) >= _LEVELS.index(level):
        return None
    return f"needs {level} {op}({', '.join(formats)}), but it is {found.level}: {found.reason}"


def _unmet_arch(*specs: str, target: str | None) -> str | None:
    from narrowcast.ops.supports import is_arch, resolve_target

    return None if is_arch(*specs, target=target) else f"needs {' or '.join(specs)}, not {resolve_target(target).name}"


_JUDGES: dict[str, Callable[..., str | None]] = {"narrowcast_requires": _unmet_support, "narrowcast_arch": _unmet_arch}
