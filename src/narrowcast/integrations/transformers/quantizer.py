"""What transformers calls while it loads and saves a model with packed weights."""

import copy
import re
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers.core_model_loading import Chunk, WeightConverter, WeightRenaming
from transformers.quantizers.base import HfQuantizer
from transformers.utils.logging import is_progress_bar_enabled

from narrowcast.checkpoints.contents import Contents
from narrowcast.errors import ArgumentError
from narrowcast.integrations import placement
from narrowcast.integrations.attaching import is_packed, needs_quantizer
from narrowcast.integrations.checkpoint import Checkpoint, read_files
from narrowcast.integrations.config import QuantizationConfig, Request
from narrowcast.integrations.delivery import Delivery
from narrowcast.integrations.skeleton import meta_model
from narrowcast.integrations.transformers import fitting, saving, ties
from narrowcast.integrations.transformers.tensor_names import FromFiles, Withheld
from narrowcast.tensor import check_plain_dtype
from narrowcast.weights.dequantize_model import dequantize_model

MARK = "narrowcast"  # what the tensors that we read ourselves are renamed to


class Quantizer(HfQuantizer):
    """transformers builds the model, places it and loads its dense tensors. A `Delivery` fills in the others."""

    quantization_config: Any
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: Any = None, **_: Any) -> None:
        # For a "pre-quantized" model, transformers would leave the dense tensors in the dtype of the file.
        config: Any = quantization_config or QuantizationConfig()
        super().__init__(config, pre_quantized=False)
        self._loading: _Loading | None = None

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        dtype = torch.bfloat16 if dtype.itemsize == 1 else dtype  # guessed from the first tensor in a file
        check_plain_dtype("dtype", dtype)
        return dtype

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._loading = _Loading(model, self.quantization_config, options["checkpoint_files"], options["device_map"])

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        if self._loading is None:  # an adapter is being loaded
            return weight_conversions
        self._loading.plan(weight_conversions)
        return [_Mark(self._loading), _Deliver(self._loading), *weight_conversions]

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return (self._loading and self._loading.delivery.bytes_a_value(param_name)) or param.element_size()

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if self._loading is not None:  # so this is the map that "auto" has come to
            self._loading.place(device_map)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        assert self._loading is not None
        loading, self._loading = self._loading, None
        if isinstance(self.quantization_config, Request):
            self.quantization_config = QuantizationConfig()
        for module in model.modules():  # a few models take another path for this, which rounds differently
            vars(getattr(module, "config", module)).pop("_is_quantized", None)
        loading.complete()

    def follow(self, model: Any) -> None:
        """After the model's weights have changed."""
        ties.drop_broken(model)
        if not is_packed(model):
            for name in ("is_quantized", "quantization_method"):
                vars(model).pop(name, None)
            vars(model.config).pop("quantization_config", None)
        if not needs_quantizer(model):
            del model.hf_quantizer
            if isinstance(conversions := getattr(model, "_weight_conversions", None), Withheld):
                model._weight_conversions = conversions.withheld

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        return dequantize_model(model)

    def is_serializable(self, *_: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}  # only the adapter is saved
        with placement.at_hand(model):
            tensors, settings, metadata = saving.flattened(model)
            changes = saving.config_changes(model)
        shared, own = model.config, copy.copy(model.config)  # other models may have been built from the same object
        if changes and "text_config" in vars(own):
            own.text_config = copy.copy(own.text_config)
            vars(own.text_config).update(changes)
        vars(own).update(changes | ({"quantization_config": settings} if settings else {}))
        for module in model.modules():
            if vars(module).get("config") is shared:
                module.config = own
        if not isinstance(conversions := getattr(model, "_weight_conversions", None), Withheld):
            model._weight_conversions = Withheld(conversions)
        return tensors, metadata


