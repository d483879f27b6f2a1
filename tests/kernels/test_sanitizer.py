import re
import shutil
import subprocess
import sys

import pytest
import ragged_calls
from helpers import needs_hopper, script_environment

# Triton 3.9 asks the driver for a new mode of shared memory, and takes the old one if that is refused.
TRITONS_PROBE = re.compile(r"CUDA_ERROR_INVALID_VALUE .* call to cuFuncSetAttribute\.\n.*\n.*Host Frame: loadBinary ")


@needs_hopper
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit's compute-sanitizer")
@pytest.mark.parametrize("case", range(len(ragged_calls.CASES)))
def test_no_bad_access_on_ragged_shapes(case):
    # Without the caching allocator, each tensor ends where its allocation does.
    environment = script_environment() | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = ["compute-sanitizer", sys.executable, ragged_calls.__file__, str(case)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    others = [report for report in done.stdout.split("========= \n") if not TRITONS_PROBE.search(report)]
    assert done.returncode == 0, "".join(others)[:3000] + done.stderr[-3000:]
    assert f"ERROR SUMMARY: {len(TRITONS_PROBE.findall(done.stdout))} error" in done.stdout, "".join(others)[:3000]
