"""narrowcast doctor"""

from collections.abc import Iterator

import torch
import typer

from narrowcast.cli.terminal import one_line
from narrowcast.environment import describe_environment
from narrowcast.kernels.contract.calls import Variant
from narrowcast.kernels.contract.entry import Entry
from narrowcast.ops.supports import answer
from narrowcast.proof.coverage import COVERING
from narrowcast.runtime.selection import candidates, installed_triton
from narrowcast.runtime.self_check import find_fault
from narrowcast.targets import target_of


def doctor() -> None:
    """Check every kernel's values on this machine's GPUs, and print a report to paste into a bug report."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for key, value in describe_environment().items():
        print(f"{key}: {value}")
    print(*(f"{gpu}: {torch.cuda.get_device_name(gpu)} ({target_of(gpu).name})" for gpu in gpus), sep="\n")
    if not gpus:
        print("torch sees no GPU: every op runs in plain PyTorch on the CPU, and there is no kernel to check")
        return
    one_of_each_chip = {target_of(gpu).name: gpu for gpu in reversed(gpus)}
    results = [passed for gpu in one_of_each_chip.values() for passed in _check_chip(gpu)]
    print(f"\n{sum(results)} of {len(results)} checks passed")
    raise typer.Exit(0 if all(results) else 1)


def _check_chip(device: torch.device) -> Iterator[bool]:
    print(f"\nchecks on {device}:")
    target = target_of(device)
    for variant in COVERING:
        *kernels, _reference = candidates(variant.op, variant.formats, target.name, installed_triton())
        if not kernels:
            print(f"  none    {variant}: {answer(variant.op, variant.formats, target, installed_triton()).reason}")
        for entry in (each for each in kernels if each.fits(variant)):
            fault = _fault(entry, variant, device)
            line = f"  {'FAILED' if fault else 'ok':7} {variant} on {entry.name} ({entry.level})"
            print(f"{line}: {fault}" if fault else line, flush=True)
            yield fault is None


def _fault(entry: Entry, variant: Variant, device: torch.device) -> str | None:
    try:
        return find_fault(entry, variant, device, target_of(device))
    except Exception as error:  # whatever it is, it belongs in the report, and so do the checks after it
        return f"{type(error).__name__}: {one_line(str(error))[-300:]}"
