"""What transformers calls while it loads and saves a model with packed weights."""

import copy
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import cast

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
from narrowcast.integrations.loader import Loader
from narrowcast.integrations.skeleton import meta_model
from narrowcast.integrations.transformers import saving, ties
from narrowcast.integrations.transformers.tensor_names import FromFiles, Withheld
from narrowcast.tensor import check_plain_dtype
from narrowcast.weights.dequantize_model import dequantize_model
from narrowcast.weights.finishing import is_packed


@functools.cache
def introduce() -> None:
    """transformers' registry refuses a name that is taken, as the dialects' are. So we also stand before its choice."""
    auto.register_quantizer(Method.NARROWCAST.value)(NarrowcastHfQuantizer)
    choose = vars(modeling_utils)["get_hf_quantizer"]

    @functools.wraps(choose)
    def choose_ours_first(
        config: PreTrainedConfig, quantization_config: object, *args: object, **kwargs: object
    ) -> object:
        holders = [config, config.get_text_config(decoder=True)]
        settings = next(filter(None, (getattr(each, "quantization_config", None) for each in holders)), None)
        if settings is None and registry.is_registered and config.name_or_path:
            settings = dialects.read_config(Path(config.name_or_path))[1]  # older ModelOpt's are in a file of their own
        is_ours = registry.are_ours(settings) or (registry.is_registered and misreading.is_marked(vars(config)))
        if quantization_config is None and isinstance(settings, QuantizationConfig):
            quantization_config = settings
        elif quantization_config is None and is_ours:
            quantization_config = QuantizationConfig()
        if isinstance(quantization_config, QuantizationConfig):
            for holder in holders:  # the quantizer reads them from the files
                vars(holder).pop("quantization_config", None)
                misreading.unmark(vars(holder))
        return choose(config, quantization_config, *args, **kwargs)

    vars(modeling_utils)["get_hf_quantizer"] = choose_ours_first


class NarrowcastHfQuantizer(HfQuantizer):
    """transformers builds the model, places it and loads its dense tensors. A `Loader` fills in the others."""

    is_trainable = is_compileable = True
    _loader: "_Loader | None" = None
    _plan: "Callable[[list[WeightTransform]], _Loader] | None" = None

    def __init__(self, quantization_config: QuantizationConfig | None = None, **_: object) -> None:
        self._given = quantization_config  # `load`'s holds the whole checkpoint, so the model must not keep it
        kept = quantization_config if type(quantization_config) is QuantizationConfig else QuantizationConfig()
        # For a "pre-quantized" model, transformers would leave the dense tensors in the dtype of the file.
        super().__init__(kept, pre_quantized=False)  # type: ignore[arg-type]

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        dtype = torch.bfloat16 if dtype.itemsize == 1 else dtype  # guessed from the first tensor in a file
        check_plain_dtype("dtype", dtype)
        return dtype

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, checkpoint_files: list[str] | None = None, device_map: object = None, **_: object
    ) -> None:
        files = [Path(each) for each in checkpoint_files or ()]
        self._plan = functools.partial(_Loader, model, LoadConfig(**vars(vars(self).pop("_given"))), files, device_map)

    def update_weight_conversions(self, weight_conversions: list[WeightTransform], *_: object) -> list[WeightTransform]:
        if self._plan is not None:  # or else an adapter is being loaded
            self._loader, self._plan = self._plan(weight_conversions), None
        return weight_conversions

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        loader = self._loader
        return (loader.empty(param_name) if loader and loader.format_of(param_name) else param).element_size()

    def validate_environment(self, *_: object, device_map: placement.Places | None = None, **__: object) -> None:
        if self._loader is not None and device_map is not None:  # so this is the map that "auto" has come to
            self._loader.place(device_map)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: object) -> None:
        for module in model.modules():  # a few models take another path for this, which rounds differently
            vars(getattr(module, "config", module)).pop("_is_quantized", None)
        vars(self).pop("_loader").finish()

    def follow_weights(self, model: PreTrainedModel) -> None:
        """After the model's weights have changed. If we are needed no more, `finish` has taken us from it."""
        ties.drop_broken(model)
        if not is_packed(model):
            vars(model.config).pop("quantization_config", None)
        conversions = getattr(model, "_weight_conversions", None)
        if isinstance(conversions, Withheld) and not hasattr(model, "hf_quantizer"):
            vars(model)["_weight_conversions"] = conversions.withheld

    def _dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        return dequantize_model(model)

    def is_serializable(self, *_: object) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}  # only the adapter is saved
        with placement.at_hand(model):
            saved = saving.ModelTensors(model)
            (tensors, settings, metadata), changes = saved.flattened(), saved.config_changes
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


class _Loader(Loader):
    """One call of from_pretrained."""

    _model: PreTrainedModel

    def __init__(
        self,
        model: PreTrainedModel,
        config: LoadConfig,
        files: list[Path],
        device_map: object,
        conversions: list[WeightTransform],
    ) -> None:
        if config.contents is None and not files:
            raise ArgumentError("narrowcast loads from a checkpoint's files; for a state dict, use quantize_model")
        contents = config.contents or dialects.read(files[0].parent, shards=files)
        classes = contents.config.get("architectures")
        is_as_written = config.contents or not classes or type(model).__name__ in classes or model.is_remote_code()
        written_for = None if is_as_written else meta_model(files[0].parent, contents)
        super().__init__(FromFiles(model, conversions), contents, config, written_for)
        for pattern, dtype in model._get_dtype_plan(cast(torch.dtype, model.config.dtype)).items():
            self.dtypes |= {key: dtype for key in self.sources if re.search(pattern, key)}
        self._ties = {key: to for key, to in self._names.ties.items() if key in self.sources}
        if isinstance(device_map, dict):
            self.place(device_map)
        self._hiding = model.register_state_dict_post_hook(functools.partial(_hide, list(self.sources)))
        # No hook of a quantizer lies between the loading of transformers' share and its filling of what is missing.
        vars(model)["mark_tied_weights_as_initialized"] = self._load

    def place(self, device_map: placement.Places) -> None:
        if not self._config.may_offload:  # what is on the CPU is mapped from the checkpoint, so it is on disk already
            device_map |= {name: "cpu" for name, place in device_map.items() if place == "disk"}
        if self._config.contents:
            vars(self._model)["hf_device_map"] = device_map
        super().place(device_map)

    def _load(self, loading_info: LoadStateDictInfo) -> None:
        model = self._model
        del model.mark_tied_weights_as_initialized
        self._hiding.remove()
        self.load(is_quiet=not is_progress_bar_enabled())
        loading_info.unexpected_keys &= {self._names.rename(name)[0] for name in self.left}
        for key in self._ties:  # transformers would compare these, or tie over a weight of ours
            del model.all_tied_weights_keys[key]
        if is_packed(model):  # the hub's kernels would read packed weights as dense ones
            vars(model)["set_use_kernels"] = lambda *args, **kwargs: None
        model.mark_tied_weights_as_initialized(loading_info)

    def finish(self, device: torch.device | None = None) -> None:
        vars(self._model).pop("set_use_kernels", None)
        self._model.all_tied_weights_keys |= self._ties
        super().finish(device)


def _hide(keys: list[str], model: PreTrainedModel, state: dict[str, Tensor], *_: object) -> None:
    """transformers reads a file's tensor only if it finds its key in the state dict."""
    for key in keys:
        del state[key]
