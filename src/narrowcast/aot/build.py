"""Compile ahead of time what a model, or a set of formats, will ask for."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from narrowcast.aot.jobs import Job, compile_jobs, dispatched_jobs, misfit
from narrowcast.errors import ArgumentError
from narrowcast.formats.catalog import PLAIN_FORMATS
from narrowcast.kernels.contract.calls import Variant
from narrowcast.kernels.contract.specs import SPECS, linear, shrunk
from narrowcast.kernels.contract.specs.cast import CastVariant
from narrowcast.kernels.contract.specs.dequantize import RowsVariant
from narrowcast.kernels.contract.specs.linear import LinearVariant
from narrowcast.kernels.contract.specs.unpack import UnpackCall
from narrowcast.kernels.triton_backend import prebuilt
from narrowcast.models.experts import expert_weights, scale_buffer
from narrowcast.models.linear import input_dim
from narrowcast.models.packed import PackedModule
from narrowcast.ops.compute import variants_for
from narrowcast.ops.supports import answer
from narrowcast.runtime.selection import usable_entries
from narrowcast.targets import Target
from narrowcast.tensor import QTensor
from narrowcast.weights.planning import DEFAULT_SKIP, chosen_layers


class TargetJobs(NamedTuple):
    """One architecture's share of a build."""

    target: Target
    jobs: list[Job]
    unbuilt: dict[str, list[Variant]]  # what runs in plain PyTorch there, by the reason


def format_variants(formats: Iterable[str], dtype: torch.dtype) -> list[Variant]:
    """Every op in these formats, for layers whose sizes are multiples of 2048 and norms of 4096 columns."""
    return [variant for name in formats for spec in SPECS for variant in spec.usual(name, dtype)]


def model_variants(model: nn.Module, format: str | None) -> list[Variant]:
    """What a model's layers will call, once `format`, if given, is applied to the unquantized ones."""
    variants: list[Variant] = []
    to_quantize = set(chosen_layers(model, list(DEFAULT_SKIP)).values()) if format else set()
    for name, layer in model.named_modules():
        for weight_name in ("weight",) if input_dim(layer) else expert_weights(layer):
            weight = layer.get_parameter(weight_name)
            if isinstance(weight, QTensor):
                variants += _weight_variants(name, layer, weight_name, weight.format)
            elif format and layer in to_quantize:
                calls = _weight_variants(name, layer, weight_name, format)
                variants += [*calls, CastVariant("quantize", (PLAIN_FORMATS[weight.dtype], format), calls[0].k)]
    if not variants:
        raise ArgumentError("the model has no quantized layers; name a --format for them, such as nvfp4")
    return list(dict.fromkeys(variants))


def _weight_variants(name: str, layer: nn.Module, weight_name: str, format: str) -> list[LinearVariant | CastVariant]:
    weight = layer.get_parameter(weight_name)
    *experts, n, k = weight.shape
    if input_dim(layer) == -2 or getattr(layer, "is_transposed", False):
        n, k = k, n
    activations = layer.activations_of(weight_name) if isinstance(layer, PackedModule) else None
    plain, op = PLAIN_FORMATS[weight.dtype], "grouped_linear" if experts else "linear"
    variants = [
        LinearVariant(op, (x, format), k, n, weight.dtype, experts=sum(experts)) for x in (plain, activations) if x
    ]
    if weight_name == "gate_up_proj":
        variants += [each._replace(epilogue="silu_mul") for each in variants]
    elif name.endswith(".gate_proj"):  # fused with up
        variants += [each._replace(n=2 * n, epilogue="silu_mul") for each in variants]
    if not activations:
        return [*variants]
    scale = getattr(layer, scale_buffer(weight_name) if experts else "activation_scale")
    return [*variants, CastVariant("quantize", (plain, activations), k, is_static=scale is not None)]


def plan(target: Target, variants: list[Variant], compute: str | None = None) -> TargetJobs:
    result = TargetJobs(target, [], {})
    if compute is not None:
        matmuls = [each for each in variants if isinstance(each, LinearVariant) and each.op in linear.SPEC.ops]
        variants = variants + [each for exact in matmuls for each in _rounded_variants(compute, exact, target)]
    for variant in dict.fromkeys(map(shrunk, variants)):
        jobs = dispatched_jobs(variant, target)
        result.jobs.extend(jobs)
        if not jobs:
            result.unbuilt.setdefault(answer(variant.op, variant.formats, target).reason, []).append(variant)
    result.jobs.extend(dict.fromkeys([each for job in result.jobs for each in _unpacking_jobs(job)]))
    return result


def _rounded_variants(compute: str, exact: LinearVariant, target: Target) -> list[Variant]:
    """For every order that the weight may be in."""
    layouts = dict.fromkeys(entry.layout for entry in usable_entries(exact.op, exact.formats, target))
    return [each for layout in layouts for each in variants_for(compute, exact, target, layout)]


def _unpacking_jobs(job: Job) -> list[Job]:
    """A backward pass reads a prepared weight in canonical order."""
    if not isinstance(job.variant, LinearVariant):
        return []
    unpacking = RowsVariant(UnpackCall.op, job.variant.formats[1:], job.variant.k)
    return [each for each in dispatched_jobs(unpacking, job.target) if each.entry.layout == job.entry.layout]


def build(
    plans: list[TargetJobs], out: Path | None, progress: Callable[[int, int], None], processes: int | None
) -> list[str]:
    """Compile into `out`, or else into Triton's cache. Returns what failed."""
    if out is not None:
        out = out.expanduser().absolute()
        out.mkdir(parents=True, exist_ok=True)
    outcomes = compile_jobs([job for each in plans for job in each.jobs], out, progress, processes)
    faults = {job: outcome.error or misfit(job, outcome) for job, outcome in outcomes.items()}
    failures = [f"{job}: {fault}" for job, fault in faults.items() if fault]
    if out is not None and not failures:  # last and atomic, so that it marks a finished build
        draft = out / f"{prebuilt.MANIFEST}.{os.getpid()}"
        draft.write_text(json.dumps(prebuilt.fingerprint()))
        draft.replace(out / prebuilt.MANIFEST)
    return failures
