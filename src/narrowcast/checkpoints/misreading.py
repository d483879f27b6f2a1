"""Which of the files that we write plain transformers would open with wrong weights, and no error.

Such a file gets a setting that transformers rejects and that vLLM does not read. The kinds were found by opening small
models in transformers 5.17 and 5.27; what they refuse by themselves gets no mark.
"""

import re

from narrowcast.checkpoints.contents import Settings
from narrowcast.checkpoints.dialect import Layers

# In a group of compressed-tensors, whose parser allows no key of another's and shows this one in its error.
GROUP_MARK = "transformers_misreads_this_without_narrowcast"
# For a dialect that transformers does not know, whose settings it skips. It shows this if it is no file's name.
_CONFIG_MARK = "transformers_weights"
_ADVICE = "only narrowcast.load, or transformers after narrowcast.register(), reads these weights rightly"
# diffusers shows this method in its error. It refuses the settings of our other dialects by itself.
DIFFUSERS_MARK = {"quant_method": "comfyui, which diffusers reads only after narrowcast.register()"}
_EXPERT = re.compile(r"experts\.\w*\d\.\w+$")


def in_compressed_tensors(layers: Layers) -> str | None:
    """What transformers gets wrong, if anything."""
    schemes = layers.schemes
    if layers.stacks:
        return "stacks of experts"
    if layers.rotations:
        return "layers that are rotated as they run"
    if layers.rearranged:
        return "layers that it transposes or splits"
    if not layers.stacks_experts:
        return None
    experts = [layer for layer in (*schemes, *layers.ignore) if _EXPERT.search(layer)]
    formats = {schemes[layer].weights for layer in experts if layer in schemes}
    if formats and not layers.merges_experts:
        return "this model's experts"
    if "nvfp4" in formats:
        return "NVFP4 experts, whose global scales it drops"
    if len(formats) > 1:
        return "experts in several formats"
    if set(experts) - schemes.keys() and any("fp8" not in scheme.weights for scheme in schemes.values()):
        return "unquantized experts beside 4- or 6-bit layers"
    return None


def in_unknown_dialect(layers: Layers) -> str | None:
    """It takes FP8 codes for the weights themselves. Narrower ones have another shape, which it refuses."""
    return "FP8 in this dialect" if any("fp8" in scheme.weights for scheme in layers.schemes.values()) else None


def mark(config: Settings, misread: str) -> None:
    """save_pretrained would drop the second kind of mark, but it writes only dialects that transformers knows."""
    if groups := config.get("quantization_config", {}).get("config_groups"):
        next(iter(groups.values()))[GROUP_MARK] = misread
    elif "model_type" in config:
        config[_CONFIG_MARK] = _ADVICE
    elif "_class_name" in config:
        config.setdefault("quantization_config", DIFFUSERS_MARK)


def is_marked(config: Settings) -> bool:
    """`config` may be the attributes of one of transformers' config objects."""
    return config.get(_CONFIG_MARK) == _ADVICE


def unmark(config: Settings) -> None:
    if is_marked(config):
        del config[_CONFIG_MARK]
    if config.get("quantization_config") == DIFFUSERS_MARK:
        del config["quantization_config"]
