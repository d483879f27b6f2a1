"""Hold the Hopper tiles' machine code against its digests, so that a change to shared code cannot slow them unseen.

    python tests/kernels/machine_code.py [STRIDE]    check every tile, or a sample
    python tests/kernels/machine_code.py write       after a change that is meant, and has been timed on the chip

It takes over Triton's driver, so it runs in a process of its own.
"""

import hashlib
import json
import sys
from pathlib import Path

import torch
import triton

from narrowcast.aot.jobs import dispatched_jobs
from narrowcast.compat.triton_internals import compile_for_absent_chip
from narrowcast.kernels.contract.specs import COVERING, sample_call
from narrowcast.targets import TARGETS

DIGESTS = Path(__file__).parents[1] / "golden" / "hopper_machine_code.json"
HOPPER = TARGETS["sm_90"]


def digest(job):
    call = sample_call(job.variant, 2048, torch.device("meta"), job.entry.layout)
    launches = job.entry.load().plan(call, job.entry, HOPPER, job.tile)
    # The last launch may be for leftover rows, with another tile.
    code = "".join(each.compile().asm["sass"] for each in launches if each.kernel is launches[-1].kernel)
    return hashlib.sha256(code.encode()).hexdigest()[:16]


def main(argument="1"):
    compile_for_absent_chip(HOPPER.name, HOPPER.warp_size)
    every_job = (job for variant in COVERING for job in dispatched_jobs(variant, HOPPER))
    jobs = {str(job): job for job in every_job if job.entry.module == "hopper.linear"}
    if argument == "write":
        now = {name: digest(job) for name, job in jobs.items()}
        DIGESTS.write_text(json.dumps({triton.__version__: now}, indent=1) + "\n")
        return
    frozen = list(json.loads(DIGESTS.read_text())[triton.__version__].items())[:: int(argument)]
    changed = [name for name, then in frozen if digest(jobs[name]) != then]
    print(f"{len(frozen) - len(changed)} of {len(frozen)} tiles have the same machine code", *changed, sep="\n  ")
    sys.exit(bool(changed))


if __name__ == "__main__":
    main(*sys.argv[1:])
