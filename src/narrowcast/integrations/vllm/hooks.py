"""What the plugin uses of vLLM. Any version that has all of it is tried, so a new one need not wait for our release."""

import inspect
from collections.abc import Iterator
from importlib import import_module

from narrowcast.errors import UnsupportedError
from narrowcast.kernels.contract.entry import Version, dotted, parse_version

OLDEST: Version = (0, 32)
NEWEST_TESTED: Version = (0, 36)

_LAYERS, _LOADERS = "vllm.model_executor.layers", "vllm.model_executor.model_loader"
# The methods that we override, with the parameters that vLLM passes them. One that vLLM dropped would never be called,
# and a new parameter might be ignored: neither need raise.
OVERRIDDEN = {
    f"{_LAYERS}.linear:LinearMethodBase": {
        "create_weights": "layer input_size_per_partition output_partition_sizes input_size output_size params_dtype",
        "process_weights_after_loading": "layer",
        "tie_weights": "layer embed_tokens",
        "apply": "layer x bias",
    },
    f"{_LAYERS}.fused_moe:FusedMoEMethodBase": {
        "create_weights": "layer num_experts hidden_size intermediate_size_per_partition params_dtype",
        "apply": "layer x topk_weights topk_ids shared_experts shared_experts_input",
    },
    f"{_LAYERS}.quantization:QuantizationConfig": {
        "get_quant_method": "layer prefix",
        "apply_vllm_mapper": "hf_to_vllm_mapper",
    },
    f"{_LOADERS}:DefaultModelLoader": {
        "load_model": "vllm_config model_config prefix",
        "create_model": "vllm_config model_config prefix",
        "get_all_weights": "model_config model",
    },
}


def load_plugin() -> object:
    """The config that vLLM asked for."""
    version = import_module("vllm").__version__
    if version[:1].isdecimal() and parse_version(version) < OLDEST:  # a build from source may be just "dev"
        raise UnsupportedError(f"--quantization narrowcast needs vLLM {dotted(OLDEST)} or later, but this is {version}")
    try:
        changes = list(_changes())
        if not changes:
            config = import_module("narrowcast.integrations.vllm.plugin").NarrowcastConfig()
    except (ImportError, AttributeError, TypeError) as error:  # a name has moved, or a class needs another method
        raise _refusal(version, [str(error)]) from error
    if changes:
        raise _refusal(version, changes)
    return config


def _changes() -> Iterator[str]:
    for place, methods in OVERRIDDEN.items():
        module, _, name = place.partition(":")
        owner = getattr(import_module(module), name)
        for method, expected in methods.items():
            _, *parameters = inspect.signature(getattr(owner, method)).parameters.values()
            found = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
            if found != expected.split():
                yield f"{name}.{method} takes ({', '.join(found)}), not ({', '.join(expected.split())})"


def _refusal(version: str, changes: list[str]) -> UnsupportedError:
    return UnsupportedError(
        f"vLLM {version} has changed what --quantization narrowcast relies on: {'; '.join(changes)}. "
        f"Install a newer narrowcast, or vLLM {dotted(OLDEST)} to {dotted(NEWEST_TESTED)}"
    )
