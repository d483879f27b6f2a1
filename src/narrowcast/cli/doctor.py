"""narrowcast doctor"""

from collections.abc import Iterator

import torch
import typer

from narrowcast.environment import describe_environment
from narrowcast.kernels.contract.specs import COVERING, SPEC_OF
from narrowcast.ops.supports import answer
from narrowcast.runtime.selection import usable_entries
from narrowcast.runtime.self_check import find_fault
from narrowcast.targets import target_of


def doctor() -> None:
    """Check every kernel's values on this machine, and print a report to paste into a bug report."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    cpu = torch.device("cpu")
    for key, value in describe_environment().items():
        print(f"{key}: {value}")
    print(f"cpu: {', '.join(sorted(target_of(cpu).features)) or 'none of the instruction sets that we use'}")
    for gpu in gpus:
        print(f"{gpu}: {torch.cuda.get_device_name(gpu)} ({target_of(gpu).name})")
    if not gpus:
        print("torch sees no GPU")
    one_of_each_chip = {target_of(device).name: device for device in reversed([*gpus, cpu])}
    results = [passed for device in one_of_each_chip.values() for passed in _check_chip(device)]
    print(f"\n{sum(results)} of {len(results)} checks passed")
    raise typer.Exit(0 if all(results) else 1)


def _check_chip(device: torch.device) -> Iterator[bool]:
    print(f"\nchecks on {device}:")
    target = target_of(device)
    for variant in COVERING:
        *kernels, _reference = usable_entries(variant.op, variant.formats, target)
        if not kernels and SPEC_OF[variant.op].signature:
            print(f"  none    {variant}: {answer(variant.op, variant.formats, target).reason}")
        for entry in (each for each in kernels if each.fits(variant)):
            fault = find_fault(entry, variant, device, target)
            line = f"  {'FAILED' if fault else 'ok':7} {variant} on {entry.name} ({entry.level})"
            print(f"{line}: {fault}" if fault else line, flush=True)
            yield fault is None
