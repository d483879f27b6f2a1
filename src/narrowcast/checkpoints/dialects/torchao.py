"""torchao's safetensors: a weight's parts are `_weight_qdata` and its like, and the header describes each weight."""

import json
import re
from typing import Any

import torch
from torch import Tensor

from narrowcast.checkpoints import reading, stacks
from narrowcast.checkpoints.contents import Contents, Settings
from narrowcast.checkpoints.dialect import Dialect
from narrowcast.checkpoints.files import parse_json
from narrowcast.checkpoints.reading import table
from narrowcast.errors import CheckpointError
from narrowcast.formats import packing
from narrowcast.formats.catalog import FORMATS, ceil_div
from narrowcast.formats.swizzle import unswizzle_scales

_LIST = "tensor_names"
_CODES = re.compile(r"(.*)\._(\w+)_qdata")
_INTEGER_CONFIG = re.compile(r'"_type": "(\w*Int(?:\d|x)\w*Config)"', re.IGNORECASE)
_FP8 = {f"float8_{name}": f"fp8_{name.removesuffix('fn')}" for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")}
_MX = {
    "float8_e4m3fn": "mxfp8",
    "float8_e5m2": "mxfp8_e5m2",
    "fp6_e2m3": "mxfp6_e2m3",
    "fp6_e3m2": "mxfp6_e3m2",
    "float4_e2m1fn_x2": "mxfp4",
}
_KNOWN = (
    *("block_size", "elem_dtype", "is_swizzled_scales", "act_quant_kwargs", "dtype", "orig_dtype"),
    *("mm_config", "kernel_preference", "use_triton_kernel"),
)
_KNOWN_OF_INPUTS = (
    *_KNOWN,
    "float8_dtype",
    "granularity",
    "scaling_mode",
    "hp_value_ub",
    "use_dynamic_per_tensor_scale",
)


def recognises(contents: Contents) -> bool:
    return _LIST in contents.metadata and any(map(_CODES.fullmatch, contents.tensors))


def integer_scheme(settings: Settings) -> str | None:
    found = _INTEGER_CONFIG.search(json.dumps(settings, default=str))
    return found[1] if found else None


def read(_: Settings, contents: Contents) -> None:
    tensors, metadata = contents.tensors, contents.metadata
    stems = {f"{m[1]}.{m[2]}": m[0].removesuffix("qdata") for m in map(_CODES.fullmatch, tensors) if m}
    for name, stem in stems.items():
        if name in tensors:
            raise CheckpointError(f"{name} is there both quantized and unquantized")
        tensors[name], tensors[f"{name}_scale"] = tensors.pop(f"{stem}qdata"), reading.take(tensors, f"{stem}scale")
    stacks.untranspose(tensors, "_scale")
    in_use: Settings = {}
    for name, stem in stems.items():
        if name not in metadata:
            raise CheckpointError(f"the file's header does not describe {stem}qdata, as torchao's do")
        described = parse_json(metadata[name].encode(), f"the header's entry for {name}")
        own = table(described.get("_data"), name)
        inputs = table(_data(own.get("act_quant_kwargs")) or {}, name)
        in_use |= {key: value for key, value in (own | inputs).items() if value}
        format = _format(described.get("_type"), own, tensors, name)
        if FORMATS[format].scale_type != "float32":
            _make_canonical(tensors, name, format, bool(own.get("is_swizzled_scales")))
        global_name, input_scale = f"{stem}per_tensor_scale", f"{stem}act_per_tensor_scale"
        if format == "nvfp4" and "per_tensor_scale" not in reading.listed(described.get("_tensor_data_names")):
            tensors.setdefault(global_name, torch.ones((), device=tensors[name].device))
        tensors[name] = reading.take_weight(tensors, format, name, f"{name}_scale", global_name)
        if inputs:
            is_static = format == "nvfp4" and not inputs.get("use_dynamic_per_tensor_scale")
            if is_static and "act_per_tensor_scale" not in reading.listed(described.get("_tensor_data_names")):
                tensors.setdefault(input_scale, torch.ones(()))
            reading.take_recipe(contents, name, _input_format(format, inputs, name), input_scale if is_static else None)
            reading.set_bound(contents, name, inputs.get("hp_value_ub"))
    unused = [f"{stem}act_per_tensor_scale" for stem in stems.values()]
    reading.drop(tensors, unused, "the header gives those layers no static scale")
    reading.check_settings(in_use, _KNOWN_OF_INPUTS)
    contents.metadata = {key: value for key, value in metadata.items() if key != _LIST and '"_type"' not in value}


def _data(value: Any) -> Any:
    """An object is stored as its `_type` and its `_data`."""
    return value.get("_data") if isinstance(value, dict) else value


def _format(kind: object, own: Settings, tensors: dict[str, Tensor], name: str) -> str:
    block, codes, format = own.get("block_size"), tensors[name], None
    if kind == "NVFP4Tensor" and block == 16:
        format = "nvfp4"
    elif kind == "MXTensor" and block == 32:
        format = _MX.get(str(_data(own.get("elem_dtype"))))
    elif kind == "Float8Tensor" and codes.ndim >= 2 and (stem := _FP8.get(str(codes.dtype).removeprefix("torch."))):
        format = _fp8_format(stem, reading.listed(block)[-2:], tuple(codes.shape), tensors[f"{name}_scale"].shape)
    if format is None:
        raise CheckpointError(
            f"{name} is torchao's {kind!s:.40} of {codes.dtype} in blocks of {block!r:.40}; only FP8 by tensor, row, "
            "1x128 or 128x128, MX and NVFP4 are read"
        )
    return format


def _fp8_format(stem: str, block: list[object], shape: tuple[int, ...], grid: torch.Size) -> str | None:
    """A stack's `block` may be transposed. The exact `grid` tells rows from columns, even in a square weight."""
    rows, cols = shape[-2:]
    for reach, size in {"tensor": [rows, cols], "row": [1, cols], "1x128": [1, 128], "128x128": [128, 128]}.items():
        fits = grid[-2:].numel() == 1 if reach == "tensor" else grid == FORMATS[f"{stem}:{reach}"].scales_shape(shape)
        if fits and block in (size, size[::-1]):
            return f"{stem}:{reach}"
    return None


def _make_canonical(tensors: dict[str, Tensor], name: str, format_name: str, is_swizzled: bool) -> None:
    format, codes, scales = FORMATS[format_name], tensors[name], tensors[f"{name}_scale"]
    if codes.ndim < 2 or scales.dtype.itemsize != 1:
        return  # for take_weight to report
    if format.element.bits == 6 and codes.dtype == torch.uint8:  # one code a byte
        tensors[name] = packing.pack(codes, 6)
    if is_swizzled:
        *batch, rows, cols = format.scales_shape((*codes.shape[:-1], codes.shape[-1] * (8 // format.element.bits)))
        expected = (*batch, 32 * ceil_div(rows, 128), 16 * ceil_div(cols, 4))
        if scales.shape != expected:
            raise CheckpointError(f"the swizzled scales of {name} need shape {expected}, not {tuple(scales.shape)}")
        tensors[f"{name}_scale"] = unswizzle_scales(scales.flatten(-2), rows, cols)


def _input_format(weights: str, inputs: Settings, name: str) -> str:
    format: str | None = weights
    if weights.startswith("mx"):
        format = _MX.get(str(_data(inputs.get("elem_dtype"))))
    elif weights.startswith("fp8"):
        kind = table(inputs.get("granularity"), f"the input of {name}").get("_type")
        reach = {"PerTensor": "tensor", "PerRow": "row", "PerBlock": "1x128"}.get(str(kind))
        format = f"{_FP8.get(str(_data(inputs.get('float8_dtype'))))}:{reach}"
    if format is None or format not in FORMATS:
        raise CheckpointError(f"the header gives the input of {name} a format that is not read: {inputs!r:.200}")
    return format


DIALECT = Dialect(name="torchao", methods=("torchao",), recognises=recognises, integer_scheme=integer_scheme, read=read)
