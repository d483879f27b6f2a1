import torch
from torch import Tensor

from narrowcast.kernels.contract.specs.deal import DealCall


def run(call: DealCall) -> None:
    out = call.out
    tokens, *results = sort_by_expert(own_experts(call.chosen, len(out.offsets), call.expert_map), len(out.offsets))
    torch.index_select(call.x, 0, tokens, out=out.rows)
    for target, result in zip((out.experts, out.offsets, out.slots), results, strict=True):
        target.copy_(result)


def own_experts(chosen: Tensor, count: int, expert_map: Tensor | None) -> Tensor:
    """By their numbers on this device, which has `count` of them. That number stands for any other, and for none."""
    own = chosen if expert_map is None else expert_map[chosen.clamp(min=0)]
    return torch.where((chosen < 0) | (own < 0), count, own).long()


def sort_by_expert(chosen: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's token, and then the experts, offsets and slots of a `Routing`."""
    experts, order = chosen.flatten().sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(count, device=chosen.device), right=True, out_int32=True)
    rows = torch.arange(chosen.numel(), dtype=torch.int32, device=chosen.device)
    return order // chosen.shape[1], experts, offsets, torch.empty_like(rows).scatter_(0, order, rows).view_as(chosen)
