"""`set_model_state_dict(..., broadcast_from_rank0=True)` for packed weights.

torch tells the other ranks only a tensor's shape and dtype, so they wait for dense values, and it has no hook for a
subclass. We therefore stand before its helper, from the first time that a quantized layer is given to that module.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import state_dict
from torch.distributed.tensor import DTensor, distribute_tensor

from narrowcast.formats.parts import Parts
from narrowcast.tensor import QTensor, canonical_parts, wrap

_PACKED = "narrowcast.packed"  # a key whose value is no tensor, so torch sends it as it is


class _Outline(NamedTuple):
    """A packed weight with its parts on the meta device."""

    parts: Parts
    block_dim: int
    dtype: torch.dtype


@functools.cache
def keep_packing_in_broadcasts() -> None:
    helpers = vars(state_dict)
    helpers["_broadcast_state_dict"] = functools.partial(_broadcast_state_dict, helpers["_broadcast_state_dict"])


def _broadcast_state_dict(
    usual: Callable[..., None],
    full: dict[str, object],
    local: dict[str, object],
    device: torch.device,
    pg: dist.ProcessGroup | None = None,
    cpu_offload: bool = False,
    **options: object,
) -> None:
    """Fills `local` from rank 0's `full`. With no packed weight there, exactly torch's own messages are sent."""
    packed = {key: each for key, each in full.items() if isinstance(each, QTensor) and dist.get_rank() == 0}
    outlines = {
        key: _Outline(canonical_parts(cast(QTensor, each.to("meta"))), each.block_dim, each.dtype)
        for key, each in packed.items()
    }
    plain = {key: each for key, each in full.items() if key not in packed} | ({_PACKED: outlines} if packed else {})
    existing, local[_PACKED] = dict(local), {}
    usual(plain, local, device=device, pg=pg, cpu_offload=cpu_offload, **options)
    carrier = device if device.type in dist.get_backend_config(pg) else _device_of(pg)
    for key, (parts, block_dim, dtype) in cast(dict[str, _Outline], local.pop(_PACKED, {})).items():
        parts = (
            canonical_parts(packed[key]) if packed else parts.map(lambda part: torch.empty_like(part, device=carrier))
        )
        parts = parts.map(lambda part: part.to(carrier).contiguous())
        for part in parts.tensors:
            dist.broadcast(part, 0, pg)
        if key in existing:
            own = _share_of(wrap(parts, block_dim, dtype).to(device), cast(Tensor, existing[key]))
            local[key] = own.cpu() if cpu_offload else own


def _device_of(group: dist.ProcessGroup | None) -> torch.device:
    """For a model that is offloaded to the CPU, in a group that has only GPUs."""
    return torch.device(dist.get_backend_config(group).partition(":")[0])


def _share_of(whole: Tensor, existing: Tensor) -> Tensor:
    """This rank's share, written in place where it can be, so that no rank holds a second model."""
    if isinstance(existing, DTensor):
        whole = distribute_tensor(whole, existing.device_mesh, existing.placements, src_data_rank=None).clone()
    return whole if existing.is_meta else existing.copy_(whole)
