"""What transformers calls while it loads and saves a model with packed weights."""

import copy
import functools
import re
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, modeling_utils
from transformers.core_model_loading import WeightTransform
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.utils.loading_report import LoadStateDictInfo
from transformers.utils.logging import is_progress_bar_enabled

from narrowcast.checkpoints import dialects, misreading
from narrowcast.errors import ArgumentError
from narrowcast.integrations import config as registry
from narrowcast.integrations import placement
from narrowcast.integrations.config import LoadConfig, Method, QuantizationConfig
from narrowcast.integrations.loader import Loader, read_files
from narrowcast.integrations.skeleton import meta_model
from narrowcast.integrations.transformers import fitting, saving, ties
from narrowcast.integrations.transformers.tensor_names import FromFiles, Withheld
from narrowcast.tensor import check_plain_dtype
from narrowcast.weights.dequantize_model import dequantize_model
from narrowcast.weights.finishing import is_packed, needs_hf_quantizer
from narrowcast.weights.sources import unused_names


@functools.cache
def introduce() -> None:
    """transformers' registry refuses a name that is taken, as the dialects' are. So we also stand before its choice."""
    auto.register_quantizer(Method.NARROWCAST.value)(NarrowcastHfQuantizer)
    choose = vars(modeling_utils)["get_hf_quantizer"]

    @functools.wraps(choose)
    def choose_ours_first(config: PreTrainedConfig, quantization_config: object, *args: Any, **kwargs: Any) -> object:
        holders = [config, config.get_text_config(decoder=True)]
        settings = next(filter(None, (getattr(each, "quantization_config", None) for each in holders)), None)
        if settings is None and registry.is_registered and config.name_or_path:
            settings = dialects.read_config(Path(config.name_or_path))[1]  # older ModelOpt's are in a file of their own
        if quantization_config is None and isinstance(settings, QuantizationConfig):
            quantization_config = settings
        elif quantization_config is None and registry.are_ours(settings):
            quantization_config = QuantizationConfig()
        if isinstance(quantization_config, QuantizationConfig):
            for holder in holders:  # the quantizer reads them from the files
                vars(holder).pop("quantization_config", None)
                misreading.unmark(vars(holder))
        return choose(config, quantization_config, *args, **kwargs)

    vars(modeling_utils)["get_hf_quantizer"] = choose_ours_first


class NarrowcastHfQuantizer(HfQuantizer):
    """transformers builds the model, places it and loads its dense tensors. A `Loader` fills in the others."""

    quantization_config: QuantizationConfig  # type: ignore[assignment]
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: QuantizationConfig | None = None, **_: object) -> None:
        # For a "pre-quantized" model, transformers would leave the dense tensors in the dtype of the file.
        super().__init__(quantization_config or QuantizationConfig(), pre_quantized=False)  # type: ignore[arg-type]
        self._loading: _Loading | None = None

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        dtype = torch.bfloat16 if dtype.itemsize == 1 else dtype  # guessed from the first tensor in a file
        check_plain_dtype("dtype", dtype)
        return dtype

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **options: Any) -> None:
        self._loading = _Loading(model, self.quantization_config, options["checkpoint_files"], options["device_map"])

    def update_weight_conversions(self, weight_conversions: list[WeightTransform], *_: object) -> list[WeightTransform]:
        if self._loading is not None:  # or else an adapter is being loaded
            self._loading.plan(weight_conversions)
        return weight_conversions

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        return (self._loading and self._loading.loader.bytes_a_value(param_name)) or param.element_size()

    def validate_environment(self, *_: object, device_map: placement.Places | None = None, **__: object) -> None:
        if self._loading is not None and device_map is not None:  # so this is the map that "auto" has come to
            self._loading.place(device_map)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: object) -> None:
        assert self._loading is not None
        loading, self._loading = self._loading, None
        if isinstance(self.quantization_config, LoadConfig):
            self.quantization_config = QuantizationConfig()
        for module in model.modules():  # a few models take another path for this, which rounds differently
            vars(getattr(module, "config", module)).pop("_is_quantized", None)
        loading.finish()

    def follow_weights(self, model: PreTrainedModel) -> None:
        """After the model's weights have changed."""
        ties.drop_broken(model)
        if not is_packed(model):
            for name in ("is_quantized", "quantization_method"):
                vars(model).pop(name, None)
            vars(model.config).pop("quantization_config", None)
        if not needs_hf_quantizer(model):
            del model.hf_quantizer
            if isinstance(conversions := getattr(model, "_weight_conversions", None), Withheld):
                vars(model)["_weight_conversions"] = conversions.withheld

    def _dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        return dequantize_model(model)

    def is_serializable(self, *_: object) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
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
                vars(module)["config"] = own
        if not isinstance(conversions := getattr(model, "_weight_conversions", None), Withheld):
            vars(model)["_weight_conversions"] = Withheld(conversions)
        return tensors, metadata


