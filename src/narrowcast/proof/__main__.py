"""python -m narrowcast.proof [TARGET ...]: the compile proof, for the installed Triton."""

import sys

from narrowcast.aot.jobs import compiler_version
from narrowcast.kernels.contract.entry import dotted
from narrowcast.proof.prove import prove
from narrowcast.targets import GPU_TARGETS

if __name__ == "__main__":
    failed = False
    for target in sys.argv[1:] or GPU_TARGETS:
        jobs, failures = prove([target])
        summary = (
            f"Triton {dotted(compiler_version())} {target}: {len(jobs) - len(failures)} of {len(jobs)} claims hold"
        )
        print(summary, *failures, sep="\n  ", flush=True)
        failed |= bool(failures)
    sys.exit(failed)
