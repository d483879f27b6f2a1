"""What diffusers calls while it loads and saves a model with packed weights."""

import functools
import weakref
from pathlib import Path
from typing import Any

import torch
from diffusers import ModelMixin
from diffusers.configuration_utils import FrozenDict
from diffusers.loaders.single_file_model import FromOriginalModelMixin
from diffusers.quantizers import DiffusersQuantizer, auto
from torch import Tensor

from narrowcast.checkpoints import dialects
from narrowcast.checkpoints.contents import Contents
from narrowcast.errors import ArgumentError
from narrowcast.integrations import config as registry
from narrowcast.integrations import placement
from narrowcast.integrations.config import LoadConfig, Method, QuantizationConfig
from narrowcast.integrations.diffusers import single_files
from narrowcast.integrations.loader import Loader
from narrowcast.integrations.skeleton import meta_model
from narrowcast.integrations.transformers import saving
from narrowcast.integrations.transformers.tensor_names import FromFiles
from narrowcast.weights.dequantize_model import dequantize_model
from narrowcast.weights.finishing import is_packed


@functools.cache
def introduce() -> None:
    """Make from_pretrained and from_single_file find our quantizer. diffusers has no registrar, only dictionaries."""
    auto.AUTO_QUANTIZER_MAPPING[Method.NARROWCAST.value] = NarrowcastDiffusersQuantizer
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[Method.NARROWCAST.value] = QuantizationConfig
    merge = auto.DiffusersAutoQuantizer.merge_quantization_configs
    open_file = FromOriginalModelMixin.from_single_file.__func__

    @functools.wraps(merge)
    def choose_ours_first(settings: object, given: object) -> object:
        if isinstance(given, QuantizationConfig):
            return given
        return QuantizationConfig() if given is None and registry.are_ours(settings) else merge(settings, given)

    @functools.wraps(open_file)
    def from_single_file(cls: type, pretrained_model_link_or_path_or_dict: object = None, **options: object) -> object:
        source, given = pretrained_model_link_or_path_or_dict, options.get("quantization_config")
        if isinstance(given, QuantizationConfig) or (given is None and registry.is_registered):
            source, options = single_files.arguments(source, options)
        return open_file(cls, source, **options)

    auto.DiffusersAutoQuantizer.merge_quantization_configs = staticmethod(choose_ours_first)
    FromOriginalModelMixin.from_single_file = classmethod(from_single_file)  # type: ignore[arg-type]


def open_model(
    folder: Path, name: str, contents: Contents, request: LoadConfig, options: dict[str, Any]
) -> tuple[ModelMixin, dict[str, object]]:
    """The diffusers side of narrowcast.load."""
    introduce()
    model_class: type[ModelMixin] = type(meta_model(folder, contents))
    options |= {"torch_dtype": options.pop("dtype"), "use_safetensors": True}
    model, report = model_class.from_pretrained(
        folder, quantization_config=request, output_loading_info=True, **options
    )
    model.register_to_config(_name_or_path=name)
    return model, report


