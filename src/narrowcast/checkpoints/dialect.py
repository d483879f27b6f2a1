"""What a dialect is: one tool's way to name quantized tensors and to describe them in config.json."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from narrowcast.checkpoints.contents import Contents, Scheme, Settings
from narrowcast.tensor import QTensor

Stored = dict[str, Tensor | str]  # a string goes into the file's metadata


class Layers(NamedTuple):
    """What was written, for a dialect to describe. A layer is named as its weight, less `.weight`."""

    schemes: dict[str, Scheme]
    ignore: list[str]  # the unquantized layers
    dense_experts: list[str]  # modules that hold unquantized stacks of experts
    stacks: list[str]  # the quantized ones that stay whole
    embeddings: set[str]
    heads: set[str]  # vLLM does not count them as linear layers
    rearranged: set[str]  # quantized, and split or transposed unlike the dense model's
    stacks_experts: bool
    merges_experts: bool
    with_factors: set[str]  # those that have a pre_quant_scale
    rotations: dict[str, Tensor]
    kv_scales: dict[str, Tensor]
    is_multimodal: bool


@dataclass(frozen=True, kw_only=True)
class Writer:
    weight_formats: tuple[str, ...]
    nearest_scheme: Callable[[Scheme], Scheme]
    encode: Callable[[str, QTensor, Scheme, Tensor | None], Stored]  # name, weight, scheme, static input scale
    encode_kv_scale: Callable[[str, Tensor], Stored] | None = None
    encode_transform: Callable[[str, Tensor], Stored] = lambda name, tensor: {name: tensor}
    describe: Callable[[Layers], Settings] | None = None  # None for one file with no config
    side_files: Callable[[Settings], dict[str, Settings]] = lambda settings: {}
    misreading: Callable[[Layers], str | None] = lambda layers: None  # what plain transformers would get wrong
    ranks: tuple[int, ...] = (2, 3)
    whole_blocks: tuple[int, ...] = (-1,)  # the dimensions that an MX or NVFP4 block's length must divide
    model_type: str | None = None  # the only one that it is for


@dataclass(frozen=True, kw_only=True)
class Dialect:
    name: str
    read: Callable[[Settings, Contents], None]  # puts QTensors in place of their codes and scales
    methods: tuple[str, ...] = ()  # its values of config.json's quant_method
    recognises: Callable[[Contents], bool] = lambda contents: False  # for files with no such setting
    integer_scheme: Callable[[Settings], str | None] = lambda settings: None  # its name, if the settings have one
    transforms: tuple[str, ...] = ()  # those of contents.TRANSFORMS that it has
    usual_bound: float | None = None  # on inputs, if the settings give none
    writer: Writer | None = None
