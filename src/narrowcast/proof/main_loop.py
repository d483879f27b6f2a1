"""What the portable matmul spends on a weight on AMD's chips, where it cannot be timed.

python -m narrowcast.proof.main_loop    # prints the counts
"""

from narrowcast.aot.jobs import Job, compile_jobs, dispatched_jobs
from narrowcast.formats.layouts.word_order import WORD_ORDER
from narrowcast.formats.parts import CANONICAL
from narrowcast.kernels.contract.calls import Variant
from narrowcast.kernels.contract.entry import MachineCode
from narrowcast.kernels.contract.specs.linear import LinearVariant
from narrowcast.targets import TARGETS

_MODULE = "portable.linear"
_STEPS_A_TURN = 2  # of the loop
_FP8 = "fp8_e4m3:row"
# The most vector instructions a weight in any tile, with any Triton. The inputs are bf16, but in the last line.
_BUDGETS: dict[tuple[str, str, Variant], float] = {
    (chip, layout, LinearVariant("linear", ("bf16", weight))): most
    for (chip, layout), by_weight in {
        ("gfx942", WORD_ORDER): {"nvfp4": 2.8, "mxfp4": 2.8},
        ("gfx942", CANONICAL): {"nvfp4": 3.9, _FP8: 2.8},
        ("gfx950", CANONICAL): {"nvfp4": 2.0, "mxfp4": 1.3, _FP8: 1.3},
        ("gfx1100", WORD_ORDER): {"nvfp4": 2.8, "mxfp4": 2.8, _FP8: 2.8},
        ("gfx1100", CANONICAL): {"nvfp4": 3.9, _FP8: 4.4},
    }.items()
    for weight, most in by_weight.items()
} | {("gfx950", CANONICAL, LinearVariant("linear", ("fp16", "nvfp4"))): 1.4}


def counted_jobs() -> list[Job]:
    return [
        job
        for chip, layout, variant in _BUDGETS
        for job in dispatched_jobs(variant, TARGETS[chip])
        if (job.entry.module, job.entry.layout) == (_MODULE, layout)
    ]


def _for_each_weight(job: Job, outcome: MachineCode) -> float:
    weights = _STEPS_A_TURN * job.tile.n * job.tile.k
    return outcome.loop_instructions * job.tile.warps * job.target.warp_size / weights


def excess(job: Job, outcome: MachineCode) -> str | None:
    """No tile of that matmul may spill, whatever its formats."""
    if job.entry.module != _MODULE:
        return None
    if outcome.spilled_registers:
        return f"spills {outcome.spilled_registers} registers"
    most, count = _BUDGETS.get((job.target.name, job.entry.layout, job.variant)), _for_each_weight(job, outcome)
    if most is None or 0 < count <= most:
        return None
    return f"has {count:.2f} vector instructions a weight, and may have {most}"


if __name__ == "__main__":
    for job, outcome in compile_jobs(counted_jobs()).items():
        count = _for_each_weight(job, outcome)
        print(f"{job}, {job.entry.layout}: {count:.2f}, and {outcome.spilled_registers} spilled registers")