class NarrowcastDiffusersQuantizer(DiffusersQuantizer):  # type: ignore[misc]
    """diffusers builds the model, places it and loads its dense tensors. A `Loader` fills in the others."""

    is_trainable = is_compileable = use_keep_in_fp32_modules = True
    _dtype: torch.dtype | None = None
    _loader: Loader | None = None
    _is_single_file = False

    def __init__(self, quantization_config: QuantizationConfig | None = None, **_: object) -> None:
        super().__init__(QuantizationConfig(), pre_quantized=False)
        self._given = quantization_config
        self._contents = quantization_config.contents if isinstance(quantization_config, LoadConfig) else None

    def update_torch_dtype(self, torch_dtype: torch.dtype | None) -> torch.dtype | None:
        self._dtype = torch_dtype
        return torch_dtype

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        files = [Path(each) for each in checkpoint_files]
        self._contents = self._contents or dialects.read(files[0].parent, shards=files)
        return list(self._contents.tensors)

    def maybe_update_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._loader is not None:  # one shard
            return {name: tensor for name, tensor in state_dict.items() if name in self._loader.left}
        if self._contents is None:
            self._contents = single_files.interpreted(state_dict)
            if self._contents.packed and not registry.is_registered:  # its header, with its settings, is lost by now
                raise ArgumentError("call narrowcast.register() before opening a quantized file")
        return single_files.without_factors(self._contents.tensors)

    def _process_model_before_weight_loading(self, model: ModelMixin, **options: Any) -> None:
        contents, request = self.__dict__.pop("_contents"), LoadConfig(**vars(self.__dict__.pop("_given")))
        if (single_file := options.get("state_dict")) is not None:
            contents, self._is_single_file = single_files.converted(model, contents, single_file), True
        self._loader = loader = Loader(FromFiles(model), contents, request)
        if self._dtype is not None:
            for key in loader.sources:
                is_kept = set(key.split(".")).intersection(options["keep_in_fp32_modules"])
                loader.dtypes[key] = torch.float32 if is_kept else self._dtype
        if single_file is not None:  # diffusers loads from this very dictionary
            single_file.clear()
            single_file.update({name: contents.tensors[name] for name in loader.left})
            loader.load()

    def update_missing_keys(self, model: ModelMixin, missing_keys: list[str], prefix: str) -> list[str]:
        """Static scales come with their weights, under another name."""
        return [key for key in missing_keys if not key.endswith("activation_scale")]

    def get_special_dtypes_update(self, model: ModelMixin, torch_dtype: torch.dtype) -> dict[str, torch.dtype]:
        """For the sizes in an automatic device map."""
        assert self._loader is not None
        return {key: torch.uint8 for key in self._loader.sources if self._loader.format_of(key)}

    def validate_environment(self, *_: object, device_map: placement.Places | None = None, **__: object) -> None:
        if self._loader is not None:  # so the device map is settled, and the dense tensors come next
            if device_map:
                self._loader.place(device_map)
            self._loader.load()

    def _process_model_after_weight_loading(self, model: ModelMixin, **_: object) -> None:
        loader: Loader = self.__dict__.pop("_loader")
        devices = (tensor.device for key, tensor in model.state_dict().items() if key in loader.left)
        _set_settings(model, None)
        model.hf_quantizer = self
        loader.finish(next(devices, None) if self._is_single_file else None)  # from_single_file does not tell us

    def follow_weights(self, model: ModelMixin) -> None:
        """After the model's weights have changed."""
        self._model = weakref.ref(model)  # with a cycle, `del model` would not free its memory
        if not is_packed(model):
            _set_settings(model, None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": self._model()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _model=weakref.ref(state["_model"]))

    def _dequantize(self, model: ModelMixin) -> ModelMixin:
        dequantize_model(model).hf_quantizer = self  # for the caller to delete
        return model

    @property
    def is_serializable(self) -> bool:
        """save_pretrained asks this first, and then writes the config before it asks for the tensors."""
        model = self._model()
        assert model is not None
        with placement.at_hand(model):
            tensors, settings, metadata = saving.ModelTensors(model).flattened()
        _set_settings(model, settings)
        self._saved = tensors, metadata
        return True

    def get_state_dict_and_metadata(
        self, state_dict: dict[str, Tensor], safe_serialization: bool = False
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        saved: tuple[dict[str, Tensor], dict[str, str]] = self.__dict__.pop("_saved")
        if not safe_serialization:
            raise ArgumentError("packed weights are saved only as safetensors; leave safe_serialization on")
        return saved


def _set_settings(model: ModelMixin, settings: dict[str, Any] | None) -> None:
    others = {key: value for key, value in model.config.items() if key != "quantization_config"}
    model._internal_dict = FrozenDict(others | ({"quantization_config": settings} if settings else {}))
