"""narrowcast build"""

import os
from collections import Counter
from pathlib import Path
from typing import Annotated

import torch
import typer

from narrowcast.aot import build as builder
from narrowcast.aot.jobs import require_compiler
from narrowcast.cli.terminal import note, plain_dtype, progress_bar, quiet_transformers
from narrowcast.errors import ArgumentError, NarrowcastError
from narrowcast.formats.catalog import FORMATS, get_format
from narrowcast.integrations.transformers.loading import load
from narrowcast.kernels.contract.calls import Variant
from narrowcast.kernels.triton_backend.prebuilt import VARIABLE
from narrowcast.ops.compute import checked_compute
from narrowcast.targets import TARGETS, get_target, target_of
from narrowcast.targets.architectures import listed_or_alike, parse_architectures

_VARIABLES = ("TORCH_CUDA_ARCH_LIST", "PYTORCH_ROCM_ARCH")


def build(
    arch: Annotated[
        str | None, typer.Option(help=f"Such as '9.0a;Ampere;gfx942'. By default {' and '.join(_VARIABLES)}.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Build what this folder or hub id needs, and no more.")] = None,
    format: Annotated[
        str | None, typer.Option(help="Formats, separated by commas. By default all, or the model's.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="bf16, fp16 or fp32. By default bf16, or the model's.")] = None,
    compute: Annotated[str | None, typer.Option(help="Also build for this: 8bit, fp8 or int8.")] = None,
    out: Annotated[Path | None, typer.Option(help="A folder that can be moved. By default Triton's cache.")] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Compilers at once. By default one a core.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be built.")] = False,
) -> None:
    """Compile kernels ahead of time. Needs Triton, but no GPU."""
    targets = [get_target(name) if name in TARGETS else listed_or_alike(name) for name in _architectures(arch)]
    compute = checked_compute(compute)
    require_compiler(targets)
    variants = _variants(model, format, None if dtype is None else plain_dtype(dtype))
    plans = [builder.plan(target, variants, compute) for target in targets]
    for plan in plans:
        _print_plan(plan)
    if dry_run:
        return
    with progress_bar("compiling") as progress:
        failures = builder.build(plans, out, progress, jobs)
    for failure in failures:
        note(failure)
    total = sum(len(plan.jobs) for plan in plans)
    if failures:
        raise NarrowcastError(f"{len(failures)} of {total} kernels failed to build")
    print(
        f"built {total} kernels "
        + (f"in {out}; to use them, set {VARIABLE} to that folder" if out else "in Triton's cache")
    )


def _architectures(arch: str | None) -> list[str]:
    listed = " ".join(os.environ.get(name, "") for name in _VARIABLES) if arch is None else arch
    names = parse_architectures(listed)
    if not names and arch is None:
        names = list(dict.fromkeys(target_of(torch.device("cuda", at)).name for at in range(torch.cuda.device_count())))
    if not names:
        raise ArgumentError(f"no architecture to build for: give --arch, or set {' or '.join(_VARIABLES)}")
    if "+ptx" in listed.lower():
        note("+PTX adds nothing: Triton's binaries serve their own architecture, and a later one compiles on first use")
    return names


def _variants(model: str | None, format: str | None, dtype: torch.dtype | None) -> list[Variant]:
    formats = [get_format(name.strip()).name for name in format.split(",")] if format else []
    if model is None:
        return builder.format_variants(formats or FORMATS, dtype or torch.bfloat16)
    quiet_transformers()
    loaded = load(model, "cpu", dtype, activations="checkpoint")
    return [variant for name in formats or [""] for variant in builder.model_variants(loaded, name or None)]


def _print_plan(plan: builder.TargetJobs) -> None:
    print(f"{plan.target.name}: {len(plan.jobs)} kernels")
    for (op, name, level), count in Counter(
        (job.entry.op, job.entry.name, job.entry.level) for job in plan.jobs
    ).items():
        print(f"  {op}: {count} of {name} ({level})")
    for reason, variants in plan.unbuilt.items():
        print(f"  {', '.join(dict.fromkeys(variant.op for variant in variants))}: none, since {reason}")
