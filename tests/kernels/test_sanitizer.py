import shutil
import subprocess
import sys

import pytest
import ragged_calls
from helpers import needs_hopper, script_environment


@needs_hopper
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit's compute-sanitizer")
@pytest.mark.parametrize("case", range(len(ragged_calls.CASES)))
def test_no_bad_access_on_ragged_shapes(case):
    # Without the caching allocator, each tensor ends where its allocation does.
    environment = script_environment() | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = ["compute-sanitizer", "--error-exitcode", "1", sys.executable, ragged_calls.__file__, str(case)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[:3000] + done.stderr[-3000:]
    assert "ERROR SUMMARY: 0 errors" in done.stdout
