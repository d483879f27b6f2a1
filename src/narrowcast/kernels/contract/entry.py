"""What one line of the kernel table states, and what its back end must be able to do."""

import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple, Protocol

from narrowcast.errors import ArgumentError
from narrowcast.formats.parts import CANONICAL
from narrowcast.kernels.contract.calls import Call, Variant
from narrowcast.targets import Target

Version = tuple[int, int]
Level = Literal["native", "emulated", "reference", "unsupported"]

MOST_NARROW_INDEX = 1 << 30  # sizes up to here can be counted in 32 bits, with room to round them up

_import = functools.cache(importlib.import_module)


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def parse_version(text: str) -> Version:
    match = re.match(r"(\d+)\.(\d+)", text)
    if match is None:
        raise ArgumentError(f"{text!r} is not a version such as '3.7'")
    return int(match[1]), int(match[2])


def any_formats(*formats: str) -> bool:
    return True


def any_variant(variant: Variant) -> bool:
    return True


class Tile(NamedTuple):
    """One shipped configuration: a block's share of x's rows, of a matmul's columns, and its step along K."""

    m: int
    n: int
    k: int
    warps: int = 0
    stages: int = 0
    registers: int | None = None
    role: str = ""  # the only kind of call it serves, as Variant.role names it

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


def least_padded(tiles: Iterable[Tile], rows: int, cols: int) -> Tile:
    """The first of the tiles that cover a matrix with the least waste."""
    return min(tiles, key=lambda tile: (rows + -rows % tile.m) * (cols + -cols % tile.k))


def only_tile(call: Call, entry: "Entry", target: Target) -> Tile:
    """The `choose_tile` of a kernel that has one for each variant."""
    (tile,) = entry.tiles_for(call.variant, target)
    return tile


def as_listed(tile: Tile, variant: Variant, target: Target) -> Tile | None:
    return tile


class Defect(NamedTuple):
    """Its back end's versions before `fixed_in` (None: all we support) cannot serve an entry on `target`."""

    target: str
    fixed_in: Version | None
    symptom: Literal["fails to compile it", "widens the operands", "picks a wrong instruction"]
    formats: Callable[..., bool] = any_formats


class MachineCode(NamedTuple):
    """What cross-compiling one tile gave."""

    error: str | None = None
    instructions: frozenset[str] = frozenset()  # mnemonics: at least those that multiply or convert
    shared_bytes: int = 0
    tensor_memory: int = 0  # columns
    reduces_scattered_lanes: bool = False  # some reduction runs over bits of the lane's number that are not adjacent
    releases_early: bool = False  # one thread frees a slot of shared memory that other warps may still read
    # Known for AMD only.
    spilled_registers: int = 0
    loop_instructions: int = 0  # vector instructions in the loop that multiplies, but for those that do


class Backend(Protocol):
    """What turns entries into running code. It must pickle, and import its compiler only when that is needed."""

    name: str

    def version(self) -> Version | None:
        """Of the installed compiler. Defects and recorded runs go by it."""

    def why_unavailable(self, version: Version | None) -> str | None:
        """None if that version can serve."""

    def compile(self, entry: "Entry", call: Call, target: Target) -> None:
        """Called once for a variant on a device, so that no later call of it waits for a compiler."""

    def run(self, entry: "Entry", call: Call, target: Target, tile: Tile | None) -> None:
        """Fill the call's results. Without `tile`, choose one."""

    def cross_compile(self, entry: "Entry", call: Call, target: Target, tile: Tile, cache: Path | None) -> MachineCode:
        """For a call on meta and a chip that need not be here, in a process that serves only that chip.

        `cache` is the folder of `narrowcast build --out`.
        """


@dataclass(frozen=True, eq=False)
class Entry:
    """A kernel on the chips that have some features."""

    name: str
    op: str  # the name of a spec
    module: str  # under kernels/. What it must define is up to the back end
    accepts: Callable[..., bool]  # takes the op's format names
    how: str  # completes "on this chip, ..."
    backend: Backend
    chips: Callable[[Target], bool] | None = None  # such as having("wgmma"). None for the reference, which serves all
    tiles: tuple[Tile, ...] = ()  # each is checked and proven. torch's own kernels have none
    # A tile as a variant gets it on a chip, say with the stages that its shared memory holds, or None to drop it.
    fit_tile: Callable[[Tile, Any, Target], Tile | None] = as_listed
    # A regex for the instruction that makes it native. {x} and {w} stand for its two formats' elements.
    instruction: str | None = None
    uses: str | None = None  # a regex for an instruction that the proof must find, but that does not make it native
    method: str = ""  # which of its module's ways to multiply or convert
    layout: str = CANONICAL  # of the weight that it reads
    defects: tuple[Defect, ...] = ()
    widens_to: str = ""  # the narrow element that an emulating kernel multiplies in, if it is not 16 bits
    # The calls it serves, of those whose formats it accepts. The next entry serves the rest.
    fits: Callable[[Any], bool] = any_variant
    min_rows: int = 0
    max_rows: int = sys.maxsize
    row_multiple: int = 1
    fits_rows: Callable[[Any, int], bool] | None = None  # of a variant and its rows, where the limit depends on it

    def takes(self, variant: Variant, rows: int) -> bool:
        is_within = self.min_rows <= rows <= self.max_rows and rows % self.row_multiple == 0
        return is_within and self.fits(variant) and (self.fits_rows is None or self.fits_rows(variant, rows))

    @property
    def is_reference(self) -> bool:
        return self.chips is None

    @property
    def level(self) -> Level:
        return "native" if self.instruction else "reference" if self.is_reference else "emulated"

    @property
    def takes_any_rows(self) -> bool:
        return self.min_rows == 0 and self.max_rows >= MOST_NARROW_INDEX and self.row_multiple == 1

    def serves(self, target: Target) -> bool:
        return self.chips is None or self.chips(target)

    def tiles_for(self, variant: Variant, target: Target) -> tuple[Tile, ...]:
        fitted = (self.fit_tile(tile, variant, target) for tile in self.tiles if tile.role in ("", variant.role))
        return tuple(filter(None, fitted))

    def defect(self, formats: tuple[str, ...], target: str, version: Version) -> Defect | None:
        for each in self.defects:
            if each.target == target and (each.fixed_in is None or version < each.fixed_in) and each.formats(*formats):
                return each
        return None

    def load(self) -> ModuleType:
        """Imported on first use, since kernels need their compiler and the package does not."""
        return _import(f"narrowcast.kernels.{self.module}")


# Defects and families of formats that several entries share.
NO_SM_110 = Defect("sm_110", (3, 7), "fails to compile it")  # 3.6's assembler does not know the chip
WIDENS_ON_SM_121 = Defect("sm_121", (3, 8), "widens the operands")


def both_in(*stems: str) -> Callable[[str, str], bool]:
    return lambda x, w: x.partition(":")[0] in stems and w.partition(":")[0] in stems


OCP_FP8 = both_in("fp8_e4m3", "fp8_e5m2")
WGMMA_FP8 = r"wgmma\.mma_async\S+\.f32\.{w}\.{x}"
