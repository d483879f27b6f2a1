import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "name",
    [
        "test_portable.py",
        "test_cast_kernels.py",
        "test_compute_kernels.py",
        "test_step_kernels.py",
        "test_latent_kernels.py",
        "test_deal.py",
        "test_tuning_kernels.py",
        "test_recurrent_kernels.py",
    ],
)
def test_interpreted(name):
    """Triton picks its interpreter as it is imported, so that takes a process of its own."""
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "pytest", "-q", "-rs", "--disable-warnings", Path(__file__).with_name(name)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
    assert " passed" in done.stdout
    reasons = set(re.findall(r"^SKIPPED \[\d+\] \S+ (.*)$", done.stdout, re.M))
    assert reasons <= {"needs a GPU", "needs a Hopper GPU"}
