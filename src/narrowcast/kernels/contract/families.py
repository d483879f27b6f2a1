"""Families of formats, and defects, that several entries share."""

from collections.abc import Callable

from narrowcast.kernels.contract.entry import Defect

NO_SM_110 = Defect("sm_110", (3, 7), "fails to compile it")  # 3.6's assembler does not know the chip
WIDENS_ON_SM_121 = Defect("sm_121", (3, 8), "widens the operands")


def both_in(*stems: str) -> Callable[[str, str], bool]:
    return lambda x, w: x.partition(":")[0] in stems and w.partition(":")[0] in stems


OCP_FP8 = both_in("fp8_e4m3", "fp8_e5m2")
WGMMA_FP8 = r"wgmma\.mma_async\S+\.f32\.{w}\.{x}"
