"""Make diffusers' from_pretrained and from_single_file find our quantizer. It has no registrar, only dictionaries."""

import functools
from typing import Any

from diffusers.loaders.single_file_model import FromOriginalModelMixin
from diffusers.quantizers import auto

from narrowcast.integrations import registering
from narrowcast.integrations.config import Method, QuantizationConfig
from narrowcast.integrations.diffusers import single_files
from narrowcast.integrations.diffusers.quantizer import Quantizer


@functools.cache
def introduce() -> None:
    auto.AUTO_QUANTIZER_MAPPING[Method.NARROWCAST.value] = Quantizer
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[Method.NARROWCAST.value] = QuantizationConfig
    merge = auto.DiffusersAutoQuantizer.merge_quantization_configs
    open_file = FromOriginalModelMixin.from_single_file.__func__

    @functools.wraps(merge)
    def choose_ours_first(settings: Any, given: Any) -> Any:
        if isinstance(given, QuantizationConfig):
            return given
        return QuantizationConfig() if given is None and registering.are_ours(settings) else merge(settings, given)

    @functools.wraps(open_file)
    def from_single_file(cls: Any, pretrained_model_link_or_path_or_dict: Any = None, **options: Any) -> Any:
        source, given = pretrained_model_link_or_path_or_dict, options.get("quantization_config")
        if isinstance(given, QuantizationConfig) or (given is None and registering.is_registered):
            source, options = single_files.arguments(source, options)
        return open_file(cls, source, **options)

    auto.DiffusersAutoQuantizer.merge_quantization_configs = staticmethod(choose_ours_first)
    FromOriginalModelMixin.from_single_file = classmethod(from_single_file)  # type: ignore[arg-type]
