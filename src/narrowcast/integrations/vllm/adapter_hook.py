"""How our experts get vLLM's LoRA adapters.

vLLM hands them only to what it calls a modular kernel, and puts a method of its own in the layer to run that. So ours
shows a kernel that takes the adapters and then gives the layer its method back, which a reload also needs.
"""

from typing import TYPE_CHECKING

from vllm.config import LoRAConfig
from vllm.lora.utils import is_in_target_modules
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel, FusedMoEKernelModularImpl
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular

from narrowcast.errors import UnsupportedError
from narrowcast.integrations.vllm.adapters import Adapters, Factors
from narrowcast.integrations.vllm.experts import ExpertsMethod

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe.experts.lora_context import MoELoRAContext


def adapter_hook(layer: RoutedExperts, method: ExpertsMethod, lora_config: LoRAConfig | None) -> FusedMoEKernel | None:
    """The method's `moe_kernel`, if its experts may get adapters."""
    if lora_config is None:
        return None
    config = layer.moe_config
    refused = {
        "--fully-sharded-loras": lora_config.fully_sharded_loras and config.tp_size > 1,
        # These bring other ranks' tokens here, without their adapters.
        "data, sequence or context parallelism": config.dp_size * config.pcp_size > 1 or config.is_sequence_parallel,
    }
    option = next((option for option, is_set in refused.items() if is_set), None)
    if option is None:
        return _Kernel(_Receiver(layer, method))
    if is_in_target_modules(method.name, lora_config.target_modules):
        raise UnsupportedError(
            f"with {option}, LoRA cannot adapt quantized experts such as {method.name}. Name the layers that it may "
            "adapt, as in --lora-target-modules qkv_proj o_proj"
        )
    return None


class _Receiver(LoRAExpertsMixin):
    consumes_expert_mask = False

    def __init__(self, layer: RoutedExperts, method: ExpertsMethod) -> None:
        self.layer, self.method, self.moe_config = layer, method, layer.moe_config

    def router_weight_application(self) -> None:
        """From vLLM 0.36 a kernel notes this, for a run that ours never makes."""

    def set_lora_context(self, context: "MoELoRAContext") -> None:
        first = list(map(Factors, context.w13_lora_a_stacked, context.w13_lora_b_stacked))
        second = list(map(Factors, context.w2_lora_a_stacked, context.w2_lora_b_stacked))
        # The public view of these indices has the length of one batch, and a CUDA graph would keep that.
        of_tokens = context.punica_wrapper._token_lora_indices
        self.method.adapters = Adapters((first, second), self.moe_config.activation.value == "swigluoai", of_tokens)
        del self.layer.quant_method  # vLLM's is a submodule, which only another could replace
        self.layer.quant_method = self.method
        # Else a reload would look for PEFT's names, pass over a checkpoint's experts, and keep the old ones.
        self.layer.lora_base_layer_prefix = ""


class _Kernel(FusedMoEKernel):
    def __init__(self, receiver: _Receiver) -> None:
        self.impl = FusedMoEKernelModularImpl(MoEPrepareAndFinalizeNoDPEPModular(), receiver)
