"""What one line of the kernel table states."""

import functools
import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Literal, NamedTuple

from narrowcast.formats.parts import CANONICAL
from narrowcast.kernels.contract.calls import Variant

Version = tuple[int, int]
Level = Literal["native", "emulated", "reference", "unsupported"]

_import = functools.cache(importlib.import_module)

TRITON_VERSIONS: tuple[Version, ...] = ((3, 6), (3, 7), (3, 8))

# The methods of the Hopper matmul: where its weight operand comes from.
FRAGMENTS_16 = "fragments"  # FP4 in fragment order, decoded to 16 bits in registers
FRAGMENTS_8 = "fp8 fragments"  # MXFP4 in its FP8 fragment order, decoded to e4m3 in registers
WIDENED = "widened"  # canonical codes, decoded to 16 bits in registers
SHARED = "shared"  # canonical FP8 codes, multiplied as they lie in shared memory


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def any_formats(*formats: str) -> bool:
    return True


def any_variant(variant: Variant) -> bool:
    return True


class Tile(NamedTuple):
    """One shipped configuration: a block's share of x's rows, of a matmul's columns, and its step along K."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    registers: int | None = None
    role: str = ""  # the only kind of call it serves, as Variant.role names it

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
    An entry without tiles is torch's own code, and its module has `run(call)`. A reference entry names no
    targets, since it serves them all.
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
    widens_to: str = ""  # the narrow element that an emulating kernel multiplies in, if it is not 16 bits
    # The calls it serves, of those whose formats it accepts. The next entry has the same level.
    fits: Callable[[Variant], bool] = any_variant
    min_rows: int = 0
    row_multiple: int = 1
    gated_n: int = 0  # the least n of a tile that holds both gate and up

    @property
    def level(self) -> Level:
        return "native" if self.instruction else "emulated" if self.targets else "reference"

    def tiles_for(self, variant: Variant) -> tuple[Tile, ...]:
        least_n = self.gated_n if variant.epilogue == "silu_mul" else 0
        return tuple(tile for tile in self.tiles if tile.role in ("", variant.role) and tile.n >= least_n)

    def defect(self, formats: tuple[str, ...], target: str, triton: Version) -> Defect | None:
        for each in self.defects:
            if each.target == target and (each.fixed_in is None or triton < each.fixed_in) and each.formats(*formats):
                return each
        return None

    def load(self) -> ModuleType:
        """Imported on first use, since GPU kernels need Triton and the package does not."""
        return _import(f"narrowcast.kernels.{self.module}")
