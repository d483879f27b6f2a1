"""The method of vLLM's linear layers and output heads."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from narrowcast.errors import CheckpointError
from narrowcast.formats.surgery import padded
from narrowcast.integrations.vllm.checkpoint import inputs_of
from narrowcast.integrations.vllm.method import Olds, QuantMethod
from narrowcast.integrations.vllm.parameters import add_placeholder, register_decoded
from narrowcast.integrations.vllm.weights import PackedWeight, RunningWeight
from narrowcast.tensor import QTensor

if TYPE_CHECKING:
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding


class Piece(NamedTuple):
    """Rows of a checkpoint's whole weight, and where they start in this rank's."""

    at: int
    source: Tensor
    rows: slice


@dataclass(eq=False)
class LinearMethod(QuantMethod):
    """It has one weight, unless q, k and v, say, differ in format or in input."""

    decodes: bool = False  # whether it keeps the values as a plain matrix, where vLLM's own code can read them
    place_rows: Callable[..., None] | None = None  # a model's own loader, in place of its layer's

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: object,
    ) -> None:
        self.rows, self.columns, self.all_columns = sum(output_partition_sizes), input_size_per_partition, input_size
        self.pieces: list[Piece] = []
        add_placeholder(layer, self.name, "weight", params_dtype, _receive, self.rows)

    def adopt_loader(self, layer: "LinearBase") -> None:
        """A model has replaced our loader by one that only picks and places rows. It gets their numbers from now on."""
        self.place_rows, layer.weight.weight_loader = layer.weight.weight_loader, MethodType(_receive, layer)

    def tie_weights(self, layer: nn.Module, embed_tokens: "VocabParallelEmbedding") -> nn.Module:
        """The head gets a packed copy of whatever the embedding is given."""
        vars(embed_tokens)["tied_head"] = layer  # not as a submodule
        embed_tokens.weight.weight_loader = MethodType(_receive_for_both, embed_tokens)
        return layer

    def receive(self, layer: "LinearBase", param: Tensor, weight: Tensor, *args: object, **kwargs: object) -> None:
        """The layer knows which rows are this rank's, and where they go. It shows us, by loading their numbers."""
        if weight.ndim != 2 or weight.shape[1] != self.all_columns:
            raise CheckpointError(f"{self.name} has {self.all_columns} inputs, but its weight is {tuple(weight.shape)}")
        numbers = nn.Parameter(torch.zeros(self.rows, 1, dtype=torch.int64, device="cpu"), requires_grad=False)
        vars(numbers)["output_dim"] = 0
        place_rows = self.place_rows or layer.weight_loader
        try:
            place_rows(numbers, torch.arange(1, len(weight) + 1, device="cpu")[:, None], *args, **kwargs)
        except (AssertionError, RuntimeError) as error:
            raise CheckpointError(f"a weight of shape {tuple(weight.shape)} does not fit {self.name}") from error
        if not param.is_meta:  # else it is a reload's rehearsal
            self.pieces += [Piece(at, weight, rows) for at, rows in _runs(numbers.flatten() - 1)]

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        super().process_weights_after_loading(layer)
        if len(self.weights) == 1 and not isinstance(self.weights[0], PackedWeight):
            register_decoded(layer)

    def build(self, layer: "LinearBase", olds: Olds) -> list[RunningWeight] | None:
        pieces, self.pieces = sorted(self.pieces, key=lambda piece: piece.at), []
        if self.weights and not pieces:
            return None
        expected = getattr(layer, "num_org_embeddings_per_partition", self.rows)  # vLLM pads a head with zeros
        ends = list(itertools.accumulate(piece.rows.stop - piece.rows.start for piece in pieces))
        if [0, *ends] != [*(piece.at for piece in pieces), expected] or not pieces:
            raise CheckpointError(f"{self.name} needs {expected} rows, but the checkpoint gave it {max([0, *ends])}")
        rounded = self.rounded([piece.source for piece in pieces], layer.weight)
        pieces = [piece._replace(source=source) for piece, source in zip(pieces, rounded, strict=True)]
        groups = [list(group) for _, group in itertools.groupby(pieces, _kind)]
        paddings = [0] * (len(groups) - 1) + [self.rows - expected]
        weights = [self._weight(layer, *each) for each in zip(groups, paddings, olds, strict=False)]
        return [RunningWeight(torch.cat([each.decoded() for each in weights]))] if self.decodes else weights

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if not torch.compiler.is_compiling() and bias is None and self._is_read_back(x):
            return torch.cat([weight.decoded() for weight in self.weights]).T.to(x.dtype)
        if len(self.weights) == 1:
            return self.weights[0].multiply(x, bias, self.options)
        sizes = [weight.rows for weight in self.weights]
        pairs = zip(self.weights, [None] * len(sizes) if bias is None else bias.split(sizes), strict=True)
        return torch.cat([weight.multiply(x, own_bias, self.options) for weight, own_bias in pairs], -1)

    def _is_read_back(self, x: Tensor) -> bool:
        """vLLM asks for a layer's weight by applying it to the identity matrix, which must not be quantized."""
        if x.shape != (self.columns, self.columns) or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            return False
        return bool((x.diagonal() == 1).all()) and int(x.count_nonzero()) == self.columns

    def _weight(
        self, layer: "LinearBase", pieces: list[Piece], padding: int, old: RunningWeight | None
    ) -> RunningWeight:
        like, ranks = layer.weight, self.all_columns // self.columns
        rank = layer.tp_rank if ranks > 1 else 0
        columns = slice(rank * self.columns, (rank + 1) * self.columns)
        if not isinstance(pieces[0].source, QTensor):
            plain = torch.cat([source[rows, columns].to(like) for _, source, rows in pieces])
            return RunningWeight(F.pad(plain, (0, 0, 0, padding)))
        parts = self.joined([self.share(source, rows, rank, ranks) for _, source, rows in pieces], like.device)
        recipe, factors = inputs_of(pieces[0].source)
        factors = None if factors is None else factors.flatten()[columns].to(like, copy=True)
        parts = padded(parts, 0, padding) if padding else parts
        return PackedWeight(parts, like.dtype, self.chooser, recipe, factors, old)


