"""PYTHONPATH=tests python -m amd_interpreter [CHIP ...]: every covering variant and tile, and every code."""

import argparse
import re
import sys

import every_code
import triton

from amd_interpreter import sweep
from narrowcast.kernels.contract.specs import COVERING

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chips", nargs="*", default=sweep.CHIPS)
    parser.add_argument("--only", default="", help="a regular expression for the variant, or for 'codes of FORMAT'")
    parser.add_argument("--processes", type=int)
    options = parser.parse_args()
    tasks = [(str(variant), sweep.check_variant, index) for index, variant in enumerate(COVERING)]
    tasks += [(f"codes of {format}", sweep.check_codes, format) for format in every_code.KINDS]
    tasks = [(check, argument) for name, check, argument in tasks if re.search(options.only, name)]
    failed = False
    with sweep.processes(options.processes) as pool:
        started = {chip: [pool.submit(check, chip, argument) for check, argument in tasks] for chip in options.chips}
        for chip, futures in started.items():
            results = [result for future in futures for result in future.result().items()]
            faults = [f"{name}: {fault}" for name, fault in results if fault]
            summary = f"Triton {triton.__version__} {chip}: {len(results) - len(faults)} of {len(results)} are right"
            print(summary, *faults, sep="\n  ", flush=True)
            failed |= bool(faults)
    sys.exit(failed)
