"""vLLM's default model loader, but with our readers for a model that asked for narrowcast."""

import hashlib
import time
from collections.abc import Iterator
from functools import partial
from typing import cast

from torch import Tensor, nn
from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

from narrowcast.checkpoints import dialects, files
from narrowcast.checkpoints.contents import Contents
from narrowcast.errors import UnsupportedError
from narrowcast.integrations.vllm import checkpoint
from narrowcast.integrations.vllm.linear import LinearMethod
from narrowcast.integrations.vllm.method import QuantMethod
from narrowcast.integrations.vllm.plan import LayerPlan

NAME = "narrowcast"
logger = init_logger(f"vllm.{NAME}")


class NarrowcastLoader(DefaultModelLoader):
    def load_model(self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = "") -> nn.Module:
        if model_config.quantization != NAME:
            return cast(nn.Module, super().load_model(vllm_config, model_config, prefix))
        check_settings(vllm_config)
        if model_config is vllm_config.model_config:  # and not a draft model
            headers = self._read(model_config, headers_only=True)
            if vllm_config.lora_config is not None and "narrowcast.smoothing" in headers.metadata:
                raise UnsupportedError(
                    "this checkpoint is smoothed, and vLLM cannot fit adapters to that. Fold the adapter in with "
                    "`narrowcast merge`, or calibrate with smooth=False"
                )
            vllm_config.quant_config.plan = LayerPlan(headers, vllm_config.additional_config.get(NAME, {}))
            if any(name.endswith("lm_head.weight") for name in headers.packed):  # which vLLM does not see as a head
                for config in (model_config.hf_config, model_config.hf_text_config):
                    config.tie_word_embeddings = False
        if self.enable_weights_track is None:  # vLLM lets a quantized checkpoint lack tensors
            self.enable_weights_track: bool | None = True
        model: nn.Module = super().load_model(vllm_config, model_config, prefix)

        methods = [getattr(module, "quant_method", None) for module in model.modules()]
        ours = [method for method in methods if isinstance(method, QuantMethod)]
        formats = sorted({weight.format for method in ours for weight in method.weights})
        logger.info("narrowcast runs %d layers, in %s", len(ours), ", ".join(formats) or "no format")
        # A compiled graph holds each weight's format and order, and vLLM's cache of graphs knows only its settings.
        digest = hashlib.sha256(repr([(method.name, method.weights) for method in ours]).encode()).hexdigest()
        vllm_config.additional_config.setdefault(f"{NAME}_weights", {})[model_config.model] = digest
        return model

    def create_model(self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = "") -> nn.Module:
        model: nn.Module = super().create_model(vllm_config, model_config, prefix)
        if model_config.quantization != NAME:
            return model
        for module in model.modules():
            if move := getattr(module, "permute_qk_weight_for_rotary", None):  # Llama 4
                vars(module)["permute_qk_weight_for_rotary"] = partial(checkpoint.with_rows_moved, move)
        adopt_loaders(model)
        if model_config is vllm_config.model_config:
            for name, module in model.named_modules():
                method = getattr(module, "quant_method", None)
                is_vllms = method is not None and not isinstance(method, QuantMethod)
                if is_vllms and vllm_config.quant_config.plan.names_itself(name):
                    raise UnsupportedError(f"formats names {name}, but in vLLM that layer stays unquantized")
        return model

    def get_all_weights(self, model_config: ModelConfig, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """Not a generator: a reload calls this before it changes anything, and the checks must run then."""
        if model_config.quantization != NAME:
            return super().get_all_weights(model_config, model)  # type: ignore[no-any-return]
        if getattr(model, "secondary_weights", ()):
            raise UnsupportedError(f"{type(model).__name__} loads several checkpoints, and narrowcast reads only one")
        contents = self._read(model_config)
        outline = checkpoint.outline(contents)
        checkpoint.check_can_replace(vars(model).setdefault(f"{NAME}_outline", outline), outline)
        self.counter_before_loading_weights = time.perf_counter()
        return checkpoint.named_weights(contents)

    def track_weights_loading(
        self, model: nn.Module, loaded_weights: set[str] | None, *args: object, **kwargs: object
    ) -> None:
        """A parameter may have two names, and vLLM may load it under one and look for it under the other."""
        if loaded_weights is not None and f"{NAME}_outline" in vars(model):
            parameters = dict(model.named_parameters(remove_duplicate=False))
            loaded = {id(parameters[name]) for name in loaded_weights & parameters.keys()}
            loaded_weights |= {name for name, parameter in parameters.items() if id(parameter) in loaded}
        super().track_weights_loading(model, loaded_weights, *args, **kwargs)

    def _read(self, model_config: ModelConfig, headers_only: bool = False) -> Contents:
        source = model_config.model
        revision = model_config.revision if files.is_hub_id(source) else None
        folder = files.locate(source, revision=revision, cache_dir=self.load_config.download_dir)
        return dialects.read(folder, headers_only=headers_only)


def adopt_loaders(model: nn.Module) -> None:
    """Mamba2 gives in_proj a loader of its own if the ranks cannot share out its groups evenly."""
    for layer in model.modules():
        if isinstance(method := getattr(layer, "quant_method", None), LinearMethod):
            loader = getattr(layer.weight, "weight_loader", None)
            if getattr(loader, "__qualname__", "").startswith("mamba_v2_sharded_weight_loader"):
                method.adopt_loader(layer)
                record_metadata_for_reloading(layer)


def check_settings(vllm_config: VllmConfig) -> None:
    """Refuse the options of vLLM that would otherwise be ignored, or fail far from their cause."""
    offload = vllm_config.offload_config
    # Newer versions of vLLM may update weights by copying straight into parameters, past their loaders.
    reload_mode = getattr(envs, "VLLM_RELOAD_MODE", "layerwise")
    refused = {
        f"--load-format {vllm_config.load_config.load_format}": vllm_config.load_config.load_format != "auto",
        "--quantization-config": vllm_config.model_config.quantization_config is not None,
        "offloading weights": offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0,
        "direct weight updates (set VLLM_RELOAD_MODE=layerwise)": reload_mode != "layerwise"
        and (reload_mode != "auto" or vllm_config.weight_transfer_config is not None),
    }
    for option, is_set in refused.items():
        if is_set:
            raise UnsupportedError(f"--quantization {NAME} does not work with {option}")
