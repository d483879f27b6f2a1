"""The entry point of the vLLM plugin: it makes `--quantization narrowcast` a known name, and nothing else.

Every vLLM process runs it. It stands outside the narrowcast package so that one which did not ask never imports that.
"""

from importlib import import_module
from typing import Any

NAME = "narrowcast"


def register() -> None:
    quantization = import_module("vllm.model_executor.layers.quantization")

    class OnRequest(quantization.QuantizationConfig):  # type: ignore[misc, name-defined]
        """Stands in for the real config until vLLM asks for an instance."""

        def __new__(cls) -> Any:
            return import_module("narrowcast.integrations.vllm.hooks").load_plugin()

        @classmethod
        def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: Any, *args: Any, **kwargs: Any) -> Any:
            return NAME if user_quant == NAME else None

        @classmethod
        def from_config(cls, config: dict[str, Any]) -> Any:
            return cls()

        @staticmethod
        def get_config_filenames() -> list[str]:
            return []

    quantization.register_quantization_config(NAME)(OnRequest)
