"""Each library's linear layer, made from the same dense weight."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.bench.timing import copies_for
from narrowcast.ops.linear import linear
from narrowcast.ops.prepare import prepare
from narrowcast.ops.quantize import quantize

OURS, HUMMING = "narrowcast", "Humming"

_HUMMING_CONFIGS: dict[str, dict[str, Any]] = {
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "mxfp8": {"dtype": "float8e4m3", "group_size": 32, "scale_dtype": "float8e8m0"},
}


class Contender(NamedTuple):
    layers: list[Callable[[Tensor], Tensor]]  # copies, each with its own weights
    weight: Tensor  # the values that they stand for
    tolerance: float  # on the relative L2 error


def dense_name(device: torch.device) -> str:
    return "F.linear" if device.type != "cuda" else "hipBLAS" if torch.version.hip else "cuBLAS"


def contenders(dense: Tensor, format: str) -> dict[str, Contender]:
    q = quantize(dense, format)
    values, prepared = q.dequantize(torch.float32), prepare(q)
    on_gpu = dense.is_cuda
    copies, dense_copies = (copies_for(q.nbytes), copies_for(dense.nbytes)) if on_gpu else (1, 1)
    found = {
        OURS: Contender([partial(linear, w=prepared.clone()) for _ in range(copies)], values, 3e-3),  # type: ignore[arg-type]
        # cuBLAS may add split sums in bf16.
        dense_name(dense.device): Contender(
            [partial(F.linear, weight=dense.clone()) for _ in range(dense_copies)], dense, 1e-2
        ),
    }
    takes_shape = dense.shape[0] % 256 == 0 and dense.shape[1] % 128 == 0
    if (
        on_gpu
        and not torch.version.hip
        and format in _HUMMING_CONFIGS
        and takes_shape
        and importlib.util.find_spec("humming")
    ):
        tensors = {"weight": q.codes.view(torch.int32), "weight_scale": q.scales}
        if q.global_scale is not None:
            tensors["weight_scale_2"] = q.global_scale.reshape(1)
        found[HUMMING] = Contender([humming_layer(dense, format, tensors) for _ in range(copies)], values, 1e-2)
    return found


def humming_layer(dense: Tensor, format: str, tensors: dict[str, Tensor]) -> Any:
    layer_class = importlib.import_module("humming.layer").HummingLayer
    with torch.device(dense.device):
        layer = layer_class(*dense.shape, dict(_HUMMING_CONFIGS[format]), torch_dtype=dense.dtype)
    layer.load_from_tensors(tensors)
    layer.transform()
    return layer