class _Loading:
    """One call of from_pretrained."""

    loader: Loader

    def __init__(
        self, model: PreTrainedModel, config: QuantizationConfig, files: list[str] | None, device_map: object
    ) -> None:
        self._model, self._config, self._device_map = model, config, device_map
        self._request = config if isinstance(config, LoadConfig) else None
        if self._request is None and not files:
            raise ArgumentError("narrowcast loads from a checkpoint's files; for a state dict, use quantize_model")
        self._files = self._request.files if self._request else list(map(Path, files or ()))

    def plan(self, conversions: list[WeightTransform]) -> None:
        model, request, names = self._model, self._request, FromFiles(self._model, conversions)
        contents = request.contents if request else read_files(self._files)
        written_by = contents.config.get("architectures")
        if request or not written_by or type(model).__name__ in written_by or model.is_remote_code():
            sources = fitting.fit(names, contents)
            spare = unused_names(contents, sources)
        else:  # the file is checked against its own architecture, since the caller wants another head on it
            as_written = fitting.fit(FromFiles(meta_model(self._files[0].parent, contents)), contents)
            sources = names.sources(contents)
            spare = sorted(set(unused_names(contents, as_written)).intersection(unused_names(contents, sources)))
        fitting.carry(model, contents, spare)
        self.loader = loader = Loader(names, contents, sources, self._config, self._files)
        for pattern, dtype in model._get_dtype_plan(cast(torch.dtype, model.config.dtype)).items():
            loader.dtypes |= {key: dtype for key in loader.sources if re.search(pattern, key)}
        self._ties = {key: to for key, to in names.ties.items() if key in loader.sources}
        if request and request.device is not None:
            loader.place({"": request.device})
        elif isinstance(self._device_map, dict):
            self.place(self._device_map)
        self._left = {names.rename(name)[0] for name in loader.left}
        self._hiding = model.register_state_dict_post_hook(functools.partial(_hide, list(loader.sources)))
        # No hook of a quantizer lies between the loading of transformers' share and its filling of what is missing.
        vars(model)["mark_tied_weights_as_initialized"] = self._load

    def place(self, device_map: placement.Places) -> None:
        if self._request and not self._request.has_offload_folder:
            # Weights on the CPU are mapped from the checkpoint, so they are on disk already.
            device_map |= {name: "cpu" for name, place in device_map.items() if place == "disk"}
        self.loader.place(device_map)
        self._device_map = device_map

    def _load(self, loading_info: LoadStateDictInfo) -> None:
        model, progress = self._model, self._request.progress if self._request else None
        del model.mark_tied_weights_as_initialized
        self._hiding.remove()
        self.loader.load(progress or (None if is_progress_bar_enabled() else lambda done, total: None))
        loading_info.unexpected_keys &= self._left
        for key in self._ties:  # transformers would compare these, or tie over a weight of ours
            del model.all_tied_weights_keys[key]
        if is_packed(model):  # the hub's kernels would read packed weights as dense ones
            vars(model)["set_use_kernels"] = lambda *args, **kwargs: None
        model.mark_tied_weights_as_initialized(loading_info)

    def finish(self) -> None:
        model = self._model
        vars(model).pop("set_use_kernels", None)
        model.all_tied_weights_keys |= self._ties
        if self._request and isinstance(self._device_map, dict):
            vars(model)["hf_device_map"] = self._device_map
        self.loader.finish(self._request.device if self._request else None)


def _hide(keys: list[str], model: PreTrainedModel, state: dict[str, Tensor], *_: object) -> None:
    """transformers reads a file's tensor only if it finds its key in the state dict."""
    for key in keys:
        del state[key]
