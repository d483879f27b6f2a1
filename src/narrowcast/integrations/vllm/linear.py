"""The method of vLLM's linear layers and output heads. vLLM calls create_weights, then the loader, process, apply."""

import itertools
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from narrowcast.errors import CheckpointError
from narrowcast.formats.surgery import padded
from narrowcast.integrations.vllm.checkpoint import inputs_of
from narrowcast.integrations.vllm.parameters import add_placeholder, register_decoded, register_packed
from narrowcast.integrations.vllm.shards import joined, share_of
from narrowcast.integrations.vllm.weights import Options, PackedWeight, PlainWeight, overwrite, running_recipe
from narrowcast.models.weights import Rounding, quantized_weights
from narrowcast.tensor import QTensor
from narrowcast.weights.recipes import RecipeChooser


class Piece(NamedTuple):
    """Rows of a checkpoint's whole weight, and where they start in this rank's."""

    at: int
    source: Tensor
    rows: slice


class Segment(NamedTuple):
    """Adjacent rows that one matmul serves. There is one, unless q, k and v, say, differ in format or in input."""

    weight: PackedWeight | PlainWeight
    factors: Tensor | None

    @property
    def tensors(self) -> list[Tensor | None]:
        return [*self.weight.tensors, self.factors]

    @property
    def format(self) -> str:
        return self.weight.format

    def decoded(self) -> Tensor:
        """The matrix that an unscaled input meets."""
        stored = self.weight.weight
        values = stored.dequantize(torch.float32) if isinstance(stored, QTensor) else stored
        return (values if self.factors is None else values * self.factors).to(stored.dtype)

    def __repr__(self) -> str:
        return repr(self.weight) + ("" if self.factors is None else ", scaled input")


