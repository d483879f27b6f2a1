"""narrowcast.load"""

import os
from collections.abc import Iterable
from typing import Any

import torch

from narrowcast import extras
from narrowcast.checkpoints import dialects, files
from narrowcast.checkpoints.contents import Contents
from narrowcast.errors import ArgumentError, CheckpointError
from narrowcast.formats.catalog import PLAIN_FORMATS
from narrowcast.integrations import adapters
from narrowcast.integrations.config import LoadConfig, QuantizationConfig
from narrowcast.integrations.placement import DeviceMap
from narrowcast.targets import usable_device
from narrowcast.tensor import check_plain_dtype
from narrowcast.weights.finishing import drop_quantized_marks
from narrowcast.weights.planning import DEFAULT_SKIP, Formats
from narrowcast.weights.progress import Progress

_HUB_OPTIONS = ("revision", "subfolder", "token", "cache_dir", "local_files_only", "force_download")


def load(
    path_or_hub_id: str | os.PathLike[str],
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    activations: str | None = "auto",
    *,
    format: str | None = None,
    formats: Formats | None = None,
    skip: Iterable[str] | None = DEFAULT_SKIP,
    scale_rule: str | None = None,
    fuse: bool = False,
    compute: str | None = None,
    adapter: adapters.Adapters = None,
    device_map: DeviceMap | None = None,
    max_memory: dict[int | str, int | str] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Any:
    """Load a checkpoint as the transformers or diffusers model that it names. Quantized weights stay packed.

    `device` defaults to the current GPU, or else the CPU; `dtype` to the checkpoint's. `activations` is None
    (weights only), "checkpoint" (as calibrated, on any chip) or "auto" (as calibrated where that is native,
    else weights only). With `format` or `formats`, dense weights are quantized one at a time as they are read;
    these, `skip`, `scale_rule`, `fuse`, `compute` and a format as `activations` are as in `quantize_model`.
    `progress` gets the weights done and their total. Other keywords are those of `from_pretrained`, such as
    `revision`, `subfolder` and `attn_implementation`. A checkpoint's own code is never run.

    `adapter` is a PEFT adapter's folder or hub id, or several by name; `path_or_hub_id` may itself be one.
    The result is then a PeftModel.
    """
    config = QuantizationConfig(
        format, activations, skip, formats=formats, scale_rule=scale_rule, fuse=fuse, compute=compute
    )
    if (given := options.pop("quantization_config", None)) is not None:
        if not isinstance(given, QuantizationConfig) or config != QuantizationConfig():
            raise ArgumentError("give either narrowcast's QuantizationConfig or its arguments, such as format")
        config = given
    dtype = _dtype_named(dtype or options.pop("torch_dtype", None))
    if device is not None and device_map is not None:
        raise ArgumentError("give device or device_map, not both")
    if max_memory is not None and device_map is None:
        raise ArgumentError('max_memory needs a device_map, such as "auto"')
    if device_map is not None:
        extras.require("accelerate", "accelerate")
    place = usable_device(device) if device_map is None else None
    options.pop("trust_remote_code", None)
    wants_report = options.pop("output_loading_info", False)

    hub_options = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    name, folder, adapter_folders = adapters.locate(path_or_hub_id, adapter, **hub_options)
    if (folder / files.PIPELINE).exists():
        raise CheckpointError(
            f"{path_or_hub_id} is a diffusers pipeline; give subfolder='transformer' for its main model, "
            "or open it all with DiffusionPipeline.from_pretrained after narrowcast.register()"
        )
    contents = dialects.read(folder, variant=options.get("variant"))
    may_offload = options.get("offload_folder") is not None
    request = LoadConfig(**vars(config), contents=contents, device=place, may_offload=may_offload, progress=progress)
    options |= {"dtype": dtype or _own_dtype(contents), "device_map": device_map, "max_memory": max_memory}
    if "_class_name" in contents.config:
        extras.require("diffusers", "diffusers")
        from narrowcast.integrations.diffusers.hf_quantizer import open_model
    else:
        extras.require("transformers", "transformers")
        from narrowcast.integrations.transformers.opening import open_model
    model, report = open_model(folder, name, contents, request, options)
    drop_quantized_marks(model)
    model = adapters.attach(model, adapter_folders)
    return (model, report) if wants_report else model


def _dtype_named(dtype: torch.dtype | str | None) -> torch.dtype | None:
    """As in transformers, it may be a name, or "auto" for the checkpoint's."""
    if dtype in (None, "auto"):
        return None
    named: torch.dtype = vars(torch).get(str(dtype), dtype)
    check_plain_dtype("dtype", named)
    return named


def _own_dtype(contents: Contents) -> torch.dtype:
    named = (vars(torch).get(str(contents.config.get(key))) for key in ("dtype", "torch_dtype"))
    packed = contents.packed
    plain = (tensor.dtype for name, tensor in contents.tensors.items() if name not in packed)
    return next((dtype for dtype in (*named, *plain) if dtype in PLAIN_FORMATS), torch.float32)
