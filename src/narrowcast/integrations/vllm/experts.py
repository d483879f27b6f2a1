"""The method of vLLM's mixture-of-experts layers. vLLM routes the tokens, and adds up the ranks' results."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from narrowcast.checkpoints.contents import Recipe
from narrowcast.checkpoints.stacks import joined_recipe
from narrowcast.errors import CheckpointError, UnsupportedError
from narrowcast.formats.parts import Parts
from narrowcast.formats.surgery import with_axis
from narrowcast.integrations.vllm.adapters import AdaptedRows, Adapters
from narrowcast.integrations.vllm.checkpoint import inputs_of
from narrowcast.integrations.vllm.method import Olds, QuantMethod
from narrowcast.integrations.vllm.parameters import add_placeholder
from narrowcast.integrations.vllm.weights import PackedWeight, RunningWeight
from narrowcast.kernels.reference.experts import own_experts
from narrowcast.kernels.reference.linear import EPILOGUES
from narrowcast.models.experts import deal, through_experts, weighted_sum
from narrowcast.ops import step
from narrowcast.tensor import QTensor

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe import RoutedExperts

Received = dict[tuple[int, str], tuple[Tensor, Recipe | None]]  # by this rank's number of the expert, and the matrix

# vLLM's names for an expert's matrices: gate, up and down. gpt-oss has gate and up in one, with their rows in turns.
_GATE, _UP, _DOWN = "w1", "w3", "w2"
_GPT_OSS = {"gpt_oss_w13": _GATE, "gpt_oss_w2": _DOWN}


@dataclass(eq=False)
class ExpertsMethod(QuantMethod):
    """Its weights are two stacks: gate and up, then down."""

    activation: Callable[[Tensor], Tensor] | None = None  # between the two; None is SiLU of the gate times up
    adapters: Adapters | None = None

    def create_weights(
        self,
        layer: "RoutedExperts",
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: object,
    ) -> None:
        config = layer.moe_config
        self.count, self.rank, self.ranks = num_experts, config.tp_rank, config.tp_size
        self.hidden, self.width = hidden_size, intermediate_size_per_partition
        self.first_rows = self.width * (2 if config.is_act_and_mul else 1)
        self.received: Received = {}
        for stem, rows in (("w13", self.first_rows), ("w2", hidden_size)):
            add_placeholder(layer, self.name, f"{stem}_weight", params_dtype, _receive, num_experts * rows)
            bias = None
            if config.has_bias:
                bias = nn.Parameter(torch.zeros(num_experts, rows, dtype=params_dtype), requires_grad=False)
                vars(bias)["weight_loader"] = layer.weight_loader
            layer.register_parameter(f"{stem}_bias", bias)

    def receive(self, layer: "RoutedExperts", param: Tensor, weight: Tensor, shard_id: str, expert_id: int) -> bool:
        """Whether the expert is this rank's. Llama 4 hands over all of this rank's at once."""
        if weight.ndim == 3:
            for each, matrix in enumerate(weight.unbind(), expert_id):
                self.receive(layer, param, matrix, shard_id, each)
            return True
        if (local := layer.expert_map_manager.map_global_to_local(expert_id)) < 0:
            return False
        part, width = _GPT_OSS.get(shard_id, shard_id), self.width
        if shard_id in _GPT_OSS:
            weight, width = weight if isinstance(weight, QTensor) else weight.T, width * (1 if part == _DOWN else 2)
        shape = (self.hidden, width * self.ranks) if part == _DOWN else (width * self.ranks, self.hidden)
        if weight.shape != shape:
            raise CheckpointError(f"{part} of expert {expert_id} of {self.name} is {tuple(weight.shape)}, not {shape}")
        recipe, factors = inputs_of(weight)
        if factors is not None:
            raise UnsupportedError(f"the experts of {self.name} scale their inputs, which only linear layers can")
        if recipe is not None and recipe.scale is not None and recipe.scale.numel() > 1:  # of a whole stack
            recipe = recipe._replace(scale=recipe.scale[expert_id])
        if param.is_meta:  # a reload's rehearsal, which counts what is copied
            rows = torch.empty(self.hidden if part == _DOWN else width, device="meta")
            rows.copy_(rows)
        else:
            self.received[local, part] = weight, recipe
        return True

    def build(self, layer: "RoutedExperts", olds: Olds) -> list[RunningWeight] | None:
        received, self.received = self.received, {}
        if self.weights and not received:
            return None
        return [self._stack(received, parts, layer.w2_weight, next(olds)) for parts in ([_GATE, _UP], [_DOWN])]

    def apply(
        self, layer: "RoutedExperts", x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *args: object, **kwargs: object
    ) -> Tensor:
        """Padding and other ranks' experts get rows past every offset, where the products are zero."""
        is_traced = torch.compiler.is_compiling()  # only on a CPU; elsewhere vLLM keeps this call from its compiler
        if is_traced:
            routing = deal(x, own_experts(topk_ids, self.count, layer.expert_map), topk_weights, self.count)
        else:
            routing = step.deal(x, topk_ids, topk_weights, self.count, layer.expert_map)
        if layer.apply_router_weight_on_input:
            routing.rows.mul_(_by_row(topk_weights, routing)[:, None])
            routing = routing._replace(weights=torch.ones_like(routing.weights))
        adapted, activation = None, self.activation
        if self.adapters is not None:
            adapters = _by_row(self.adapters.of_tokens[: len(x), None], routing)
            adapted = AdaptedRows(self.adapters, adapters, routing.experts, self.count)
            activation = activation or EPILOGUES["silu_mul"]
        up = partial(self._project, 0, layer.w13_bias, adapted)
        # Under tensor parallelism each rank has a part of the sum, and only one may add the bias.
        down = partial(self._project, 1, layer.w2_bias if self.rank == 0 else None, adapted)
        rows = through_experts(routing, up, activation, down)
        return weighted_sum(rows, routing).to(x.dtype) if is_traced else step.combine(rows, routing)

    def _project(
        self,
        index: int,
        bias: Tensor | None,
        adapted: AdaptedRows | None,
        rows: Tensor,
        experts: Tensor,
        offsets: Tensor,
        epilogue: str | None = None,
    ) -> Tensor:
        product = cast(PackedWeight, self.weights[index]).multiply(rows, bias, self.options, experts, offsets, epilogue)
        return product if adapted is None else product + adapted.change(index, rows)

    def _stack(self, received: Received, parts: list[str], like: Tensor, old: RunningWeight | None) -> PackedWeight:
        matrices, recipes = [], []
        for expert in range(self.count):
            found = [received[expert, part] for part in parts if (expert, part) in received]
            weights = [weight for weight, _ in found]
            if sum(map(len, weights)) != (self.hidden if _DOWN in parts else self.first_rows * self.ranks):
                raise CheckpointError(f"the checkpoint lacks a weight of an expert of {self.name}")
            if not all(isinstance(weight, QTensor) for weight in weights):
                if self.format is None or any(isinstance(weight, QTensor) for weight in weights):
                    raise UnsupportedError(f"some weights of {self.name} are unquantized, but experts need all or none")
                (whole,) = self.rounded([torch.cat([weight.to(like) for weight in weights])], like)  # as in its stack
                weights = list(whole.split([len(weight) for weight in weights]))
            shares = [self._own_share(weight, _DOWN in parts) for weight in weights]
            matrices.append(with_axis(self.joined(shares, like.device), 0))
            recipes.append([recipe for _, recipe in found])
        recipe = joined_recipe(self.name, recipes) if self.chooser.wants_recipes else None
        return PackedWeight(self.joined(matrices, like.device), like.dtype, self.chooser, recipe, None, old)

    def _own_share(self, weight: Tensor, is_down: bool) -> Parts:
        if is_down:
            return self.share(weight, slice(0, len(weight)), self.rank, self.ranks)
        rows = len(weight) // self.ranks
        return self.share(weight, slice(self.rank * rows, (self.rank + 1) * rows), 0, 1)


def _by_row(values: Tensor, routing: step.Routing) -> Tensor:
    """From one value a token, or one a choice."""
    slots = routing.slots.flatten().long()
    return values.new_empty(slots.shape).scatter_(0, slots, values.expand_as(routing.slots).flatten())


def _receive(
    layer: "RoutedExperts",
    param: Tensor,
    loaded_weight: Tensor,
    weight_name: str,
    shard_id: str,
    expert_id: int,
    return_success: bool = False,
) -> bool:
    return layer.quant_method.receive(layer, param, loaded_weight, shard_id, expert_id)  # type: ignore[no-any-return]


vars(_receive)["supports_moe_loading"] = True  # some of vLLM's models ask before they pass an expert's number
