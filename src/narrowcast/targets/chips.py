"""What each chip has, as data. Kernels ask for features, never for a chip by name."""

from dataclasses import dataclass, replace
from typing import Literal

Feature = Literal[
    "cuda",  # an NVIDIA GPU
    "hip",  # an AMD GPU
    "fp8",  # its matrix instructions take the OCP FP8 types
    "fp8 fnuz",  # or the FNUZ ones
    "cvt fp8",  # Triton converts those types with an instruction
    "cvt fp4",  # an instruction converts to FP4 and FP6
    "block scales",  # a matrix instruction applies MX scales
    "mma.sync",  # as from Ampere on: m16n8k16, with bf16
    "cp.async",
    "wgmma",
    "tcgen05",
    "pdl",  # programmatic dependent launch: a kernel may start before the previous one ends
    "mfma",
    "wmma",
    "amx",  # Intel's tile registers, with bf16
    "avx512 bf16",  # and VBMI. Left out for chips with AMX, which does their bf16 products
    "vnni",  # AVX-512's 8-bit integer dot products
    "avx512",  # F, BW, DQ and VL
    "avx2",
    "neon",
]


@dataclass(frozen=True)
class Target:
    name: str
    features: frozenset[Feature] = frozenset()
    shared_kib: int = 0  # the most shared memory one block may use
    warp_size: int = 32
    processors: int = 0  # known only for a GPU that is present
    borrows_from: str = ""  # for a chip that is not listed: the listed one whose kernels it takes
    runs_on: str = ""  # under NARROWCAST_TARGET: the chip that is really there

    def has(self, *features: Feature) -> bool:
        return self.features.issuperset(features)

    def without(self, *features: Feature) -> "Target":
        return replace(self, features=self.features.difference(features))

    @property
    def is_gpu(self) -> bool:
        return self.has("cuda") or self.has("hip")

    @property
    def is_present(self) -> bool:
        return self.processors > 0

    @property
    def fp8(self) -> Literal["ocp", "fnuz"] | None:
        return "ocp" if self.has("fp8") else "fnuz" if self.has("fp8 fnuz") else None

    @property
    def overlaps_launches(self) -> bool:
        return self.has("pdl")


@dataclass(frozen=True)
class Needs:
    """The chips that have all of some features and none of some others."""

    present: tuple[Feature, ...]
    absent: tuple[Feature, ...]

    def __call__(self, target: Target) -> bool:
        return target.has(*self.present) and target.features.isdisjoint(self.absent)


def having(*features: Feature, without: tuple[Feature, ...] = ()) -> Needs:
    return Needs(features, without)


def any_gpu(target: Target) -> bool:
    return target.is_gpu


def _row(name: str, *features: Feature, shared_kib: int = 0, warp_size: int = 32) -> Target:
    return Target(name, frozenset(features), shared_kib, warp_size)


_AMPERE: tuple[Feature, ...] = ("cuda", "mma.sync", "cp.async")
_ADA: tuple[Feature, ...] = (*_AMPERE, "fp8", "cvt fp8")
_BLACKWELL: tuple[Feature, ...] = (*_ADA, "pdl", "cvt fp4", "block scales")

TARGETS = {
    target.name: target
    for target in [
        _row("sm_75", "cuda", shared_kib=64),
        _row("sm_80", *_AMPERE, shared_kib=163),
        _row("sm_86", *_AMPERE, shared_kib=99),
        _row("sm_87", *_AMPERE, shared_kib=163),
        _row("sm_89", *_ADA, shared_kib=99),
        _row("sm_90", *_ADA, "pdl", "wgmma", shared_kib=227),
        _row("sm_100", *_BLACKWELL, "tcgen05", shared_kib=227),
        _row("sm_103", *_BLACKWELL, "tcgen05", shared_kib=227),
        _row("sm_110", *_BLACKWELL, "tcgen05", shared_kib=227),
        _row("sm_120", *_BLACKWELL, shared_kib=99),
        _row("sm_121", *_BLACKWELL, shared_kib=99),
        _row("gfx90a", "hip", "mfma", shared_kib=64, warp_size=64),
        _row("gfx942", "hip", "mfma", "fp8 fnuz", "cvt fp8", shared_kib=64, warp_size=64),
        _row("gfx950", "hip", "mfma", "fp8", "cvt fp8", "block scales", shared_kib=160, warp_size=64),
        _row("gfx1100", "hip", "wmma", shared_kib=64),
        _row("gfx1101", "hip", "wmma", shared_kib=64),
        _row("gfx1151", "hip", "wmma", shared_kib=64),
        _row("gfx1200", "hip", "wmma", "fp8", shared_kib=64),
        _row("gfx1201", "hip", "wmma", "fp8", shared_kib=64),
        _row("amx", "amx", "vnni", "avx512", "avx2"),
        _row("avx512_bf16", "avx512 bf16", "vnni", "avx512", "avx2"),
        _row("avx512", "avx512", "avx2"),
        _row("avx2", "avx2"),
        _row("neon", "neon"),
        _row("cpu"),  # with none of those. The machine's own processor has this name and its own features
    ]
}
GPU_TARGETS = tuple(name for name, target in TARGETS.items() if target.is_gpu)
OTHER_DEVICES = ("mps", "xpu")  # Apple's and Intel's GPUs, which have no features and run the reference
# What an NVIDIA chip that is newer than every listed family is taken for: each since Ampere has had this much.
NVIDIA_BASELINE = TARGETS["sm_86"]
# AMD's chips that Triton compiles for and that no listed name resembles, by the start of their names. Each takes a
# listed chip's kernels, as far as it has that one's features.
AMD_RELATIVES = {
    "gfx908": TARGETS["gfx90a"],
    "gfx103": TARGETS["gfx1100"].without("wmma"),
    "gfx125": TARGETS["gfx1201"],
}