class _Loading:
    """One call of from_pretrained."""

    delivery: Delivery

    def __init__(self, model: Any, config: QuantizationConfig, files: list[str] | None, device_map: Any) -> None:
        self._model, self._config, self._device_map = model, config, device_map
        self._request = config if isinstance(config, Request) else None
        if self._request is None and not files:
            raise ArgumentError("narrowcast loads from a checkpoint's files; for a state dict, use quantize_model")
        self._files: list[Any] = self._request.files if self._request else files  # type: ignore[assignment]
        self.is_delivered = False

    def plan(self, conversions: list[Any]) -> None:
        model, request = self._model, self._request
        contents = request.contents if request else read_files(self._files)
        names = FromFiles(model, conversions)
        carried = self._fit(names, contents)
        if carried.tensors:
            vars(model)["carried_tensors"] = carried
        self.delivery = Delivery(Checkpoint(names, contents, self._files), self._config, model.all_tied_weights_keys)
        for pattern, dtype in model._get_dtype_plan(model.config.dtype).items():
            self.delivery.dtypes |= {key: dtype for key in self.delivery.sources if re.search(pattern, key)}
        # transformers would compare these, or tie over a weight of ours.
        self._ties = {key: to for key, to in model.all_tied_weights_keys.items() if key in self.delivery.sources}
        if request and request.device is not None:
            self.delivery.place({"": request.device})
        elif isinstance(self._device_map, dict):
            self.place(self._device_map)

    def _fit(self, names: FromFiles, contents: Contents) -> Contents:
        """A file is checked against its own architecture, since the caller may want another head on it."""
        written_by = contents.config.get("architectures")
        is_same = not written_by or type(self._model).__name__ in written_by or self._model.is_remote_code()
        if is_same or self._request:
            return fitting.fit(self._model, contents, names)
        carried = fitting.fit(meta_model(Path(self._files[0]).parent, contents), contents)
        for name in [name for name in carried.tensors if names.rename(name)[0] in names.state]:
            contents.tensors[name] = carried.tensors.pop(name)
        return carried

    def place(self, places: placement.Places) -> None:
        if self._request and not self._request.has_offload_folder:
            # Weights on the CPU are mapped from the checkpoint, so they are on disk already.
            places |= {name: "cpu" for name, place in places.items() if place == "disk"}
        self.delivery.place(places)
        self._device_map = places

    def deliver(self) -> None:
        progress = self._request.progress if self._request else None
        self.delivery.deliver(progress or (None if is_progress_bar_enabled() else lambda done, total: None))
        for key in self._ties:
            del self._model.all_tied_weights_keys[key]
        if is_packed(self._model):  # the hub's kernels would read packed weights as dense ones
            self._model.set_use_kernels = lambda *args, **kwargs: None
        self.is_delivered = True

    def complete(self) -> None:
        model = self._model
        vars(model).pop("set_use_kernels", None)
        model.all_tied_weights_keys |= self._ties
        if self._request and isinstance(self._device_map, dict):
            model.hf_device_map = self._device_map
        self.delivery.complete(self._request.device if self._request else None)


class _Mark(WeightRenaming):
    """Gives one name to all the tensors that transformers is not to load."""

    def __init__(self, loading: _Loading) -> None:
        super().__init__(MARK, MARK)
        self._loading = loading

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        is_left = self._loading.is_delivered or source_key in self._loading.delivery.left
        return (source_key, None) if is_left else (MARK, MARK)


class _Deliver(WeightConverter):
    """Takes the marked tensors. Its turn comes when the device map is settled and before any offloading."""

    def __init__(self, loading: _Loading) -> None:
        super().__init__(MARK, MARK, [Chunk()])  # it must have an operation, which is never run
        self._loading = loading

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        is_marked = source_key.rpartition(".")[2] == MARK
        return (next(iter(self._loading.delivery.sources)), MARK) if is_marked else (source_key, None)

    def add_tensor(self, *args: Any) -> None:
        pass

    def convert(self, *args: Any, loading_info: Any = None, **kwargs: Any) -> dict[str, Tensor]:
        self._loading.deliver()
        loading_info.missing_keys -= self._loading.delivery.sources.keys()
        return {}
