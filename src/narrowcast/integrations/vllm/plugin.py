"""What vLLM knows as the quantization "narrowcast". This module is imported only in a process that was asked for it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.activation import SwigluOAIAndMul
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig, apply_moe_activation
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG, FusedMoEConfig
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader import register_model_loader

from narrowcast.formats.catalog import PLAIN_FORMATS
from narrowcast.integrations.vllm.adapter_hook import adapter_hook
from narrowcast.integrations.vllm.experts import ExpertsMethod
from narrowcast.integrations.vllm.linear import LinearMethod
from narrowcast.integrations.vllm.loader import NAME, NarrowcastLoader, check_settings
from narrowcast.integrations.vllm.plan import LayerPlan
from narrowcast.integrations.vllm.weights import Options
from narrowcast.ops.plain_linear import is_faster_on_cpu, plain_linear

if TYPE_CHECKING:
    from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
    from vllm.model_executor.models.utils import WeightsMapper

# A quantization cannot choose its loader, so ours replaces the default. It passes on every model that is not ours.
register_model_loader("auto")(NarrowcastLoader)


class NarrowcastLinearMethod(LinearMethod, LinearMethodBase):
    pass


class UnquantizedHeadMethod(UnquantizedEmbeddingMethod):
    """vLLM's, but for a few tokens on a CPU. In a small FP4 model, the head is half of the bytes that a token reads."""

    def apply(self, layer: ParallelLMHead, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if torch.compiler.is_compiling() or envs.VLLM_BATCH_INVARIANT or not is_faster_on_cpu(x, layer.weight):
            return cast(Tensor, super().apply(layer, x, bias))
        return plain_linear(x, layer.weight, bias)


class NarrowcastExpertsMethod(ExpertsMethod, FusedMoEMethodBase):
    def __init__(self, layer: RoutedExperts, name: str, format: str | None, plan: LayerPlan) -> None:
        config = layer.moe_config
        FusedMoEMethodBase.__init__(self, config)
        ExpertsMethod.__init__(self, name, format, plan.chooser, _options(plan), _activation(config))
        self.moe_kernel = adapter_hook(layer, self, get_current_vllm_config().lora_config)

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        return None

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *args: object
    ) -> tuple[int, int]:
        return hidden_size, intermediate_size_per_partition  # our kernels take any size


def _options(plan: LayerPlan) -> Options:
    return Options(envs.VLLM_BATCH_INVARIANT, plan.compute)


def _activation(config: FusedMoEConfig) -> Callable[[Tensor], Tensor] | None:
    if config.activation.value == "silu" and config.swiglu_limit is None:
        return None
    if config.activation.value == "swigluoai":  # vLLM's kernel for it is missing on a CPU
        return SwigluOAIAndMul().forward  # type: ignore[no-any-return]
    settings = ApplyMoEActivationConfig.from_configs(config, FUSED_MOE_UNQUANTIZED_CONFIG)

    def activation(x: Tensor) -> Tensor:
        out = x.new_empty((x.shape[0], x.shape[1] // 2 if config.is_act_and_mul else x.shape[1]))
        return cast(Tensor, apply_moe_activation(config.activation, out, x, activation_config=settings))

    return activation


class NarrowcastConfig(QuantizationConfig):
    plan: LayerPlan | None = None  # the loader makes it, just before vLLM builds the model

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(PLAIN_FORMATS)

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, object]) -> "NarrowcastConfig":
        return cls()

    def apply_vllm_mapper(self, hf_to_vllm_mapper: "WeightsMapper") -> None:
        self._planned().rename(hf_to_vllm_mapper.apply_list)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> "QuantizeMethodBase | None":
        plan = self._planned()
        if isinstance(layer, LinearBase | ParallelLMHead):
            return self._linear_method(plan, prefix, isinstance(layer, ParallelLMHead))
        if isinstance(layer, RoutedExperts):
            format = plan.format_of([prefix])
            return NarrowcastExpertsMethod(layer, prefix, format, plan) if plan.runs([prefix], format) else None
        if isinstance(layer, Attention | MLAAttention) and plan.has_kv_scales:
            return BaseKVCacheMethod(self)
        return None

    def _linear_method(self, plan: LayerPlan, prefix: str, is_head: bool) -> "QuantizeMethodBase":
        own_name = prefix.rpartition(".")[2]
        parts = [prefix.removesuffix(own_name) + part for part in self.packed_modules_mapping.get(own_name, [own_name])]
        format = plan.format_of(parts)
        if plan.runs_head(prefix, format) if is_head else plan.runs([prefix, *parts], format):
            decodes = plan.decodes([prefix, *parts])
            return NarrowcastLinearMethod(prefix, format, plan.chooser, _options(plan), decodes)
        return UnquantizedHeadMethod() if is_head else UnquantizedLinearMethod()

    def _planned(self) -> LayerPlan:
        if self.plan is None:  # a draft model's own config, or else another loader is at work
            check_settings(get_current_vllm_config())
            self.plan = LayerPlan(None, {})
        return self.plan