def _receive(layer: "LinearBase", param: Tensor, loaded_weight: Tensor, *args: object, **kwargs: object) -> None:
    layer.quant_method.receive(layer, param, loaded_weight, *args, **kwargs)


def _receive_for_both(embedding: "VocabParallelEmbedding", param: Tensor, loaded_weight: Tensor) -> None:
    embedding.weight_loader(param, loaded_weight)
    if not param.is_meta:
        receiver = embedding.tied_head.weight
        receiver.weight_loader(receiver, loaded_weight)


def _runs(sources: Tensor) -> list[tuple[int, slice]]:
    """Where each run of consecutive rows starts, and those rows. -1 is no row; if all are, one run is empty."""
    (filled,) = (sources >= 0).nonzero(as_tuple=True)
    if not len(filled):
        return [(0, slice(0, 0))]
    rows = sources[filled]
    breaks = ((filled.diff() != 1) | (rows.diff() != 1)).nonzero().flatten() + 1
    bounds = itertools.pairwise([0, *breaks.tolist(), len(rows)])
    return [(int(filled[start]), slice(int(rows[start]), int(rows[stop - 1]) + 1)) for start, stop in bounds]


def _kind(piece: Piece) -> tuple[object, ...]:
    """Equal for pieces that can be multiplied as one."""
    recipe, factors = inputs_of(piece.source)
    values = (None if each is None else each.tolist() for each in (recipe and recipe.scale, factors))
    return getattr(piece.source, "format", None), recipe and (recipe.format, recipe.bound), *values
