"""The trainable counterparts of nn.Linear and of a set of experts, with narrow matmuls."""

from typing import Any

from torch import Tensor, nn

from narrowcast.models.experts import run_experts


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


def experts_forward(module: Any, recipe: str, fast_accumulation: bool, *args: Tensor, **kwargs: Tensor) -> Tensor:
    from narrowcast.ops.training import training_linear

    def project(name: str, rows: Tensor, experts: Tensor, offsets: Tensor) -> Tensor:
        weight = getattr(module, name)
        sums = training_linear(
            rows, weight.mT if module.is_transposed else weight, None, recipe, fast_accumulation, offsets
        )
        if not module.has_bias:
            return sums
        bias: Tensor = getattr(module, f"{name}_bias")
        return sums + bias[experts.clamp(max=len(bias) - 1)].to(sums.dtype)

    return run_experts(module, project, False, *args, **kwargs)
