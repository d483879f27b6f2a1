"""What smoothing did to a model, so that adapters still fit it.

Smoothing rescales the channels between two modules, so an adapter for the original would meet other inputs. The factors
are therefore kept, and saved in a checkpoint's metadata. An adapter's *file* is always for the original model: it is
rescaled as it is loaded, and back as it is saved. In memory it is a plain LoRA of the smoothed layer.
"""

import base64
import re
import zlib
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from narrowcast.errors import CheckpointError, UnsupportedError
from narrowcast.models.linear import input_dim
from narrowcast.tensor import QTensor

FACTOR_DTYPE = torch.bfloat16  # smoothing rounds its factors to this, so the record is exact
_METADATA_KEY = "narrowcast.smoothing"
_MOST_BYTES = 2**29
_WRAPPED = ("base_layer", "original_module")  # where PEFT's wrappers keep the module
# An adapter's tensors by their names inside its wrapper.
_READS_INPUTS = re.compile(r"lora_A\.[^.]+\.weight|lora_start_down\.[^.]+")
_WRITES_OUTPUTS = re.compile(r"lora_B\.[^.]+\.(weight|bias)|lora_start_up\.[^.]+|base_layer\.bias")
_REPLACES = re.compile(r"modules_to_save\.[^.]+\.(weight|bias)")
_MAGNITUDE = re.compile(r"lora_magnitude_vector\.([^.]+)\.weight")
_FITS_AS_IT_IS = re.compile(r"(base_layer|original_module|ia3_l)\..+")


def record_smoothing(module: nn.Module, inputs: Tensor | None, outputs: Tensor | None) -> None:
    """Its inputs now come divided by `inputs`, and its last outputs are divided by `outputs`."""
    record = dict(_record_of(module))
    for side, factors in (("inputs", inputs), ("outputs", outputs)):
        if factors is not None:
            record[side] = (factors.cpu() * record.get(side, 1)).to(FACTOR_DTYPE)
    vars(module)["smoothing"] = record


def is_smoothed(model: nn.Module) -> bool:
    return any(map(_record_of, model.modules()))


def smoothing_metadata(model: nn.Module) -> dict[str, str]:
    """For the header of a safetensors file, where other loaders pass over it."""
    records = {name.replace("._orig_mod", ""): _record_of(each) for name, each in model.named_modules()}
    tensors = {f"{name}.{side}": each.clone() for name, record in records.items() for side, each in record.items()}
    return {_METADATA_KEY: base64.b64encode(zlib.compress(safetensors.torch.save(tensors))).decode()} if tensors else {}


def attach_smoothing(model: nn.Module, metadata: Mapping[str, str]) -> None:
    """Give a model the record in its checkpoint's metadata. It may have been saved with a head, and loaded without."""
    if _METADATA_KEY not in metadata:
        return
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(metadata[_METADATA_KEY]), _MOST_BYTES)
        tensors = safetensors.torch.load(data)
    except (ValueError, zlib.error, safetensors.SafetensorError) as error:
        raise CheckpointError(f"the checkpoint's {_METADATA_KEY} metadata is damaged: {error}") from error
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    modules = {name.removeprefix(prefix): each for name, each in model.named_modules()}
    for module in modules.values():
        vars(module).pop("smoothing", None)
    for key, factors in tensors.items():
        name, _, side = key.removeprefix(prefix).rpartition(".")
        if name in modules:
            vars(modules[name]).setdefault("smoothing", {})[side] = factors


def fit_adapters_of(parent: nn.Module) -> None:
    """Adapters replace a module in its parent, so that is where their tensors can be met."""
    if any(map(_record_of, parent.children())) and adapters_to_original not in parent._state_dict_hooks.values():
        parent.register_load_state_dict_pre_hook(adapters_to_smoothed)
        parent.register_state_dict_post_hook(adapters_to_original)


def adapters_to_smoothed(parent: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name, child in parent.named_children():
        own = f"{prefix}{name}."
        unfit = _rescale(child, state, own, 1)
        is_lone_bias = f"{own}bias" in state and f"{own}weight" not in state and any(".lora_" in key for key in state)
        if is_lone_bias and "outputs" in _record_of(child):
            unfit.append(f"{own}bias")
        if unfit:
            raise UnsupportedError(
                f"{unfit[0]} cannot be fitted to a smoothed layer, as LoRA, DoRA and IA3 can; merge the adapter into "
                "the dense model before calibrating, or calibrate with smooth=False"
            )


def adapters_to_original(parent: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name, child in parent.named_children():
        _rescale(child, state, f"{prefix}{name}.", -1)


def _record_of(module: nn.Module) -> dict[str, Tensor]:
    record = vars(module).get("smoothing")
    return record if isinstance(record, dict) else {}


@torch.no_grad()
def _rescale(wrapper: nn.Module, state: dict[str, Tensor], prefix: str, power: int) -> list[str]:
    """With a `power` of 1 towards the smoothed layer, and with -1 back. Returns the keys of unknown tensors."""
    layer: Any = next(filter(None, map(wrapper._modules.get, _WRAPPED)), None)
    if layer is None or not (record := _record_of(layer)):
        return []
    given = {key.removeprefix(prefix): each for key, each in state.items() if key.startswith(prefix)}
    rows, columns = (layer.weight.movedim(dim, -1).shape) if (dim := input_dim(layer)) else (len(layer.weight), 1)
    inputs = record.get("inputs", torch.ones(columns)).float() ** power
    outputs = record.get("outputs", torch.ones(0)).float()
    outputs = torch.cat([torch.ones(rows - len(outputs)), outputs]) ** -power
    unknown = []
    for name, tensor in given.items():
        by_row = outputs if tensor.ndim == 1 else outputs.unsqueeze(1)
        if _READS_INPUTS.fullmatch(name):
            factors = inputs
        elif _WRITES_OUTPUTS.fullmatch(name) or (_REPLACES.fullmatch(name) and tensor.ndim == 1):
            factors = by_row
        elif found := _MAGNITUDE.fullmatch(name):
            factors = _magnitude_factors(wrapper, given, found[1], inputs, outputs, power)
        else:
            unknown += [] if _FITS_AS_IT_IS.fullmatch(name) else [prefix + name]
            continue
        state[prefix + name] = _times(tensor, factors)
    return unknown


def _magnitude_factors(
    wrapper: Any, given: dict[str, Tensor], adapter: str, inputs: Tensor, outputs: Tensor, power: int
) -> Tensor:
    """DoRA divides each row by its length and multiplies it by a magnitude. That ratio must stay."""
    layer = wrapper.base_layer
    weight = layer.weight.dequantize(torch.float32) if isinstance(layer.weight, QTensor) else layer.weight.float()
    weight = weight.movedim(input_dim(layer) or -1, -1)
    down, up = (given[f"lora_{factor}.{adapter}.weight"].to(weight) for factor in "AB")
    factors = outputs.unsqueeze(1).to(weight) * inputs.to(weight)
    before = (weight / factors if power == 1 else weight) + wrapper.scaling[adapter] * up @ down
    ratios: Tensor = (before * factors).norm(dim=1) / before.norm(dim=1)
    return ratios.nan_to_num(1.0)


def _times(tensor: Any, factors: Tensor) -> Tensor:
    factors = factors.to(tensor.device)
    if hasattr(tensor, "placements"):  # FSDP's shard
        factors = type(tensor).from_local(factors, tensor.device_mesh)
    product: Tensor = (tensor * factors).to(tensor.dtype)
    return product
