"""Which rows belong to which expert."""

import itertools
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.specs.deal import DealCall
from narrowcast.kernels.contract.specs.routing import RouteCall


def route(call: RouteCall) -> None:
    out, device = call.out, call.x.device
    router, top_k, logits = call.router, call.router.top_k, call.logits.float()
    scores = logits.sigmoid() if router.is_sigmoid else logits.softmax(-1)
    # A softmax keeps the logits' order, but may round two of them to one score.
    ranked = scores + call.bias if call.bias is not None else scores if router.is_sigmoid else logits
    if router.kept_groups < router.groups:
        grouped = ranked.unflatten(1, (router.groups, -1))
        best = grouped.topk(2 if router.is_sigmoid else 1).values.sum(-1).topk(router.kept_groups).indices
        is_kept = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, True)
        ranked = grouped.where(is_kept[..., None], -torch.inf).flatten(1)
    chosen = ranked.topk(top_k).indices
    weights = scores.gather(1, chosen)
    if router.normalize:
        weights /= weights.sum(-1, keepdim=True).clamp(min=1e-20)
    out.weights.copy_(weights if router.scale == 1 else weights * router.scale)
    experts, order = chosen.flatten().sort(stable=True)
    out.experts.copy_(experts)
    every_expert = torch.arange(len(out.offsets), device=device)
    torch.searchsorted(experts, every_expert, right=True, out_int32=True, out=out.offsets)
    out.slots.view(-1).index_copy_(0, order, torch.arange(len(order), dtype=torch.int32, device=device))
    torch.index_select(call.x, 0, order // top_k, out=out.rows)


def deal(call: DealCall) -> None:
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


def group_ends(offsets: Tensor, rows: int) -> Tensor:
    """Offsets as every kernel reads them: none below zero or an earlier one, and none past the last row."""
    return offsets.clamp(0, rows).cummax(0).values


def experts_of_rows(offsets: Tensor, rows: int) -> Tensor:
    """Each row's expert; past the last group, the number of experts. It does not wait for the device."""
    return (torch.arange(rows, device=offsets.device) >= group_ends(offsets, rows)[:, None]).sum(0)


def rows_of_groups(offsets: Tensor, rows: int) -> list[tuple[int, int, int]]:
    """Each expert that has rows, with their start and end. This waits for the device."""
    ends = group_ends(offsets, rows)
    if not torch.equal(ends, offsets):
        warnings.warn(f"offsets must rise from 0 to at most x's {rows} rows, and were clamped to do so", stacklevel=2)
    spans = enumerate(itertools.pairwise([0, *ends.tolist()]))
    return [(expert, start, end) for expert, (start, end) in spans if start < end]


def groups(weight: Parts, offsets: Tensor, rows: int) -> Iterator[tuple[int, slice, Parts]]:
    """The same, with a slice of the rows and the expert's weight."""
    for expert, start, end in rows_of_groups(offsets, rows):
        yield expert, slice(start, end), weight.expert(expert)
