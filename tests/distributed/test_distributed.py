import re
import socket
import subprocess
import sys
from pathlib import Path

import torch
from distributed_checks import CHECKS
from helpers import ROOT, script_environment


def torchrun(ranks, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return subprocess.run(
        [sys.executable, *command, f"--master-port={port}", *map(str, arguments)],
        env=script_environment()
        | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=900,
    )


def test_every_sharding_check_passes_on_every_rank(device):
    ranks = 2 if device.type == "cpu" else min(2, torch.cuda.device_count())
    result = torchrun(ranks, Path(__file__).with_name("distributed_checks.py"), device.type)
    assert result.returncode == 0, result.stderr
    assert sorted(re.findall(r"passed: (\w+);", result.stdout)) == sorted([*CHECKS] * ranks)


def test_the_tensor_parallel_example_runs():
    result = torchrun(2, ROOT / "examples" / "tensor_parallel.py", "--width=32", "--device=cpu")
    assert result.returncode == 0, result.stderr
    errors = re.findall(r"nvfp4, shape=\(64, 32\).*? from unsharded (0\.\d{4})", result.stdout)
    assert len(errors) == 2
    assert max(map(float, errors)) < 6e-3  # two results, each rounded to bf16
