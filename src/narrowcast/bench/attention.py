"""Time `attention` beside torch's fused kernels, which get a plain cache that holds just the context."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from narrowcast.bench.case import Case, Settings
from narrowcast.bench.cell import OURS, Cell
from narrowcast.bench.contenders import Contender, checked, random_source, rotation
from narrowcast.bench.timing import calls_filling_a_graph, time_side_by_side
from narrowcast.ops.attention import attention
from narrowcast.ops.quantize import quantize
from narrowcast.tensor import QTensor

PLAIN = "plain"
CUDNN, FLASH = "cuDNN", "flash"
_HEADS, _KV_HEADS, _SIZE = 32, 8, 128  # Llama-3.1-8B's
_SHAPES = ((1, 4096), (1, 32768), (32, 1024), (32, 4096))  # batch and context
_PROMPT = 2048
_CPU_SHARE = 64  # of those lengths


def measure_token(case: Case, settings: Settings) -> Iterator[Cell]:
    """A cell's n is the batch, and its k the context."""
    share = 1 if settings.device.type == "cuda" else _CPU_SHARE
    for batch, context in _SHAPES:
        yield _measure(case, settings, batch, context // share, 1, context // share)


def measure_prompt(case: Case, settings: Settings) -> Iterator[Cell]:
    """In a cache with room to spare, so that only the lengths on the device say where the prompt ends."""
    tokens = _PROMPT if settings.device.type == "cuda" else _PROMPT // _CPU_SHARE
    yield _measure(case, settings, 1, tokens, tokens, 2 * tokens)


@torch.no_grad()
def _measure(case: Case, settings: Settings, batch: int, context: int, tokens: int, capacity: int) -> Cell:
    random = random_source(settings)
    q, plain = random(batch, _HEADS, tokens, _SIZE), [random(batch, _KV_HEADS, capacity, _SIZE) for _ in "kv"]
    caches = plain if case.format == PLAIN else [quantize(each, case.format) for each in plain]
    exact = [each.dequantize(torch.float32) if isinstance(each, QTensor) else each for each in caches]
    used = [each[:, :, :context].to(q.dtype) for each in exact]
    rows = ((q[row, None], *(each[row, None, :, :context] for each in exact)) for row in range(batch))
    expected = torch.cat([_fused(None, *map(Tensor.float, operands)) for operands in rows])
    lengths = torch.full((batch,), context, dtype=torch.int32, device=settings.device)
    ours = [partial(attention, q, k, v, lengths) for k, v in zip(*map(rotation, caches), strict=True)]
    field, pairs = {OURS: Contender(ours, expected)}, list(zip(*map(rotation, used), strict=True))
    for name, backend in _peers(q, *used).items():
        field[name] = Contender([partial(_fused, backend, q, k, v) for k, v in pairs], expected)
    verdict = checked(case, field)
    nbytes = sum(each.nbytes for each in caches) * context // capacity + 2 * q.nbytes
    floor = settings.limits.floor(nbytes, 4 * q.numel() * (context - tokens // 2), settings.dtype, None)
    calls = {name: contender.calls for name, contender in field.items()}
    times = time_side_by_side(calls, settings.device, calls_filling_a_graph(floor.microseconds))
    limits = {"limit": floor.limit, "share_of_limit": floor.microseconds / times[OURS]}
    return case.cell(settings, n=batch, k=context, m=tokens, microseconds=times, **limits, **verdict)


def _peers(q: Tensor, k: Tensor, v: Tensor) -> dict[str, SDPBackend | None]:
    peers: dict[str, SDPBackend | None] = {}
    if q.is_cuda:
        params = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, q.shape[2] > 1, True)
        if torch.backends.cuda.can_use_cudnn_attention(params):
            peers[CUDNN] = SDPBackend.CUDNN_ATTENTION
        if torch.backends.cuda.can_use_flash_attention(params):
            peers[FLASH] = SDPBackend.FLASH_ATTENTION
    return peers or {"torch": None}


def _fused(backend: SDPBackend | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    run = partial(F.scaled_dot_product_attention, q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
    if backend is None:
        return run()
    with sdpa_kernel(backend):
        return run()
