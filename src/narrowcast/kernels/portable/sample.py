"""Choosing tokens on any GPU, without sorting.

The first kernel spreads over the chip. It turns logits into scores, and notes the largest of each group of tokens.
The second has one block for each row. The k best tokens lie in the k best groups, so it lists those and reads no
others. It draws a token, and if that lies outside top-p, draws again from the likelier ones.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from narrowcast.formats.catalog import ceil_div
from narrowcast.kernels.contract.entry import Entry, Tile, only_tile
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs import sample as spec
from narrowcast.kernels.contract.specs.sample import Rule, SampleCall
from narrowcast.targets import Target

choose_tile = only_tile

_SCORED_A_BLOCK = 1024
INF = tl.constexpr(float("inf"))
NO_TOKEN = tl.constexpr(spec.NO_TOKEN)
RULE_SIZE = tl.constexpr(len(Rule._fields))
TEMPERATURE, TOP_K, TOP_P, MIN_P, REPETITION, FREQUENCY, PRESENCE = map(tl.constexpr, range(len(Rule._fields)))


class Listed(NamedTuple):
    """Some groups of one row's scores."""

    scores: tl.tensor
    size: tl.tensor  # of the row
    groups: tl.tensor
    count: tl.tensor


def plan(call: SampleCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    logits, (rows, size), has_rules = call.logits, call.logits.shape, call.rules is not None
    maxima = logits.new_empty((rows, ceil_div(size, tile.n)), dtype=torch.float32)
    groups = torch.empty_like(maxima, dtype=torch.int32)
    scores = torch.empty_like(logits, dtype=torch.float32) if has_rules else logits
    rules, noise = (maxima if each is None else each for each in (call.rules, call.noise))
    counts, constants = groups if call.counts is None else call.counts, {"GROUP": tile.n, "HAS_RULES": has_rules}
    scoring = (logits, rules, counts, scores, maxima, int(call.counts is not None), size)
    return [
        Launch(score, rows * ceil_div(size, _SCORED_A_BLOCK), scoring, constants | {"COUNT": _SCORED_A_BLOCK}),
        Launch(
            choose,
            rows,
            (scores, maxima, groups, rules, noise, call.out, size),
            constants | {"COUNT": tile.k, "num_warps": tile.warps, "num_stages": 1},
        ),
    ]


@triton.jit
def _nan_first(x: tl.tensor) -> tl.tensor:
    return tl.where(x == x, x, INF)


@triton.jit(do_not_specialize=["has_counts"], do_not_specialize_on_alignment=["rules"])
def score(
    logits: tl.tensor,
    rules: tl.tensor,
    counts: tl.tensor,
    scores: tl.tensor,
    maxima: tl.tensor,
    has_counts: tl.tensor,
    size: tl.tensor,
    GROUP: tl.constexpr,
    COUNT: tl.constexpr,
    HAS_RULES: tl.constexpr,
) -> None:
    blocks, groups = tl.cdiv(size, COUNT), tl.cdiv(size, GROUP)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    group = tl.program_id(0) % blocks * (COUNT // GROUP) + tl.arange(0, COUNT // GROUP)
    tokens = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    x = tl.load(logits + row * size + tokens, tokens < size, -INF).to(tl.float32)
    if HAS_RULES:
        rule, is_counted = rules + row * RULE_SIZE, (tokens < size) & (has_counts != 0)
        in_prompt = tl.load(counts + 2 * row * size + tokens, is_counted, 0)
        in_answer = tl.load(counts + (2 * row + 1) * size + tokens, is_counted, 0)
        penalty, temperature = tl.load(rule + REPETITION), tl.load(rule + TEMPERATURE)
        x = tl.where(in_prompt + in_answer > 0, tl.where(x < 0, x * penalty, tl.div_rn(x, penalty)), x)
        x -= tl.where(in_answer > 0, in_answer * tl.load(rule + FREQUENCY) + tl.load(rule + PRESENCE), 0.0)
        x = tl.div_rn(x, tl.where(temperature > 0, temperature, 1.0))
        tl.store(scores + row * size + tokens, x, tokens < size)
    tl.store(maxima + row * groups + group, tl.max(_nan_first(x), 1), group < groups)


@triton.jit
def _first_largest(values: tl.tensor, first: tl.tensor, end: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    largest, place = tl.full([], -INF, tl.float32), first
    for start in range(first, end, COUNT):
        at = start + tl.arange(0, COUNT)
        x = _nan_first(tl.load(values + at, at < end, -INF).to(tl.float32))
        here = tl.max(x)
        place = tl.where(here > largest, tl.min(tl.where(x == here, at, end)), place)
        largest = tl.maximum(largest, here)
    return largest, place


@triton.jit
def _read(listed: Listed, first: tl.tensor, GROUP: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    """COUNT scores from the list's `first` group on, and their tokens. Groups of 1 are all listed, in order."""
    if GROUP == 1:
        tokens = first + tl.arange(0, COUNT)
        return tl.load(listed.scores + tokens, tokens < listed.size, -INF), tokens
    else:
        at = first + tl.arange(0, COUNT // GROUP)[:, None]
        tokens = tl.load(listed.groups + at, at < listed.count, 0) * GROUP + tl.arange(0, GROUP)[None, :]
        return tl.load(listed.scores + tokens, (at < listed.count) & (tokens < listed.size), -INF), tokens


@triton.jit
def _around(listed: Listed, pivot: tl.tensor, GROUP: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    """How many finite scores reach the pivot, the least of those, and the largest of the rest."""
    count, least, largest = 0, tl.full([], INF, tl.float32), tl.full([], -INF, tl.float32)
    for first in range(0, listed.count, COUNT // GROUP):
        x, _ = _read(listed, first, GROUP, COUNT)
        reaches = (x >= pivot) & (x > -INF)
        count += tl.sum(reaches.to(tl.int32))
        least = tl.minimum(least, tl.min(tl.where(reaches, x, INF)))
        largest = tl.maximum(largest, tl.max(tl.where(reaches, -INF, x)))
    return count, least, largest


@triton.jit
def _kth_largest(listed: Listed, k: tl.tensor, high: tl.tensor, GROUP: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Or the least finite score, if there are fewer. By bisection, with both ends on scores that occur."""
    reached, low, _ = _around(listed, -INF, GROUP, COUNT)
    while (reached > k) & (low < high):
        middle = 0.5 * low + 0.5 * high
        count, least, largest = _around(listed, tl.where(middle > low, middle, high), GROUP, COUNT)
        reached, low = tl.where(count >= k, count, reached), tl.where(count >= k, least, low)
        high = tl.where(count >= k, high, largest)
    return low


@triton.jit
def _list_groups(
    groups: tl.tensor, maxima: tl.tensor, size: tl.tensor, least: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """Those that reach `least`. Returns their number."""
    count = 0
    for first in range(0, size, COUNT):
        at = first + tl.arange(0, COUNT)
        is_listed = (at < size) & (tl.load(maxima + at, at < size, 0.0) >= least)
        tl.store(groups + count + tl.cumsum(is_listed.to(tl.int32), 0) - 1, at, is_listed)
        count += tl.sum(is_listed.to(tl.int32))
    tl.debug_barrier()
    return count


@triton.jit
def _weights_above(x: tl.tensor, tokens: tl.tensor, floor: tl.tuple, best: tl.tensor) -> tl.tensor:
    """Probabilities as shares of the largest; zero up to `floor`, which is a score and a token."""
    return tl.where((x > floor[0]) | ((x == floor[0]) & (tokens > floor[1])), tl.exp(x - best), 0.0)


@triton.jit
def _mass_above(
    listed: Listed, floor: tl.tuple, best: tl.tensor, GROUP: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    sums = tl.zeros([COUNT // GROUP, GROUP], tl.float32)
    for first in range(0, listed.count, COUNT // GROUP):
        x, tokens = _read(listed, first, GROUP, COUNT)
        sums += _weights_above(x, tokens, floor, best)
    return tl.sum(sums)


@triton.jit
def _draw_above(
    listed: Listed,
    floor: tl.tuple,
    best: tl.tensor,
    noise: tl.tensor,
    min_p: tl.tensor,
    GROUP: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    keys, leaders = tl.zeros([COUNT // GROUP, GROUP], tl.float32), tl.zeros([COUNT // GROUP, GROUP], tl.int32)
    for first in range(0, listed.count, COUNT // GROUP):
        x, tokens = _read(listed, first, GROUP, COUNT)
        weights = _weights_above(x, tokens, floor, best)
        new_keys = tl.where(weights >= min_p, weights, 0.0) / tl.load(noise + tokens, tokens < listed.size, 1.0)
        keys, leaders = tl.maximum(keys, new_keys), tl.where(new_keys > keys, tokens, leaders)
    return tl.min(tl.where(keys == tl.max(keys), leaders, listed.size))


@triton.jit(do_not_specialize_on_alignment=["rules", "out"])
def choose(
    scores: tl.tensor,
    maxima: tl.tensor,
    groups: tl.tensor,
    rules: tl.tensor,
    noise: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    GROUP: tl.constexpr,
    COUNT: tl.constexpr,
    HAS_RULES: tl.constexpr,
) -> None:
    row, all_groups = tl.program_id(0).to(tl.int64), tl.cdiv(size, GROUP)
    scores, maxima, groups = scores + row * size, maxima + row * all_groups, groups + row * all_groups
    best, group = _first_largest(maxima, 0 * size, all_groups, COUNT)
    _, token = _first_largest(scores, group * GROUP, tl.minimum(group * GROUP + GROUP, size), GROUP)
    if HAS_RULES:
        rule = rules + row * RULE_SIZE
        is_drawn, is_finite = tl.load(rule + TEMPERATURE) > 0, tl.abs(best) < INF
        token = tl.where(is_drawn, NO_TOKEN, token)
        if is_drawn & is_finite:
            k, top_p, min_p = tl.load(rule + TOP_K).to(tl.int32), tl.load(rule + TOP_P), tl.load(rule + MIN_P)
            least = tl.full([], -INF, tl.float32)
            if k > 0:
                least = _kth_largest(Listed(maxima, all_groups, groups, all_groups), k, best, 1, COUNT)
            listed = Listed(scores, size, groups, _list_groups(groups, maxima, all_groups, least, COUNT))
            if k > 0:
                least = _kth_largest(listed, k, best, GROUP, COUNT)
            allowed = tl.full([], INF, tl.float32)
            if top_p < 1:
                allowed = top_p * _mass_above(listed, (least, token), best, GROUP, COUNT)
            likelier = tl.full([], INF, tl.float32)
            while (likelier >= allowed) & (likelier > 0):
                token = _draw_above(listed, (least, token), best, noise + row * size, min_p, GROUP, COUNT)
                least, likelier = tl.load(scores + token), tl.full([], 0.0, tl.float32)
                if top_p < 1:
                    likelier = _mass_above(listed, (least, token), best, GROUP, COUNT)
    tl.store(out + row, token)
