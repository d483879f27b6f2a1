"""transformers renames, splits and joins tensors between a file and its model. Follow that both ways."""

import copy
import functools
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, TypeGuard, cast

import torch
from torch import Tensor, nn

from narrowcast import extras
from narrowcast.checkpoints import stacks
from narrowcast.checkpoints.contents import Contents
from narrowcast.checkpoints.writing import ModelFacts
from narrowcast.errors import CheckpointError, UnsupportedError
from narrowcast.models.experts import expert_weights
from narrowcast.models.weights import owner_of, weight_dims
from narrowcast.tensor import QTensor
from narrowcast.weights.sources import Source, add_source, on_meta, sources_of, tie_roots

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.core_model_loading import WeightConverter, WeightTransform

# What transformers does to make one parameter of separate experts: stack each projection, then join gate and up.
_EXPERT_MERGES = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


def is_a(model: nn.Module, class_name: str) -> bool:
    """Without importing the library that has the class."""
    return any(kind.__name__ == class_name for kind in type(model).__mro__)


def is_transformers(model: nn.Module) -> "TypeGuard[PreTrainedModel]":
    return is_a(model, "PreTrainedModel")


def in_layer_order(name: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in name.split(".")]


def _loading() -> ModuleType:
    return extras.require("transformers.core_model_loading", "transformers")


def _conversions(model: nn.Module, add_legacy: bool = True) -> "list[WeightTransform]":
    if not is_transformers(model):
        return []
    mapping = extras.require("transformers.conversion_mapping", "transformers")
    return list(mapping.get_model_conversion_mapping(model, add_legacy=add_legacy))


def _steps(conversion: "WeightTransform | None") -> list[tuple[str, int | None]]:
    """Empty for a renaming."""
    return [(type(step).__name__, getattr(step, "dim", None)) for step in getattr(conversion, "operations", ())]


def _only_transposes(conversion: "WeightTransform | None") -> bool:
    return all(name == "Transpose" for name, _ in _steps(conversion))


