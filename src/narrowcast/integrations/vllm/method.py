"""What the methods of vLLM's linear layers and experts share: from the matrices that it hands over, to running weights.

Dense ones are rounded here and not as they are read, since a trainer sends its tensors straight to the layers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat

import torch
from torch import Tensor, nn

from narrowcast.checkpoints.contents import Contents
from narrowcast.errors import ArgumentError, UnsupportedError
from narrowcast.formats.parts import Parts
from narrowcast.formats.surgery import cut, has_exact_columns, join, scaled_by_row
from narrowcast.integrations.vllm.parameters import register_packed
from narrowcast.integrations.vllm.weights import Options, RunningWeight
from narrowcast.models.weights import Rounding
from narrowcast.tensor import QTensor, canonical_parts
from narrowcast.weights.recipes import RecipeChooser
from narrowcast.weights.sources import own_sources
from narrowcast.weights.stream import Place, stream

Olds = Iterator[RunningWeight | None]


@dataclass(eq=False)
class QuantMethod:
    """Serves one layer. vLLM calls `create_weights`, the placeholders' loaders, `process_weights_after_loading`."""

    name: str
    format: str | None  # for matrices that arrive dense
    chooser: RecipeChooser
    options: Options = field(default_factory=Options)

    def __post_init__(self) -> None:
        self.weights: list[RunningWeight] = []

    def build(self, layer: nn.Module, olds: Olds) -> list[RunningWeight] | None:
        """From what has been received, each to replace the next of `olds`. None if a reload brought nothing."""
        raise NotImplementedError

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        built = self.build(layer, chain(self.weights, repeat(None)))
        if built and self.weights:
            self._overwrite(built)
        self.weights = self.weights or built or []
        register_packed(layer, (tensor for weight in self.weights for tensor in weight.tensors))

    @torch.inference_mode()
    def _overwrite(self, new: list[RunningWeight]) -> None:
        """CUDA graphs hold the running weights' addresses. All of them change, or none."""
        targets, sources = ([tensor for each in weights for tensor in each.tensors] for weights in (self.weights, new))
        if repr(self.weights) != repr(new) or [each.shape for each in targets] != [each.shape for each in sources]:
            raise UnsupportedError(
                f"cannot reload {self.name} in place, since its new weights or their scales need other memory: it "
                f"holds {self.weights}, and was given {new}. Start vLLM again"
            )
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)

    def rounded(self, matrices: Sequence[Tensor], like: Tensor) -> list[Tensor]:
        """Whole, so that every rank gets the values of `narrowcast.load`. They share NVFP4's global scale."""
        if self.format is None:
            return list(matrices)
        own = {str(id(each)): each for each in matrices}
        roundings, place = dict.fromkeys(own, Rounding(self.format, -1)), Place(like.device, like.dtype)
        dense = own_sources(Contents({key: each for key, each in own.items() if not isinstance(each, QTensor)}))
        for (key,), tensor, _, _ in stream(dense, roundings, lambda _: place, are_fused=len(dense) > 1):
            own[key] = tensor
        return [own[str(id(each))] for each in matrices]

    def share(self, weight: Tensor, rows: slice, rank: int, ranks: int) -> Parts:
        """These rows of a quantized matrix, and of its columns the share of one among `ranks`."""
        assert isinstance(weight, QTensor)
        if weight.block_dim != -1:
            raise UnsupportedError(f"vLLM transposes the weight of {self.name}, whose scales then run the wrong way")
        parts = canonical_parts(weight)
        format, columns = parts.format, parts.shape[1] // ranks
        # Every rank asks about all shares, so that all fail alike and none waits for another.
        is_exact = all(has_exact_columns(format, each * columns, (each + 1) * columns) for each in range(ranks))
        if format.reach == "block" and not is_exact:
            raise UnsupportedError(
                f"{self.name} cannot be split {ranks} ways: each rank would get {columns} of its {parts.shape[1]} "
                f"columns, which cuts the blocks of {format.block_cols} that share a scale in {format.name}. Choose a "
                f"--tensor-parallel-size that leaves a multiple of {format.block_cols}, or pipeline or expert "
                "parallelism"
            )
        return cut(cut(parts, 0, rows.start, rows.stop), 1, rank * columns, (rank + 1) * columns)

    def joined(self, shares: Sequence[Parts], device: torch.device) -> Parts:
        """One copy on the device, along the first dimension."""
        try:
            whole = join([share.map(lambda part: part.to(device)) for share in shares], 0)
        except ArgumentError as error:
            raise UnsupportedError(f"the weights of {self.name} run as one, but differ in format: {error}") from error
        # Each share gets room for a scale of its own even if all are equal now, since a reload may change that.
        return scaled_by_row(whole) if len(shares) > 1 and whole.format.has_row_scale else whole
