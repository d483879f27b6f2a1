"""The vector instruction sets that the kernels are generated for, as data."""

from dataclasses import dataclass
from typing import Literal

_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")


@dataclass(frozen=True, eq=False)
class InstructionSet:
    name: str
    architecture: Literal["x86_64", "aarch64"]
    features: tuple[str, ...]  # as LLVM names them
    lanes: int  # float32 values in a register
    registers: int

    @property
    def has_avx512(self) -> bool:
        """Masked loads of bytes, and a lookup in 16 floats."""
        return "avx512bw" in self.features

    @property
    def has_tiles(self) -> bool:
        return "amx-tile" in self.features

    @property
    def has_pair_products(self) -> bool:
        """Whether one instruction adds two bf16 products to each float32 lane."""
        return "avx512bf16" in self.features

    @property
    def multiplies_bytes(self) -> bool:
        """A set with it serves INT8 only: a word is then four codes, and sums are integers."""
        return "avx512vnni" in self.features

    @property
    def multiplies_bf16(self) -> bool:
        return self.has_tiles or self.has_pair_products


INSTRUCTION_SETS = {
    each.name: each
    for each in [
        InstructionSet("amx", "x86_64", (*_AVX512, "amx-tile", "amx-bf16"), 16, 32),
        InstructionSet("avx512_bf16", "x86_64", (*_AVX512, "avx512bf16", "avx512vbmi"), 16, 32),
        InstructionSet("amx_int8", "x86_64", (*_AVX512, "avx512vnni", "amx-tile", "amx-int8"), 16, 32),
        InstructionSet("vnni", "x86_64", (*_AVX512, "avx512vnni"), 16, 32),
        InstructionSet("avx512", "x86_64", _AVX512, 16, 32),
        InstructionSet("avx2", "x86_64", _AVX2, 8, 16),
        InstructionSet("neon", "aarch64", ("neon",), 4, 32),
    ]
}
