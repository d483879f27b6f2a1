"""The trainable counterpart of nn.Linear, with narrow matmuls."""

from torch import Tensor, nn


class TrainingLinear(nn.Linear):
    """An nn.Linear with its own full-precision parameters, whose three matmuls follow a recipe."""

    recipe: str
    fast_accumulation: bool

    def forward(self, input: Tensor) -> Tensor:
        if hasattr(self.weight, "placements"):  # a DTensor, whose module only some builds of torch can import
            from narrowcast.distributed.sharded import on_shards

            return on_shards(self._linear, input, self.weight, self.bias)
        return self._linear(input, self.weight, self.bias)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        from narrowcast.ops.training import training_linear  # it loads torch's compiler, which inference should not

        return training_linear(x, weight, bias, self.recipe, self.fast_accumulation)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}"
