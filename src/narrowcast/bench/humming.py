"""Humming as a peer, on our own codes and scales."""

import copy
import importlib
import importlib.util
import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from narrowcast.targets import Target, target_of
from narrowcast.tensor import QTensor

HUMMING = "Humming"
WEIGHT_CONFIGS: dict[str, dict[str, object]] = {
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "mxfp8": {"dtype": "float8e4m3", "group_size": 32, "scale_dtype": "float8e8m0"},
    "fp8_e4m3:row": {"dtype": "float8e4m3"},
    "fp8_e4m3:128x128": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
}
INPUT_CONFIGS: dict[str | None, dict[str, object]] = {
    None: {},
    "fp8_e4m3:row": {"dtype": "float8e4m3"},
    "fp8_e4m3:1x128": {"dtype": "float8e4m3", "group_size": 128},
}
_GROUPED = "grouped_contiguous"


def takes(w: QTensor, activations: str | None) -> bool:
    target, (n, k) = target_of(w.device), w.shape[-2:]
    return (
        target.has("cuda")
        and (activations is None or target.fp8 is not None)
        and w.format in WEIGHT_CONFIGS
        and activations in INPUT_CONFIGS
        and w.dtype != torch.float32
        and n % 256 == 0
        and k % 128 == 0
        and importlib.util.find_spec("humming") is not None
    )


def layers(w: QTensor, activations: str | None, rows: Iterable[int], count: int) -> list[Callable[..., Tensor]]:
    """`count` layers, each with its own copy of `w`, that serve those numbers of rows."""
    *experts, n, k = w.shape
    tensors = {"weight": w.codes.view(torch.int32), "weight_scale": w.scales}
    if w.global_scale is not None:
        tensors["weight_scale_2"] = w.global_scale.reshape(-1).expand(experts or [1])
    configs = dict(WEIGHT_CONFIGS[w.format]), dict(INPUT_CONFIGS[activations])  # it writes into them
    layer_class = importlib.import_module("humming.layer").HummingLayer
    with torch.device(w.device):
        layer = layer_class(n, k, *configs, num_experts=experts[0] if experts else None, torch_dtype=w.dtype)
    layer.load_from_tensors(tensors)
    layer.transform()
    options = call_options(layer.humming_config, rows, target_of(w.device))
    return [partial(copy.deepcopy(layer), **options) for _ in range(count)]


class _LayerConfig(Protocol):
    num_experts: int


def call_options(layer_config: _LayerConfig, rows: Iterable[int], target: Target) -> dict[str, str]:
    """Humming's own choice of kernel for each number of rows.

    Left alone, a layer's first call compiles the kernels for every M, which are about thirty.
    """
    choose = (
        partial(_mma_config, target)
        if target.runs_on
        else importlib.import_module("humming.tune").get_heuristics_config
    )
    gemm_type = _GROUPED if layer_config.num_experts else "dense"
    intervals = [[m - 1, m, choose(layer_config, m, gemm_type=gemm_type)] for m in sorted(set(rows))]
    options = {"tuning_config": json.dumps(intervals)}
    return options | {"compute_config": json.dumps({"gemm_type": gemm_type})} if layer_config.num_experts else options


def _mma_config(target: Target, layer_config: _LayerConfig, m: int, gemm_type: str) -> dict[str, object]:
    """What Humming would choose on the chip that this one stands in for."""
    tune = importlib.import_module("humming.tune")
    heuristics, kind = tune.heuristics_map[int(target.name.removeprefix("sm_"))], tune.GemmType(gemm_type)
    config = heuristics.get_config(layer_config=layer_config, shape_m=m, gemm_type=kind) | {"mma_type": "mma"}
    if gemm_type == "dense" and config.get("raster_group_m") is None:
        config["raster_group_m"] = tune.raster_group_m_for_config(layer_config, config["block_shape"], 1)
    return config  # type: ignore[no-any-return]
