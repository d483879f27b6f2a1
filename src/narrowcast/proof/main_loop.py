"""What the portable matmul spends on a weight on AMD's chips, where it cannot be timed.

python -m narrowcast.proof.main_loop    # prints the counts
"""

from narrowcast.aot.jobs import Job, compile_jobs, dispatched_jobs
from narrowcast.kernels.contract.calls import Variant
from narrowcast.kernels.contract.entry import MachineCode
from narrowcast.kernels.contract.specs.linear import LinearVariant
from narrowcast.targets import TARGETS

# By chip and weight, with bf16 inputs: the most vector instructions a weight in any tile, with any Triton.
_BUDGETS: dict[tuple[str, Variant], float] = {
    (chip, LinearVariant("linear", ("bf16", weight))): most
    for chip, by_weight in {
        "gfx942": {"nvfp4": 4.0, "fp8_e4m3:row": 3.0},
        "gfx950": {"nvfp4": 4.0, "fp8_e4m3:row": 1.3},
        "gfx1100": {"nvfp4": 4.6, "fp8_e4m3:row": 5.5},
    }.items()
    for weight, most in by_weight.items()
}


def counted_jobs() -> list[Job]:
    jobs = (job for chip, variant in _BUDGETS for job in dispatched_jobs(variant, TARGETS[chip]))
    return [job for job in jobs if job.entry.module == "portable.linear"]


def _for_each_weight(job: Job, outcome: MachineCode) -> float:
    return outcome.loop_instructions * job.tile.warps * job.target.warp_size / (job.tile.n * job.tile.k)


def excess(job: Job, outcome: MachineCode) -> str | None:
    most = _BUDGETS.get((job.target.name, job.variant))
    if most is None or job.entry.module != "portable.linear":
        return None
    if outcome.spilled_registers:
        return f"spills {outcome.spilled_registers} registers"
    count = _for_each_weight(job, outcome)
    return None if 0 < count <= most else f"has {count:.2f} vector instructions a weight, and may have {most}"


if __name__ == "__main__":
    for job, outcome in compile_jobs(counted_jobs()).items():
        print(f"{job}: {_for_each_weight(job, outcome):.2f}, and {outcome.spilled_registers} spilled registers")
