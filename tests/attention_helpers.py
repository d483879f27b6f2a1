"""Made-up attention problems, and their answers in float64."""

import random

import torch
from helpers import exact_values, randn

import narrowcast as nc
from narrowcast.kernels.contract.specs.attention import AttentionCall
from narrowcast.kernels.contract.step_operands import Paging
from narrowcast.tensor import stored_parts

# Relative L2 error: the softmax's weights are rounded to 16 bits as well as the result.
ATTENTION_TOLERANCE = {torch.bfloat16: 4e-3, torch.float16: 6e-4, torch.float32: 1e-5}


def int32(values, device="cpu"):
    return None if values is None else torch.tensor(values, dtype=torch.int32, device=device)


def filled_cache(shape, format, dtype, lengths, starts=None, seed=0):
    """Tokens differ in size. Whatever lies outside each row's used positions is NaN."""
    values = randn(*shape, dtype=torch.float32, seed=seed) * randn(*shape[:3], 1, seed=seed).div(2).exp()
    cache = values.to(dtype) if format is None else nc.quantize(values.to(dtype), format)
    for tensor in [cache] if format is None else stored_parts(cache).tensors:
        for row, length in enumerate(lengths if tensor.ndim == 4 else []):
            for stale in (tensor[row, :, length:], tensor[row, :, : starts[row] if starts else 0]):
                stale.fill_(torch.nan if tensor.is_floating_point() else 0xFF)
    return cache


def exact_attention(q, k, v, lengths, scale=None, window=None, sinks=None, softcap=None, starts=None):
    """A token at a time, straight from the definition."""
    q, k, v = q.cpu().double(), exact_values(k).cpu(), exact_values(v).cpu()
    batch, heads, tokens, size = q.shape
    k, v = (each.repeat_interleave(heads // each.shape[1], 1) for each in (k, v))
    out = q.new_zeros(batch, heads, tokens, v.shape[3])
    for row, length in enumerate(lengths.tolist()):
        for token, end in enumerate(range(length - tokens + 1, length + 1)):
            first = max(0 if starts is None else int(starts[row]), end - (window or length), 0)
            if first < end:
                scores = (k[row, :, first:end] @ q[row, :, token, :, None])[..., 0] * (scale or size**-0.5)
                scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
                scores = scores if sinks is None else torch.cat([scores, sinks.cpu().double()[:, None]], 1)
                weights = scores.softmax(-1)[:, None, : end - first]
                out[row, :, token] = (weights @ v[row, :, first:end])[:, 0]
    return out


def paged_problem(lengths, counts, format, dtype, page, device="cpu", **options):
    """A call over shuffled pages in which row i brings `counts[i]` tokens, and its answer from the unpaged caches."""
    rows, width = len(lengths), max(lengths) // page + 1
    caches = [filled_cache((rows, 1, width * page, 32), format, dtype, lengths, seed=seed) for seed in (1, 2)]
    queries = [randn(1, 4, count, 32, dtype=dtype, seed=row) for row, count in enumerate(counts)]
    expected = [
        exact_attention(q, *(exact_values(each)[row, None] for each in caches), int32([lengths[row]]), **options)
        for row, q in enumerate(queries)
    ]
    order = torch.randperm(rows * width, generator=torch.Generator().manual_seed(0))

    def in_pages(x):
        return (x.reshape(rows * width, 1, page, -1)[order.argsort()] if x.ndim == 4 else x).to(device)

    shape = (rows * width, 1, page, 32)
    caches = [
        in_pages(each) if format is None else stored_parts(each).map(in_pages)._replace(shape=shape) for each in caches
    ]
    paging = Paging(order.view(rows, width).int().to(device), int32(counts, device).cumsum(0).int(), max(counts))
    q = torch.cat(queries, 2).to(device)
    out = q.new_full((1, sum(counts), 4, 32), torch.nan)
    call = AttentionCall(q, *caches, int32(lengths, device), out, 32**-0.5, paging=paging, **options)
    return call, torch.cat(expected, 2).transpose(1, 2)


def random_problem(seed, dtypes, formats, device="cpu", most=80):
    """The keyword arguments of `attention`."""
    draw = random.Random(seed)
    batch, kv_heads, group = draw.choice([1, 2, 3]), draw.choice([1, 2]), draw.choice([1, 3, 4])
    size, tokens, dtype = draw.choice([16, 40, 64, 96]), draw.choice([1, 1, 2, 19]), draw.choice(dtypes)
    capacity = draw.randint(max(tokens, most // 2), most)
    lengths = [draw.choice([capacity, tokens, draw.randint(tokens, capacity)]) for _ in range(batch)]
    starts = draw.choice([None, [draw.randrange(length) for length in lengths]])
    k, v = (
        filled_cache((batch, kv_heads, capacity, each), draw.choice(formats), dtype, lengths, starts, seed + at)
        for at, each in enumerate([size, draw.choice([size, size, 32])])
    )
    return {
        "q": randn(batch, tokens, kv_heads * group, size, dtype=dtype, device=device, seed=seed).transpose(1, 2),
        "k": k.to(device),
        "v": v.to(device),
        "lengths": int32(lengths, device),
        "scale": draw.choice([None, 0.3]),
        "window": draw.choice([None, None, 1, 7, most // 2, 2**40]),
        "sinks": draw.choice([None, randn(kv_heads * group, dtype=dtype, device=device)]),
        "softcap": draw.choice([None, None, 2.0]),
        "starts": int32(starts, device),
    }
