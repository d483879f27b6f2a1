import torch

from narrowcast.kernels.contract.specs.routing import RouteCall


def run(call: RouteCall) -> None:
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
