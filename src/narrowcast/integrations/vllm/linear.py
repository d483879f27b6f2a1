"""The method of vLLM's linear layers and output heads. vLLM calls create_weights, then the loader, process, apply."""

import itertools
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from narrowcast.errors import CheckpointError
from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.surgery import padded
from narrowcast.integrations.vllm.feed import inputs_of
from narrowcast.integrations.vllm.held import HeldWeight, PlainWeight, overwrite
from narrowcast.integrations.vllm.shards import add_receiver, joined, rounded_together, share_of
from narrowcast.tensor import QTensor
from narrowcast.weights.recipes import RecipeChooser


class Piece(NamedTuple):
    """Rows of a checkpoint's whole weight, and where they start in this rank's."""

    at: int
    source: Tensor
    rows: slice


class Segment(NamedTuple):
    """Adjacent rows that one matmul serves. There is one, unless q, k and v, say, differ in format or in input."""

    weight: Any
    factors: Tensor | None

    @property
    def tensors(self) -> list[Tensor | None]:
        return [*self.weight.tensors, self.factors]

    @property
    def format(self) -> str:
        return self.weight.format  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return repr(self.weight) + ("" if self.factors is None else ", scaled input")


class LinearMethod:
    """Serves one layer. Weights that arrive unquantized are rounded to `format`, if there is one."""

    def __init__(self, name: str, format: str | None, chooser: RecipeChooser, batch_invariant: bool = False) -> None:
        self.name, self.format, self.chooser, self.batch_invariant = name, format, chooser, batch_invariant
        self.pieces: list[Piece] = []
        self.held: list[Segment] = []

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
        add_receiver(layer, "weight", params_dtype, _receive, self.rows)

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
        try:
            layer.weight_loader(numbers, torch.arange(1, len(weight) + 1, device="cpu")[:, None], *args, **kwargs)
        except (AssertionError, RuntimeError) as error:
            raise CheckpointError(f"a weight of shape {tuple(weight.shape)} does not fit {self.name}") from error
        if not param.is_meta:  # else it is a reload's rehearsal
            self.pieces += [Piece(at, weight, rows) for at, rows in _runs(numbers.flatten() - 1)]

    def process_weights_after_loading(self, layer: Any) -> None:
        pieces, self.pieces = sorted(self.pieces, key=lambda piece: piece.at), []
        if self.held and not pieces:
            return
        # vLLM pads a head's vocabulary with zeros.
        expected = getattr(layer, "num_org_embeddings_per_partition", self.rows)
        ends = list(itertools.accumulate(piece.rows.stop - piece.rows.start for piece in pieces))
        if [0, *ends] != [*(piece.at for piece in pieces), expected] or not pieces:
            raise CheckpointError(f"{self.name} needs {expected} rows, but the checkpoint gave it {max([0, *ends])}")
        groups = [list(group) for _, group in itertools.groupby(self._rounded(pieces, layer.weight), _kind)]
        paddings = [0] * (len(groups) - 1) + [self.rows - expected]
        olds = itertools.chain((segment.weight for segment in self.held), itertools.repeat(None))
        segments = [self._segment(layer, *each) for each in zip(groups, paddings, olds, strict=False)]
        if self.held:
            overwrite(self.name, self.held, segments)
        else:
            self.held = segments

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        outputs, start = [], 0
        for weight, factors in self.held:
            own_bias = bias if bias is None or len(self.held) == 1 else bias[start : start + weight.shape[0]]
            scaled = x if factors is None else x * factors
            outputs.append(weight.multiply(scaled, own_bias, weight.scale, self.batch_invariant))
            start += weight.shape[0]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)

    def _rounded(self, pieces: list[Piece], like: Tensor) -> list[Piece]:
        """As in `narrowcast.load`, the parts of a layer share NVFP4's global scale, and no other."""
        plain = {id(piece.source): piece.source for piece in pieces if not isinstance(piece.source, QTensor)}
        if self.format is None or not plain:
            return pieces
        groups = [list(plain)] if FORMATS[self.format].has_global_scale else [[key] for key in plain]
        rounded: dict[int, Tensor] = {}
        for keys in groups:
            rounded |= zip(keys, rounded_together([plain[key] for key in keys], self.format, like), strict=True)
        return [piece._replace(source=rounded.get(id(piece.source), piece.source)) for piece in pieces]

    def _segment(self, layer: Any, pieces: list[Piece], padding: int, old: Any) -> Segment:
        like, first, ranks = layer.weight, pieces[0].source, self.all_columns // self.columns
        rank = layer.tp_rank if ranks > 1 else 0
        columns = slice(rank * self.columns, (rank + 1) * self.columns)
        if not isinstance(first, QTensor):
            plain = torch.cat([piece.source[piece.rows, columns].to(like) for piece in pieces])
            return Segment(PlainWeight(F.pad(plain, (0, 0, 0, padding))), None)
        shares = [share_of(self.name, source, rows, rank, ranks) for _, source, rows in pieces]  # type: ignore[arg-type]
        parts = joined(self.name, shares, like.device)
        recipe, factors = inputs_of(first)
        activations, scale = self.chooser.running(recipe, "linear", first.format, like.device)
        is_calibrated = scale is not None and bool(scale > 0)
        parts = padded(parts, 0, padding) if padding else parts
        weight = HeldWeight(parts, like.dtype, activations, scale if is_calibrated else None, old)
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
    return getattr(piece.source, "format", None), recipe and recipe.format, *values
