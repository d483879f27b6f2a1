import subprocess
import sys
from pathlib import Path

import pytest
import triton


@pytest.mark.skipif(triton.__version__ != "3.7.1", reason="the digests are of the Triton that `make test` installs")
def test_a_sample_of_the_hopper_tiles_has_not_changed():
    script = Path(__file__).with_name("machine_code.py")
    done = subprocess.run([sys.executable, script, "17"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    assert done.stdout.startswith("9 of 9 ")
