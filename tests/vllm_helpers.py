"""Stand-ins for vLLM's layers, which call the plugin's methods as it does. tests/vllm_engine has the real ones."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from helpers import exact_values, operand, randn
from torch import nn

from narrowcast.checkpoints.contents import Contents
from narrowcast.integrations.vllm import checkpoint
from narrowcast.integrations.vllm.adapters import Adapters, Factors
from narrowcast.integrations.vllm.experts import ExpertsMethod
from narrowcast.integrations.vllm.linear import LinearMethod
from narrowcast.weights.recipes import RecipeChooser

HIDDEN, WIDTH, EXPERTS, TOP_K = 128, 256, 4, 2


class Linear(nn.Module):
    """Joins matrices of `sizes` rows. `split` says whether ranks share out its "rows" or its "columns"."""

    def __init__(
        self,
        sizes,
        columns,
        split="rows",
        rank=0,
        ranks=1,
        format=None,
        device="cpu",
        activations="auto",
        decodes=False,
    ):
        super().__init__()
        self.tp_rank, self.row_ranks = rank, ranks if split == "rows" else 1
        self.sizes = [size // self.row_ranks for size in sizes]
        self.quant_method = LinearMethod("the layer", format, RecipeChooser(activations), decodes=decodes)
        own_columns = columns // ranks if split == "columns" else columns
        with torch.device(device):
            self.quant_method.create_weights(self, own_columns, self.sizes, columns, sum(sizes), torch.bfloat16)

    def weight_loader(self, param, weight, part=0):
        size = self.sizes[part]
        share = weight.narrow(param.output_dim, self.tp_rank % self.row_ranks * size, size)
        param.data.narrow(param.output_dim, sum(self.sizes[:part]), size).copy_(share)

    def load(self, weights):
        for part, weight in reversed(list(enumerate(weights))):
            self.weight.weight_loader(self.weight, weight, part)
        self.quant_method.process_weights_after_loading(self)
        return self

    def forward(self, x, bias=None):
        return self.quant_method.apply(self, x, bias)


class Experts(nn.Module):
    """`own` lists this rank's experts, under expert parallelism."""

    apply_router_weight_on_input = False

    def __init__(self, rank=0, ranks=1, own=None, format=None, device="cpu", activations="auto", has_bias=False):
        super().__init__()
        self.moe_config = SimpleNamespace(tp_rank=rank, tp_size=ranks, is_act_and_mul=True, has_bias=has_bias)
        local = [index if own is None else own.index(index) if index in own else -1 for index in range(EXPERTS)]
        self.expert_map = None if own is None else torch.tensor(local, dtype=torch.int32, device=device)
        self.expert_map_manager = SimpleNamespace(map_global_to_local=local.__getitem__)
        self.weight_loader = None  # for biases, which the tests fill in themselves
        self.quant_method = ExpertsMethod("the experts", format, RecipeChooser(activations))
        with torch.device(device):
            self.quant_method.create_weights(self, max(local) + 1, HIDDEN, WIDTH // ranks, torch.bfloat16)

    def load(self, experts):
        for index, matrices in enumerate(experts):
            for part, weight in zip(("w1", "w3", "w2"), matrices, strict=False):
                param = self.w2_weight if part == "w2" else self.w13_weight
                param.weight_loader(
                    param=param,
                    loaded_weight=weight.unsqueeze(0).unbind()[0],
                    weight_name="weight",
                    shard_id=part,
                    expert_id=index,
                    return_success=True,
                )
        self.quant_method.process_weights_after_loading(self)
        return self

    def forward(self, x, weights, ids):
        return self.quant_method.apply(
            layer=self, x=x, topk_weights=weights, topk_ids=ids, shared_experts=None, shared_experts_input=None
        )


def matrices(format, sizes, columns=HIDDEN, seed=0):
    """Each has scales of its own."""
    return [operand(format, size, columns, seed=seed + 10 * index) for index, size in enumerate(sizes)]


def expert_matrices(format, seed=0):
    """Gate, up and down of each expert."""
    seeds = range(seed, seed + 100 * EXPERTS, 100)
    return [[*matrices(format, [WIDTH] * 2, seed=each), operand(format, HIDDEN, WIDTH, seed=each)] for each in seeds]


def with_inputs(weights, recipes, factors=None):
    """The weights, once they have passed through the loader from a checkpoint that says this of their inputs."""
    tensors = {f"{index:02}.weight": weight for index, weight in enumerate(weights)}
    named = dict(zip(tensors, recipes, strict=True))
    tensors |= {f"{index:02}.pre_quant_scale": each for index, each in enumerate(factors or [])}
    return [weight for _, weight in checkpoint.named_weights(Contents(tensors, named))]


def routing(tokens, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    weights, ids = torch.randn(tokens, EXPERTS, generator=generator).softmax(-1).topk(TOP_K)
    return weights.to(device), ids.to(device, torch.int32)


def exact_experts(x, weights, ids, experts, rounded=lambda rows, expert, part: rows.double()):
    """`rounded` gives what an expert makes of its input to gate and up (part 0), or to down (part 1)."""
    x, weights, ids = x.cpu(), weights.cpu(), ids.cpu()
    out = torch.zeros(x.shape, dtype=torch.float64)
    for index, expert in enumerate(experts):
        gate, up, down = map(exact_values, expert)
        tokens, slots = (ids == index).nonzero(as_tuple=True)
        if len(tokens):
            rows = rounded(x[tokens], index, 0)
            hidden = (F.silu(rows @ gate.T) * (rows @ up.T)).to(x.dtype)
            out[tokens] += (rounded(hidden, index, 1) @ down.T) * weights[tokens, slots, None]
    return out


def adapters(of_tokens, own=range(EXPERTS), device="cpu", is_shared=False):
    """Two of rank 8, whose change is about as large as the weights of `expert_matrices`."""

    def factors(outputs, inputs, seed):
        a, b = randn(2, EXPERTS, 8, inputs, seed=seed)[:, own], randn(2, EXPERTS, outputs, 8, seed=seed + 1)[:, own]
        return Factors((a[:, :1] if is_shared else a).to(device), b.to(device))

    gate_and_up = [factors(WIDTH, HIDDEN, seed) for seed in (0, 2)]
    return Adapters((gate_and_up, [factors(HIDDEN, WIDTH, 4)]), False, of_tokens.to(device))


def exact_adapted(x, weights, ids, experts, adapters):
    """Each token meets the experts with its own adapter merged into them."""
    out, factors = exact_experts(x, weights, ids, experts), [*adapters.factors[0], *adapters.factors[1]]
    for adapter in range(2):
        changes = zip(*(b[adapter].double() @ a[adapter].double() for a, b in factors), strict=True)
        merged = [
            [exact_values(weight) + change for weight, change in zip(*each, strict=True)]
            for each in zip(experts, changes, strict=True)
        ]
        is_its = adapters.of_tokens[: len(x)] == adapter
        out[is_its] = exact_experts(x, weights, ids, merged)[is_its]
    return out
