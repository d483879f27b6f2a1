"""Make transformers' from_pretrained find our quantizer."""

import functools
from pathlib import Path
from typing import Any

from transformers import modeling_utils
from transformers.quantizers import auto

from narrowcast.checkpoints import dialects
from narrowcast.integrations import registering
from narrowcast.integrations.config import Method, QuantizationConfig
from narrowcast.integrations.transformers.quantizer import Quantizer


@functools.cache
def introduce() -> None:
    """transformers' registry refuses a name that is taken, as the dialects' are. So we also stand before its choice."""
    auto.register_quantizer(Method.NARROWCAST.value)(Quantizer)
    choose = modeling_utils.get_hf_quantizer  # type: ignore[attr-defined]

    @functools.wraps(choose)
    def choose_ours_first(config: Any, quantization_config: Any, *args: Any, **kwargs: Any) -> Any:
        holders = [config, config.get_text_config(decoder=True)]
        settings = next(filter(None, (getattr(each, "quantization_config", None) for each in holders)), None)
        if quantization_config is None and isinstance(settings, QuantizationConfig):
            quantization_config = settings
        elif quantization_config is None and registering.are_ours(settings or _settings_beside(config)):
            quantization_config = QuantizationConfig()
        if isinstance(quantization_config, QuantizationConfig):
            for holder in holders:  # the quantizer reads them from the files
                vars(holder).pop("quantization_config", None)
        return choose(config, quantization_config, *args, **kwargs)

    modeling_utils.get_hf_quantizer = choose_ours_first  # type: ignore[attr-defined]


def _settings_beside(config: Any) -> Any:
    """Older ModelOpt checkpoints have theirs in a file of their own."""
    folder = Path(config.name_or_path)
    return dialects.read_config(folder)[1] if registering.is_registered and config.name_or_path else None
