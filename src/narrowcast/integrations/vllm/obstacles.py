"""Why vLLM would refuse a checkpoint that we wrote. From the source of vLLM 0.35's quantization methods."""

import re
from collections.abc import Callable, Iterator

from narrowcast.checkpoints.contents import Scheme, Settings
from narrowcast.checkpoints.fused_groups import fused_groups
from narrowcast.checkpoints.reading import layer_of
from narrowcast.checkpoints.writing import Encoder, ModelFacts, fills_blocks

_EXPERT = re.compile(r"(.*\.experts)\.\d+\.\w+")
_VISION = re.compile("vision_tower|vision_model|vit_large_projector")
# These two depend on each model's own loader.
_STACKED = "few of its models read quantized stacks of experts, and gpt-oss needs --format mxfp4 --dialect gpt-oss"
_REARRANGED = "it expects this model's weights joined or transposed as they were in the source"


def vllm_obstacles(encoder: Encoder, config: Settings, facts: ModelFacts) -> list[str]:
    """One sentence for each kind, with the first layer that has it."""
    rules = _RULES.get(encoder.dialect.name)
    if rules is None or "model_type" not in config:
        return []
    found: dict[str, str] = {}
    shapes = {layer_of(name): shape for name, shape in encoder.shapes.items()}
    is_mixed = len(set(encoder.schemes.values())) > 1
    for layer, scheme in encoder.schemes.items():
        for reason in (*rules(layer, scheme, is_mixed), *_of_any_dialect(layer, scheme, shapes[layer], encoder, facts)):
            found.setdefault(reason, layer)
    experts: dict[str, list[str]] = {}
    for layer in shapes:
        if match := _EXPERT.fullmatch(layer):
            experts.setdefault(match[1], []).append(layer)
    for group in (*fused_groups(shapes), *experts.values()):
        if len({encoder.schemes.get(layer) for layer in group}) > 1:
            found.setdefault("layers that it multiplies as one need one format", group[0])
    return [
        f"vLLM {'may not' if reason in (_STACKED, _REARRANGED) else 'cannot'} open this checkpoint: {reason} "
        f"(first at {layer})"
        for reason, layer in found.items()
    ]


def _of_any_dialect(
    layer: str, scheme: Scheme, shape: tuple[int, ...], encoder: Encoder, facts: ModelFacts
) -> Iterator[str]:
    if len(shape) == 3:
        yield _STACKED
    if not fills_blocks(scheme.weights, shape[-1]):
        yield f"it needs rows of whole {scheme.weights} blocks"
    if layer in facts.embeddings and (encoder.dialect.name, scheme) != ("modelopt", Scheme("nvfp4")):
        yield "it reads no such quantized embedding"
    elif layer in facts.embeddings and facts.is_tied:
        yield "it does not tie a head to a quantized embedding"
    if layer in facts.rearranged:
        yield _REARRANGED
    if layer in encoder.with_factors:
        yield "it does not read NVFP4_AWQ"


def _of_compressed_tensors(layer: str, scheme: Scheme, is_mixed: bool) -> Iterator[str]:
    weights, inputs, is_expert = scheme.weights, scheme.activations, _EXPERT.fullmatch(layer)
    if weights == "fp8_e4m3:1x128":
        yield "it has no method for fp8_e4m3:1x128 weights"
    elif weights.startswith("fp8") and is_expert and inputs is None:
        yield "FP8 experts need quantized inputs, such as --activations fp8_e4m3:row"
    elif weights == "nvfp4" and inputs not in (None, "nvfp4"):
        yield "nvfp4 weights need nvfp4 or unquantized inputs"
    elif weights.startswith("mxfp6") and is_expert:
        yield "it has no method for MXFP6 experts"
    elif weights.startswith("mxfp6") and inputs not in (None, "mxfp8"):
        yield "MXFP6 weights need mxfp8 or unquantized inputs"


def _of_modelopt(layer: str, scheme: Scheme, is_mixed: bool) -> Iterator[str]:
    if _VISION.search(layer) and not is_mixed:
        yield "in this dialect it always builds the vision tower unquantized, so --skip that"
    is_fine_fp8 = scheme.weights == "fp8_e4m3:row" or (scheme.weights == "fp8_e4m3:128x128" and not is_mixed)
    if is_fine_fp8 and _EXPERT.fullmatch(layer):
        yield "in this dialect FP8 experts need one scale a tensor"


_RULES: dict[str, Callable[[str, Scheme, bool], Iterator[str]]] = {
    "compressed-tensors": _of_compressed_tensors,
    "modelopt": _of_modelopt,
}
