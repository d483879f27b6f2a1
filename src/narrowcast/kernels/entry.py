"""What one line of the kernel table states."""

import functools
import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Literal, NamedTuple

from narrowcast.formats.parts import CANONICAL

Version = tuple[int, int]
Level = Literal["native", "emulated", "reference", "unsupported"]

_import = functools.cache(importlib.import_module)

TRITON_VERSIONS: tuple[Version, ...] = ((3, 6), (3, 7), (3, 8))


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def any_formats(*formats: str) -> bool:
    return True


class Tile(NamedTuple):
    """One shipped configuration: a block's share of x's rows, of a matmul's columns, and its step along K."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    registers: int | None = None
    role: str = ""  # the kind of call it serves, as Variant.role names it

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


def least_padded(tiles: Iterable[Tile], rows: int, cols: int) -> Tile:
    """The first of the tiles that cover a matrix with the least waste."""
    return min(tiles, key=lambda tile: (rows + -rows % tile.m) * (cols + -cols % tile.k))


class Defect(NamedTuple):
    """Triton versions before `fixed_in` (None: all we support) cannot serve an entry on `target`."""

    target: str
    fixed_in: Version | None
    symptom: Literal["fails to compile it", "widens the operands", "picks a wrong instruction"]
    formats: Callable[..., bool] = any_formats


@dataclass(frozen=True, eq=False)
class Entry:
    """A kernel on a set of chips.

    A GPU kernel's module has `choose_tile(call, entry, target)` and `plan(call, entry, target, tile)`.
    A reference kernel's has `run(call)`, and its entry names no targets, since it serves them all.
    """

    name: str
    op: str
    module: str
    accepts: Callable[..., bool]  # takes the op's format names
    how: str  # completes "on this chip, ..."
    targets: tuple[str, ...] = ()
    tiles: tuple[Tile, ...] = ()
    # A regex for the instruction that makes it native. {x} and {w} stand for its two formats' elements.
    instruction: str | None = None
    method: str = ""  # which of its module's ways to multiply or convert
    layout: str = CANONICAL
    defects: tuple[Defect, ...] = ()

    @property
    def level(self) -> Level:
        return "native" if self.instruction else "emulated" if self.targets else "reference"

    def tiles_for(self, role: str) -> list[Tile]:
        return [tile for tile in self.tiles if tile.role == role]

    def defect(self, formats: tuple[str, ...], target: str, triton: Version) -> Defect | None:
        for each in self.defects:
            if each.target == target and (each.fixed_in is None or triton < each.fixed_in) and each.formats(*formats):
                return each
        return None

    def load(self) -> ModuleType:
        """Imported on first use, since GPU kernels need Triton and the package does not."""
        return _import(f"narrowcast.kernels.{self.module}")