class FromFiles:
    """Where a file's tensors go in a model, which may be on the meta device."""

    def __init__(self, model: nn.Module, conversions: "list[WeightTransform] | None" = None) -> None:
        self.model, self.state = model, model.state_dict(keep_vars=True)
        self.ties: dict[str, str] = dict(getattr(model, "all_tied_weights_keys", {}))
        self.roots = tie_roots(self.state, self.ties)
        conversions = _conversions(model) if conversions is None else conversions
        self._renamings = [each for each in conversions if not _steps(each)]
        self._converters = [cast("WeightConverter", each) for each in conversions if _steps(each)]
        self._by_pattern = {pattern: each for each in self._converters for pattern in each.source_patterns}
        self._rename = _loading().rename_source_key if is_transformers(model) else None

    def rename(self, name: str) -> tuple[str, str | None]:
        """The model's name for it, and the pattern of the converter that takes it."""
        if self._rename is None:
            return name, None
        key, pattern = self._rename(name, self._renamings, self._converters, self.model.base_model_prefix, self.state)
        return (name, None) if key not in self.state and name in self.state else (key, pattern)

    def reorders(self, name: str) -> bool:
        return not _only_transposes(self._by_pattern.get(self.rename(name)[1] or ""))

    def sources(self, contents: Contents) -> dict[str, Source]:
        """By the parameter's key, for all the tensors that the model has a place for."""
        renamed, converted = [], dict[str, dict[str, str]]()
        for name in sorted(contents.tensors, key=in_layer_order):
            key, pattern = self.rename(name)
            if pattern is None or key not in self.state:
                renamed.append(name)
            else:
                converted.setdefault(key, {})[name] = pattern
        sources = sources_of(self.model, contents, renamed, lambda name: self.rename(name)[0])
        for key, patterns in converted.items():
            for source in self._converted_sources(key, patterns, contents):
                add_source(sources, source)
        return sources

    def _converted_sources(self, key: str, patterns: dict[str, str], contents: Contents) -> Iterator[Source]:
        """Several if the converter splits a tensor. `patterns` has, for each tensor, the one that takes it."""
        names, converter = list(patterns), self._by_pattern[next(iter(patterns.values()))]
        if _steps(converter) in _EXPERT_MERGES:
            names.sort(key=lambda name: converter.source_patterns.index(patterns[name]))
            yield Source(self.model, key, contents, names, are_experts=True)
            return
        if _only_transposes(converter) and isinstance(contents.tensors[names[0]], QTensor):
            yield from (Source(self.model, key, contents, [name]) for name in names)  # it is read as [N, K] anyway
            return

        def convert(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            fresh = copy.deepcopy(converter)
            for name, pattern in patterns.items():
                fresh.add_tensor(key, name, pattern, tensors[name])  # type: ignore[arg-type]
            made = fresh.convert(key, model=self.model, config=self.model.config)
            return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

        def make(own_key: str, tensors: Mapping[str, Tensor]) -> Tensor:
            return convert(tensors)[own_key]

        try:
            keys = convert(on_meta({name: contents.tensors[name] for name in names}))
        except (RuntimeError, ValueError, IndexError, KeyError) as error:
            raise CheckpointError(f"{names[0]} does not make {key}: {error}") from error
        for each in filter(self.state.__contains__, keys):
            yield Source(self.model, each, contents, names, convert=functools.partial(make, each))


class Withheld(list["WeightTransform"]):
    """A model's conversions, which save_pretrained sees as none: the tensors that we give it have their final names."""

    def __init__(self, withheld: "list[WeightTransform] | None" = None) -> None:
        self.withheld = withheld


class ToFiles:
    """What a model's tensors are called in a file.

    Packed weights are renamed, and experts taken apart. Any other conversion that would touch one is left
    out, so that all of its tensors keep the model's names, which transformers reads as well.
    """

    def __init__(self, model: nn.Module, packed_keys: Iterable[str]) -> None:
        self._model, self._packed, self._rearranged = model, list(packed_keys), set[str]()
        conversions = getattr(model, "_weight_conversions", None)
        conversions = conversions.withheld if isinstance(conversions, Withheld) else conversions
        if conversions is None:  # as transformers chooses them for a model that it did not load
            usual = _conversions(model, add_legacy=False)
            conversions = [each for each in usual if type(each).__name__ != "PrefixChange"]
        self._renamings = [each for each in conversions if not _steps(each)]
        self._for_plain, self._for_experts, self._merged = list(conversions), list(self._renamings), set[str]()
        for converter in filter(_steps, conversions):
            reverse = converter.reverse_transform()
            touched = [key for key in self._packed if reverse.rename_source_key(key)[1] is not None]
            if _steps(converter) in _EXPERT_MERGES:
                self._for_experts.append(converter)
                self._merged.update(touched)
                continue
            self._rearranged.update(touched)
            if touched and not _only_transposes(converter):
                self._for_plain = [each for each in self._for_plain if each is not converter]
                _check_keeps_its_name(model, touched[0])

    def plain(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._reverted(tensors, self._for_plain)

    def cuts(self, key: str, name: str, shape: tuple[int, ...], source: Source | None = None) -> list[stacks.Cut]:
        """How a packed stack of this [E, N, K] shape, so named in a file, is taken apart; nothing if it stays whole."""
        if len(shape) != 3:
            return []
        if source is not None and source.are_experts:  # they go back under the names that they came with
            return list(stacks.cuts(source.by_expert.values(), shape[1]))
        if key in self._merged:
            # Undoing the conversion on the rows' numbers tells which rows go where.
            numbers = torch.arange(shape[0] * shape[1]).view(*shape[:2], 1).expand(-1, -1, 2)
            pieces = self._reverted({key: numbers}, self._for_experts)
            starts = {each: divmod(int(piece[0, 0]), shape[1]) for each, piece in pieces.items()}
            return [(each, expert, slice(row, row + len(pieces[each]))) for each, (expert, row) in starts.items()]
        # As llm-compressor writes them and vLLM reads them, unless gate and up are interleaved or have biases.
        module = owner_of(self._model, key)[0]
        is_plain = getattr(module, "is_concatenated", True) and not getattr(module, "has_bias", False)
        has_usual_names = weight_dims(module).keys() == stacks.MATRICES.keys() and name.endswith(key[key.rfind(".") :])
        if not (is_transformers(self._model) and is_plain and has_usual_names):
            return []
        return list(stacks.cuts((stacks.matrices_of(name, expert) for expert in range(shape[0])), shape[1]))

    def facts(self, sources: Mapping[str, Source] | None = None) -> ModelFacts:
        """`sources` are those of a file that is being rewritten, whose names and packed weights stay."""
        model = self._model
        packed = {*self._packed, *(key for key, source in (sources or {}).items() if source.format)}
        layers = {
            f"{path}.weight".replace("._orig_mod.", "."): module
            for path, module in model.named_modules(remove_duplicate=False)
            if "weight" in weight_dims(module) and module.get_parameter("weight").ndim == 2
        }
        names = {key: name.removesuffix(".weight") for key, name in self.names(layers, sources).items()}
        head = model.get_output_embeddings() if is_transformers(model) else None
        return ModelFacts(
            # transformers looks a layer up under the model's name for it, vLLM under the file's.
            dense_layers={name for key in layers.keys() - packed for name in (names[key], key.removesuffix(".weight"))},
            embeddings={names[key] for key, module in layers.items() if isinstance(module, nn.Embedding)},
            heads={names[key] for key, module in layers.items() if module is head},
            rearranged={
                names[key] for key in layers if key in self._rearranged or weight_dims(layers[key])["weight"] == -2
            },
            is_tied=any(module is head and key not in packed for key, module in layers.items())
            and bool(getattr(model, "all_tied_weights_keys", None)),
            # transformers gives Llama 4 a module for each expert when it is quantized.
            stacks_experts=any(map(expert_weights, model.modules())) and "llama4" not in type(model).__name__.lower(),
            merges_experts=any(_steps(each) in _EXPERT_MERGES for each in _conversions(model)),
        )

    def names(self, keys: Iterable[str], sources: Mapping[str, Source] | None = None) -> dict[str, str]:
        keys = list(keys)
        renamed = self._reverted({key: torch.tensor(at) for at, key in enumerate(keys)}, self._renamings)
        kept = {key: source.names[0] for key, source in (sources or {}).items() if source.is_one_tensor}
        names = {key: key for key in keys} | {keys[int(at)]: name for name, at in renamed.items()}
        return {key: kept.get(key, name) for key, name in names.items()}

    def _reverted(self, tensors: dict[str, Tensor], conversions: "list[WeightTransform]") -> dict[str, Tensor]:
        if not conversions or not tensors:
            return tensors
        stand_in = object.__new__(type(self._model))
        vars(stand_in).update(vars(self._model), _weight_conversions=conversions)
        return dict(_loading().revert_weight_conversion(stand_in, tensors))


def _check_keeps_its_name(model: nn.Module, key: str) -> None:
    """A few converters take the model's own names too, and would reorder such a weight a second time."""
    if FromFiles(model).reorders(key):
        raise UnsupportedError(f"transformers reorders {key} in its files, so it cannot be saved quantized; skip it")