class LinearMethod:
    """Serves one layer. Weights that arrive unquantized are rounded to `format`, if there is one.

    With `decodes`, the layer keeps the same values as a plain matrix, where vLLM's own code can read them.
    """

    def __init__(
        self,
        name: str,
        format: str | None,
        chooser: RecipeChooser,
        options: Options | None = None,
        decodes: bool = False,
    ) -> None:
        self.name, self.format, self.chooser, self.options = name, format, chooser, options or Options()
        self.decodes = decodes
        self.place_rows: Callable[..., None] | None = None  # a model's own loader, in place of its layer's
        self.pieces: list[Piece] = []
        self.weights: list[Segment] = []

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self.rows, self.columns, self.all_columns = sum(output_partition_sizes), input_size_per_partition, input_size
        add_placeholder(layer, self.name, "weight", params_dtype, _receive, self.rows)

    def adopt_loader(self, layer: Any) -> None:
        """A model has replaced our loader by one that only picks and places rows. It gets their numbers from now on."""
        self.place_rows, layer.weight.weight_loader = layer.weight.weight_loader, MethodType(_receive, layer)

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        """The head gets a packed copy of whatever the embedding is given."""
        vars(embed_tokens)["tied_head"] = layer  # not as a submodule
        embed_tokens.weight.weight_loader = MethodType(_receive_for_both, embed_tokens)
        return layer

    def receive(self, layer: Any, param: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> None:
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

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.pieces or not self.weights:
            self._pack(layer)
        first, *others = self.weights
        if isinstance(first.weight, PlainWeight) and not others:
            register_decoded(layer, first.weight.weight)
        else:
            register_packed(layer, (tensor for segment in self.weights for tensor in segment.tensors))

    def _pack(self, layer: Any) -> None:
        pieces, self.pieces = sorted(self.pieces, key=lambda piece: piece.at), []
        # vLLM pads a head's vocabulary with zeros.
        expected = getattr(layer, "num_org_embeddings_per_partition", self.rows)
        ends = list(itertools.accumulate(piece.rows.stop - piece.rows.start for piece in pieces))
        if [0, *ends] != [*(piece.at for piece in pieces), expected] or not pieces:
            raise CheckpointError(f"{self.name} needs {expected} rows, but the checkpoint gave it {max([0, *ends])}")
        groups = [list(group) for _, group in itertools.groupby(self._rounded(pieces, layer.weight), _kind)]
        paddings = [0] * (len(groups) - 1) + [self.rows - expected]
        olds = itertools.chain((segment.weight for segment in self.weights), itertools.repeat(None))
        segments = [self._segment(layer, *each) for each in zip(groups, paddings, olds, strict=False)]
        if self.decodes:
            segments = [Segment(PlainWeight(torch.cat([segment.decoded() for segment in segments])), None)]
        if self.weights:
            overwrite(self.name, self.weights, segments)
        else:
            self.weights = segments

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if not torch.compiler.is_compiling() and bias is None and self._is_read_back(x):
            matrices = [segment.decoded() for segment in self.weights]
            return (matrices[0] if len(matrices) == 1 else torch.cat(matrices)).T.to(x.dtype)
        outputs, start = [], 0
        for weight, factors in self.weights:
            own_bias = bias if bias is None or len(self.weights) == 1 else bias[start : start + weight.shape[0]]
            scaled = x if factors is None else x * factors
            outputs.append(weight.multiply(scaled, own_bias, weight.scale, self.options))
            start += weight.shape[0]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)

    def _is_read_back(self, x: Tensor) -> bool:
        """vLLM asks for a layer's weight by applying it to the identity matrix, which must not be quantized."""
        if x.shape != (self.columns, self.columns) or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            return False
        return bool((x.diagonal() == 1).all()) and int(x.count_nonzero()) == self.columns

    def _rounded(self, pieces: list[Piece], like: Tensor) -> list[Piece]:
        """As in `narrowcast.load`, the parts of a layer share NVFP4's global scale, and no other."""
        if self.format is None:
            return pieces
        plain = {str(id(piece.source)): piece.source for piece in pieces if not isinstance(piece.source, QTensor)}
        roundings = dict.fromkeys(plain, Rounding(self.format, -1))
        rounded = dict(quantized_weights(roundings, lambda key: plain[key].to(like), are_fused=True))
        return [piece._replace(source=rounded.get(str(id(piece.source)), piece.source)) for piece in pieces]

    def _segment(self, layer: Any, pieces: list[Piece], padding: int, old: object) -> Segment:
        like, first, ranks = layer.weight, pieces[0].source, self.all_columns // self.columns
        rank = layer.tp_rank if ranks > 1 else 0
        columns = slice(rank * self.columns, (rank + 1) * self.columns)
        if not isinstance(first, QTensor):
            plain = torch.cat([piece.source[piece.rows, columns].to(like) for piece in pieces])
            return Segment(PlainWeight(F.pad(plain, (0, 0, 0, padding))), None)
        shares = [share_of(self.name, source, rows, rank, ranks) for _, source, rows in pieces]  # type: ignore[arg-type]
        parts = joined(self.name, shares, like.device)
        recipe, factors = inputs_of(first)
        recipe = running_recipe(self.chooser, recipe, "linear", first.format, like.device)
        if recipe is not None and recipe.scale is not None and not recipe.scale > 0:  # calibration never reached it
            recipe = recipe._replace(scale=None)
        parts = padded(parts, 0, padding) if padding else parts
        weight = PackedWeight(parts, like.dtype, recipe, old)
        return Segment(weight, None if factors is None else factors.flatten()[columns].to(like, copy=True))


def _receive(layer: Any, param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> None:
    layer.quant_method.receive(layer, param, loaded_weight, *args, **kwargs)


def _receive_for_both(embedding: Any, param: Tensor, loaded_weight: Tensor) -> None:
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


def _kind(piece: Piece) -> tuple[Any, ...]:
    """Equal for pieces that can be multiplied as one."""
    recipe, factors = inputs_of(piece.source)
    values = (None if each is None else each.tolist() for each in (recipe and recipe.scale, factors))
    return getattr(piece.source, "format", None), recipe and (recipe.format, recipe.bound), *values
