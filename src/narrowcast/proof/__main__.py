"""python -m narrowcast.proof [TARGET ...]: the whole compile proof, for the installed compilers."""

import sys

from narrowcast.kernels.contract.entry import dotted
from narrowcast.proof.prove import prove
from narrowcast.targets import TARGETS, get_target

if __name__ == "__main__":
    failed = False
    for target in [get_target(name).name for name in sys.argv[1:]] or TARGETS:
        jobs, failures = prove([target])
        for backend in dict.fromkeys(job.entry.backend for job in jobs):
            print(backend.name, dotted(backend.version() or (0, 0)), end=" ")
        print(f"{target}: {len(jobs) - len(failures)} of {len(jobs)} claims hold", *failures, sep="\n  ", flush=True)
        failed |= bool(failures)
    sys.exit(failed)
