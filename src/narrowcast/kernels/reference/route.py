import torch

from narrowcast.kernels.contract.specs.routing import RouteCall


def run(call: RouteCall) -> None:
    out, device = call.out, call.x.device
    top_k = out.slots.shape[1]
    logits = call.logits.float()
    chosen = logits.topk(top_k).indices
    weights = logits.softmax(-1).gather(1, chosen)
    out.weights.copy_(weights / weights.sum(-1, keepdim=True) if call.normalize else weights)
    experts, order = chosen.flatten().sort(stable=True)
    out.experts.copy_(experts)
    every_expert = torch.arange(len(out.offsets), device=device)
    torch.searchsorted(experts, every_expert, right=True, out_int32=True, out=out.offsets)
    out.slots.view(-1).index_copy_(0, order, torch.arange(len(order), dtype=torch.int32, device=device))
    torch.index_select(call.x, 0, order // top_k, out=out.rows)
