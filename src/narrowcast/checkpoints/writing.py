"""Turn weights into the tensors and the settings that a dialect stores."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from narrowcast.checkpoints import dialects, files, misreading
from narrowcast.checkpoints.contents import INPUT_FACTORS, TRANSFORMS, Contents, Recipe, Scheme, Settings
from narrowcast.checkpoints.dialect import Dialect, Layers, Stored
from narrowcast.checkpoints.dialects import gpt_oss
from narrowcast.checkpoints.fused_groups import fused_groups
from narrowcast.checkpoints.reading import BOUND, check_scales, layer_of, multiplier, word
from narrowcast.errors import ArgumentError, UnsupportedError
from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.parts import Parts
from narrowcast.printable import warn
from narrowcast.tensor import QTensor, canonical_parts, wrap

_DENSE_STACK = re.compile(r"(.*\.experts)\.\w+|(.*)\.(?:in|out)put_linear\.weight")  # the second is Granite's


@dataclass
class ModelFacts:
    """What a config must say and the tensors alone do not tell. Layers are named as in the files."""

    dense_layers: set[str] = field(default_factory=set)  # such as a tied head, which has no tensor of its own
    embeddings: set[str] = field(default_factory=set)
    heads: set[str] = field(default_factory=set)
    rearranged: set[str] = field(default_factory=set)  # stored packed otherwise than dense: split, or transposed
    is_tied: bool = False
    stacks_experts: bool = True  # whether transformers runs a layer's experts from stacks, if it has any
    merges_experts: bool = True  # whether it can make those from a matrix for each expert


def dialect_to_write(name: str) -> Dialect:
    written = {dialect.name: dialect for dialect in dialects.DIALECTS if dialect.writer}
    if (dialect := written.get(word(name).replace("_", "-"))) is None:
        raise ArgumentError(f"cannot write the dialect {name!r}; those written are {', '.join(written)}")
    return dialect


def usual_dialect(config: Settings, weights: Iterable[QTensor]) -> str:
    """Other runtimes read gpt-oss only in its own dialect, which holds MXFP4 experts and nothing else."""
    fit = all(w.format == "mxfp4" and w.ndim == 3 and fills_blocks(w.format, w.shape[w.block_dim]) for w in weights)
    return gpt_oss.DIALECT.name if fit and config.get("model_type") == gpt_oss.MODEL_TYPE else dialects.DEFAULT_DIALECT


class Encoder:
    """Takes a checkpoint's tensors one at a time, and describes them at the end."""

    def __init__(self, dialect: Dialect) -> None:
        assert dialect.writer is not None
        self.dialect, self.writer = dialect, dialect.writer
        self.schemes: dict[str, Scheme] = {}  # by layer
        self.shapes: dict[str, tuple[int, ...]] = {}  # of every matrix and stack, by its name
        self.with_factors: set[str] = set()
        self.misread: str | None = None  # what plain transformers would get wrong; known at the end
        self._names: set[str] = set()
        self._global_scales: dict[str, tuple[float, ...]] = {}
        self.kv_scales: dict[str, Tensor] = {}
        self._rotations: dict[str, Tensor] = {}
        self._bounds: dict[str, float | None] = {}  # of each layer that quantizes its input
        self._changes: dict[str, str] = {}

    def writes_one_file(self, path: str | os.PathLike[str]) -> bool:
        return self.writer.describe is None and os.fspath(path).lower().endswith(files.SUFFIX)

    def check_format(self, format: str, subject: str) -> None:
        if format not in self.writer.weight_formats:
            raise UnsupportedError(
                f"{subject} is {format}, but {self.dialect.name} holds only {', '.join(self.writer.weight_formats)}"
            )

    def obstacle(self, format: str, shape: tuple[int, ...]) -> str | None:
        """Why a weight of this [..., N, K] shape cannot be stored, if it cannot."""
        described, name = FORMATS[format], self.dialect.name
        if len(shape) not in self.writer.ranks:
            return f"has {len(shape)} dimensions, which {name} cannot store"
        if described.scale_type == "float32":
            return None
        sizes = {-1: {4: 2, 6: 4, 8: 1}[described.element.bits]}  # whole bytes, since no dialect records a shape
        sizes |= dict.fromkeys(self.writer.whole_blocks, described.block_cols)
        for dim, size in sizes.items():
            if shape[dim] % size:
                kind = "inputs" if dim == -1 else "outputs"
                return f"has {shape[dim]} {kind}, but {name} needs a multiple of {size} for {format}"
        return None

    def encode_all(self, contents: Contents, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[Stored]:
        """`tensors` stands in for those of `contents`, so that they can be made one at a time."""
        for name, tensor in tensors:
            yield self._encode(name, tensor, contents.recipes.get(name))
        for name, scale in contents.kv_scales.items():
            yield self._encode_kv_scale(name, scale)

    def _encode(self, name: str, tensor: Tensor, recipe: Recipe | None) -> Stored:
        if tensor.is_meta:
            raise ArgumentError(f"{name} is on the meta device or offloaded, so it has no values to save")
        if isinstance(tensor, QTensor):
            return self._new(self._packed(name, self._storable(name, tensor), recipe))
        if name.endswith(TRANSFORMS):
            return self._new(self._transform(name, tensor.detach()))
        dialects.check_is_explained(name, tensor)
        if tensor.ndim == 3 or (tensor.ndim == 2 and name.endswith(".weight")):
            self.shapes[name] = tuple(tensor.shape)
        return self._new({name: tensor.detach()})

    def _transform(self, name: str, tensor: Tensor) -> Stored:
        if not name.endswith(self.dialect.transforms):
            able = " or ".join(
                each.name for each in dialects.DIALECTS if each.writer and name.endswith(each.transforms)
            )
            raise UnsupportedError(f"{self.dialect.name} has no place for {name}; write {able}")
        if name.endswith(INPUT_FACTORS):
            self.with_factors.add(name.removesuffix(INPUT_FACTORS))
        else:
            self._rotations[name] = tensor
        return self.writer.encode_transform(name, tensor)

    def _encode_kv_scale(self, name: str, scale: Tensor) -> Stored:
        if self.writer.encode_kv_scale is None:
            raise UnsupportedError(f"the {self.dialect.name} dialect has no place for {name}")
        self.kv_scales[name] = scale
        return self._new(self.writer.encode_kv_scale(name, scale.clone()))

    def finish(self, config: Settings, facts: ModelFacts) -> Settings:
        """`config` with the settings that describe what was stored. Warns of what will be read differently."""
        for change, name in self._changes.items():
            message = f"{self.dialect.name} cannot say {change} (first for {name}); the weights are exact"
            warn(message)
        if not (self.schemes or self.kv_scales):
            return config
        dense = {name: shape for name, shape in self.shapes.items() if layer_of(name) not in self.schemes}
        matrices = {layer_of(name) for name, shape in dense.items() if len(shape) == 2}
        stacks = (_DENSE_STACK.fullmatch(name) for name, shape in dense.items() if len(shape) == 3)
        # DBRX's stacks are matrices. Unlike a layer's, they are not called `weight`.
        whole = {name for name, shape in self.shapes.items() if len(shape) == 3 or name in self.schemes}
        layers = Layers(
            self.schemes,
            ignore=sorted((matrices | facts.dense_layers | {"lm_head"}) - self.schemes.keys()),
            dense_experts=sorted({found[1] or f"{found[2]}.experts" for found in stacks if found}),
            stacks=[name for name in self.shapes if name in whole and name not in dense],
            embeddings=facts.embeddings,
            heads=facts.heads | {"lm_head"},
            rearranged=facts.rearranged & self.schemes.keys(),
            stacks_experts=facts.stacks_experts,
            merges_experts=facts.merges_experts,
            with_factors=self.with_factors,
            rotations=self._rotations,
            kv_scales=self.kv_scales,
            is_multimodal="text_config" in config,
        )
        described = dict(config)
        if self.writer.describe is not None:
            self._warn_of_misreadings()
            described["quantization_config"] = self.writer.describe(layers) | self._bounds_setting()
        elif self._bounds_setting():
            warn(f"{self.dialect.name} cannot say a bound on inputs, so {BOUND} is dropped; the weights are exact")
        if misread := self.writer.misreading(layers):
            misreading.mark(described, misread)
        self.misread = misread if "model_type" in config else None
        return described

    def _bounds_setting(self) -> Settings:
        distinct = set(self._bounds.values())
        if distinct <= {None}:
            return {}
        return {BOUND: distinct.pop() if len(distinct) == 1 else {k: v for k, v in self._bounds.items() if v}}

    def _warn_of_misreadings(self) -> None:
        scales = self._global_scales
        if unshared := [group for group in fused_groups(scales) if len({scales[name] for name in group}) > 1]:
            warn(
                f"{unshared[0][0]} and the layers fused with it have different NVFP4 global scales, which vLLM "
                "misreads; quantizing them in one call, or with `narrowcast convert`, gives them one"
            )
        if ragged := [name for name in self.shapes if self._ends_inside_a_block(name)]:
            warn(
                f"the rows of {ragged[0]} and its like ({len(ragged)} in all) end inside a block, so only narrowcast "
                "can open this checkpoint; skip those layers for other runtimes"
            )

    def _ends_inside_a_block(self, name: str) -> bool:
        scheme = self.schemes.get(layer_of(name))
        return scheme is not None and not fills_blocks(scheme.weights, self.shapes[name][-1])

    def _new(self, stored: Stored) -> Stored:
        if repeated := self._names & stored.keys():
            raise UnsupportedError(f"two tensors would be stored as {min(repeated)}; rename the model's own")
        self._names.update(stored)
        return stored

    def _packed(self, name: str, weight: QTensor, recipe: Recipe | None) -> Stored:
        wanted = Scheme(weight.format, recipe and recipe.format, recipe is not None and recipe.scale is not None)
        self.schemes[layer_of(name)] = scheme = self.writer.nearest_scheme(wanted)
        self.shapes[name] = tuple(weight.shape)
        if scheme.activations:
            self._bounds[layer_of(name)] = recipe.bound if recipe else None
        if scheme != wanted:
            self._changes.setdefault(f"{in_words(wanted)}, so it says {in_words(scheme)}", name)
        if weight.global_scale is not None:
            self._global_scales[layer_of(name)] = tuple(weight.global_scale.flatten().tolist())
        scale = _input_scale(name, weight, recipe) if scheme.is_static else None
        return self.writer.encode(name, weight, scheme, scale)

    def _storable(self, name: str, weight: QTensor) -> QTensor:
        """[..., N, K], canonical, on the CPU, and with one scale a matrix wherever the format promises that."""
        self.check_format(weight.format, name)
        parts = canonical_parts(weight).map(Tensor.cpu)
        if obstacle := self.obstacle(weight.format, parts.shape):
            raise UnsupportedError(f"{name} {obstacle}; leave that layer unquantized")
        parts = self._with_usual_scales(name, parts)
        if parts.scales.numel():
            check_scales(parts.scales, parts.format, name)
        return wrap(parts, -1, weight.dtype)

    def _with_usual_scales(self, name: str, parts: Parts) -> Parts:
        format, rows = parts.format, parts.row_scales
        if rows is None or not rows.numel():
            return parts
        if format.reach != "row" and rows.allclose(rows[..., :1, :], rtol=0, atol=0, equal_nan=True):
            return parts.with_row_scales(multiplier(rows[..., 0, 0], f"the scale of {name}"))
        if format.has_global_scale:
            raise UnsupportedError(f"{name} has a global scale for each row, but dialects hold one a matrix")
        by_row = FORMATS[f"fp8_{format.element.name}:row"]
        self.check_format(by_row.name, name)
        return parts._replace(format=by_row, scales=rows)


def fills_blocks(format: str, columns: int) -> bool:
    """Other runtimes need whole MX and NVFP4 blocks."""
    return FORMATS[format].scale_type == "float32" or columns % FORMATS[format].block_cols == 0


def parted(groups: Iterable[Stored]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, and the metadata."""
    stored = {name: value for group in groups for name, value in group.items()}
    tensors = {name: value for name, value in stored.items() if not isinstance(value, str)}
    return tensors, {name: value for name, value in stored.items() if isinstance(value, str)}


def in_words(scheme: Scheme) -> str:
    kind = "static" if scheme.is_static else "dynamic"
    return f"{scheme.weights} with {f'{kind} {scheme.activations}' if scheme.activations else 'unquantized'} inputs"


def _input_scale(name: str, weight: QTensor, recipe: Recipe | None) -> Tensor:
    assert recipe is not None and recipe.scale is not None
    if recipe.scale.numel() not in (1, weight.shape[:-2].numel()):
        raise UnsupportedError(f"the input of {name} has several static scales, but dialects hold one")
    return recipe.scale.cpu().flatten().squeeze()
