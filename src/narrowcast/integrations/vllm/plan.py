"""Which of vLLM's layers run on our kernels, and the format of those that are quantized as they load."""

from collections.abc import Callable, Iterable, Mapping

from narrowcast.checkpoints.contents import ROTATIONS, Contents
from narrowcast.checkpoints.reading import layer_of
from narrowcast.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from narrowcast.formats.catalog import get_format
from narrowcast.ops.compute import checked_compute
from narrowcast.weights.planning import (
    DEFAULT_SKIP,
    ROUTERS,
    checked_formats,
    checked_patterns,
    format_to_apply,
    is_named,
)
from narrowcast.weights.recipes import RecipeChooser

DEFAULT_FORMAT = "nvfp4"
_OPTIONS = ("format", "formats", "skip", "activations", "compute", "decode")
# Layers whose weight vLLM computes with itself: latent attention's, DeepSeek V4's, and routers, which it may join.
_READ_BY_VLLM = ("kv_b_proj", "wo_a", "fused_wkv_wgate", "weights_proj", *ROUTERS)


class LayerPlan:
    """`options` are the user's, and mean what they do in `narrowcast.load`.

    Without `contents`, every layer takes what it is given, quantized or not, and nothing is rounded.
    """

    def __init__(self, contents: Contents | None, options: object) -> None:
        if not isinstance(options, Mapping):
            raise ArgumentTypeError(f'the narrowcast options must be like {{"format": "mxfp4"}}, not {options!r}')
        if unknown := [key for key in options if key not in _OPTIONS]:
            raise ArgumentError(f"narrowcast has no option {unknown[0]!r}; its options are {', '.join(_OPTIONS)}")
        self._may_be_packed = contents is None or bool(contents.packed)
        contents = contents or Contents({})
        if rotated := [name for name in contents.tensors if name.endswith(ROTATIONS)]:
            raise UnsupportedError(f"{rotated[0]} is a rotation that the plugin lacks; leave --quantization out")
        packed = contents.packed
        self.chooser = RecipeChooser(options.get("activations", "auto"), may_be_format=not packed)
        self.compute = checked_compute(options.get("compute"))
        self.has_kv_scales = bool(contents.kv_scales)
        self._packed, self._plain = set(packed), contents.tensors.keys() - packed.keys()
        self.rename(lambda names: [])

        asked = options.get("format")
        format = get_format(DEFAULT_FORMAT if asked is None else asked).name
        format_to_apply({weight.format for weight in packed.values()}, asked and format, "the checkpoint")
        self._format = None if self._may_be_packed else format
        self._formats = checked_formats(options.get("formats"))
        self._skip = checked_patterns("skip", options.get("skip", DEFAULT_SKIP))
        self._decode = checked_patterns("decode", options.get("decode"))
        for pattern in (*self._formats, *self._skip):
            if not any(is_named(name, pattern) for name in (*contents.tensors, *DEFAULT_SKIP)):
                raise ArgumentError(f"{pattern!r}, in skip or formats, matches no layer of the checkpoint")
        for name, weight in packed.items():
            if (own := self._named_format(layer_of(name), weight.format)) != weight.format:
                raise ArgumentError(f"{name} is already {weight.format}, so formats cannot make it {own}")

    def rename(self, mapper: Callable[[list[str]], Iterable[str]]) -> None:
        """Learn vLLM's names for the checkpoint's tensors. The old ones stay, since a model may hold other models."""
        self._packed.update(mapper(list(self._packed)))
        self._plain.update(mapper(list(self._plain)))
        self._hold_packed, self._hold_plain = _owners(self._packed), _owners(self._plain)

    def runs(self, names: list[str], format: str | None) -> bool:
        """Whether a layer, which goes by any of these names, is ours. `format` is what `format_of` gave it."""
        if format is not None or not self._hold_packed.isdisjoint(names):
            return True
        # A model may rename a tensor only as it loads it. Our methods can take it either way, and vLLM's cannot.
        return self._may_be_packed and self._hold_plain.isdisjoint(names)

    def runs_head(self, name: str, format: str | None) -> bool:
        """A head that the checkpoint lacks is tied to the embedding."""
        has_packed_embedding = any(each.endswith("embed_tokens.weight") for each in self._packed)
        return (
            format is not None or name in self._hold_packed or (has_packed_embedding and name not in self._hold_plain)
        )

    def format_of(self, layers: list[str]) -> str | None:
        """The format to round to, for layers that vLLM runs as one."""
        formats = {layer: self._format_of(layer) for layer in layers}
        if len(set(formats.values())) > 1:
            raise ArgumentError(f"vLLM runs these as one layer, so skip and formats must treat them alike: {formats}")
        return formats[layers[0]]

    def decodes(self, names: list[str]) -> bool:
        """Whether a linear layer, which goes by any of these names, is kept as a plain matrix."""
        is_asked = any(is_named(name, pattern) for name in names for pattern in self._decode)
        return is_asked or any(name.rpartition(".")[2] in _READ_BY_VLLM for name in names)

    def names_itself(self, layer: str) -> bool:
        """Whether `formats` gives a format to this very layer, and not only to a block that holds it."""
        return self._named_format(layer, None, only_itself=True) is not None

    def _format_of(self, layer: str) -> str | None:
        is_router = layer.rpartition(".")[2] in ROUTERS
        is_skipped = is_router or any(is_named(layer, pattern) for pattern in self._skip)
        return self._named_format(layer, None if is_skipped else self._format, only_itself=is_router)

    def _named_format(self, layer: str, default: str | None, only_itself: bool = False) -> str | None:
        entries = reversed(self._formats.items())
        return next((own for pattern, own in entries if is_named(layer, pattern, only_itself)), default)


def _owners(names: set[str]) -> set[str]:
    """Every module that holds one of these tensors, however far down."""
    owners = set()
    for name in names:
        while (name := name.rpartition(".")[0]) and name not in owners:
            owners.add(name)
    return owners
