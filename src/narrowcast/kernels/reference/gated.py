import torch
import torch.nn.functional as F

from narrowcast.kernels.contract.specs.gated import GateCall


def run(call: GateCall) -> None:
    if call.kind == "clamped":
        gate, up = call.gate_up[..., ::2].clamp(max=call.limit), call.gate_up[..., 1::2].clamp(-call.limit, call.limit)
        torch.mul(up + 1, gate * torch.sigmoid(gate * call.alpha), out=call.out)
    else:
        gate, up = call.gate_up.chunk(2, -1)
        torch.mul(F.silu(gate) if call.kind == "silu" else F.gelu(gate, approximate="tanh"), up, out=call.out)
