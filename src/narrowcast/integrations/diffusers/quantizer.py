"""What diffusers calls while it loads and saves a model with packed weights."""

import weakref
from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers import DiffusersQuantizer
from torch import Tensor

from narrowcast.checkpoints.contents import Contents
from narrowcast.errors import ArgumentError
from narrowcast.integrations import placement
from narrowcast.integrations.attaching import is_packed, needs_quantizer
from narrowcast.integrations.checkpoint import Checkpoint, read_files
from narrowcast.integrations.config import QuantizationConfig, Request
from narrowcast.integrations.delivery import Delivery
from narrowcast.integrations.diffusers import single_files
from narrowcast.integrations.transformers import fitting, saving
from narrowcast.integrations.transformers.tensor_names import FromFiles
from narrowcast.weights.dequantize_model import dequantize_model


class Quantizer(DiffusersQuantizer):  # type: ignore[misc]
    """diffusers builds the model, places it and loads its dense tensors. A `Delivery` fills in the others."""

    quantization_config: Any
    is_trainable = is_compileable = use_keep_in_fp32_modules = True

    def __init__(self, quantization_config: Any = None, **_: Any) -> None:
        super().__init__(quantization_config or QuantizationConfig(), pre_quantized=False)
        self._reset()

    def _reset(self) -> None:
        request = self.quantization_config if isinstance(self.quantization_config, Request) else None
        self._request = request
        self._contents: Contents | None = request.contents if request else None
        self._files: list[Any] = []
        self._dtype: torch.dtype | None = None
        self._delivery: Delivery | None = None
        self._saved: tuple[dict[str, Tensor], dict[str, str]] | None = None

    def update_torch_dtype(self, torch_dtype: torch.dtype | None) -> torch.dtype | None:
        self._dtype = torch_dtype
        return torch_dtype

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        self._files, self._contents = checkpoint_files, self._contents or read_files(checkpoint_files)
        return list(self._contents.tensors)

    def maybe_update_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._delivery is not None:  # one shard
            return {name: tensor for name, tensor in state_dict.items() if name in self._delivery.left}
        self._contents = self._contents or single_files.interpreted(state_dict)
        return single_files.without_factors(self._contents.tensors)

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        assert self._contents is not None
        contents: Contents = self._contents
        if (single_file := options.get("state_dict")) is not None:
            contents = single_files.converted(model, contents, single_file)
        if (carried := fitting.fit(model, contents)).tensors:
            vars(model)["carried_tensors"] = carried
        checkpoint = Checkpoint(FromFiles(model), contents, self._files)
        self._delivery = delivery = Delivery(checkpoint, self.quantization_config, {})
        if self._dtype is not None:
            for key in delivery.sources:
                is_kept = set(key.split(".")).intersection(options["keep_in_fp32_modules"])
                delivery.dtypes[key] = torch.float32 if is_kept else self._dtype
        if single_file is not None:  # diffusers loads from this very dictionary
            single_file.clear()
            single_file.update({name: contents.tensors[name] for name in delivery.left})
            delivery.deliver()

    def update_missing_keys(self, model: Any, missing_keys: list[str], prefix: str) -> list[str]:
        """Static scales come with their weights, under another name."""
        return [key for key in missing_keys if not key.endswith("activation_scale")]

    def get_special_dtypes_update(self, model: Any, torch_dtype: torch.dtype) -> dict[str, torch.dtype]:
        """For the sizes in an automatic device map."""
        assert self._delivery is not None
        return {key: torch.uint8 for key in self._delivery.sources if self._delivery.format_of(key)}

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if self._delivery is not None:  # so the device map is settled, and the dense tensors come next
            request = self._request
            self._delivery.place(device_map or {"": (request and request.device) or "cpu"})
            self._delivery.deliver(request.progress if request else None)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        delivery, request = self._delivery, self._request
        assert delivery is not None
        device = request.device if request else None
        if not self._files:  # from_single_file tells us nothing of its device
            devices = (tensor.device for key, tensor in model.state_dict().items() if key in delivery.left)
            device = next(devices, None)
        if request:
            self.quantization_config = QuantizationConfig()
        self._reset()
        _set_settings(model, None)
        model.hf_quantizer = self
        delivery.complete(device)

    def follow(self, model: Any) -> None:
        """After the model's weights have changed."""
        self._model = weakref.ref(model)  # with a cycle, `del model` would not free its memory
        if not is_packed(model):
            for name in ("is_quantized", "quantization_method"):
                vars(model).pop(name, None)
            _set_settings(model, None)
        if not needs_quantizer(model):
            del model.hf_quantizer

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": self._model()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _model=weakref.ref(state["_model"]))

    def _dequantize(self, model: Any) -> Any:
        dequantize_model(model).hf_quantizer = self  # for the caller to delete
        return model

    @property
    def is_serializable(self) -> bool:
        """save_pretrained asks this first, and then writes the config before it asks for the tensors."""
        model = self._model()
        assert model is not None
        with placement.at_hand(model):
            tensors, settings, metadata = saving.flattened(model)
        _set_settings(model, settings)
        self._saved = tensors, metadata
        return True

    def get_state_dict_and_metadata(
        self, state_dict: dict[str, Any], safe_serialization: bool = False
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        saved, self._saved = self._saved, None
        assert saved is not None
        if not safe_serialization:
            raise ArgumentError("packed weights are saved only as safetensors; leave safe_serialization on")
        return saved


def _set_settings(model: Any, settings: dict[str, Any] | None) -> None:
    others = {key: value for key, value in model.config.items() if key != "quantization_config"}
    model._internal_dict = FrozenDict(others | ({"quantization_config": settings} if settings else {}))
