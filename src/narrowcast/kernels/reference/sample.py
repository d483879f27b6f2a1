"""Choosing tokens in plain PyTorch, a row at a time."""

import torch
from torch import Tensor

from narrowcast.kernels.contract.specs.sample import NO_TOKEN, Rule, SampleCall


def sample(call: SampleCall) -> None:
    if call.rules is None:
        torch.argmax(call.logits.float(), -1, out=call.out)
        return
    for row, settings in enumerate(call.rules.tolist()):
        rule, scores = Rule(*settings), call.logits[row].float()
        if call.counts is not None and rule.has_penalty:
            scores = _penalized(scores, rule, *call.counts[row])
        if rule.temperature == 0:
            call.out[row] = scores.argmax()
        else:
            assert call.noise is not None
            call.out[row] = _drawn(scores / rule.temperature, rule, call.noise[row])


def _penalized(scores: Tensor, rule: Rule, in_prompt: Tensor, in_answer: Tensor) -> Tensor:
    repeated = torch.where(scores < 0, scores * rule.repetition_penalty, scores / rule.repetition_penalty)
    scores = torch.where(in_prompt + in_answer > 0, repeated, scores)
    return scores - (in_answer * rule.frequency_penalty + (in_answer > 0) * rule.presence_penalty)


def _drawn(scores: Tensor, rule: Rule, noise: Tensor) -> Tensor | int:
    if not scores.max().isfinite():
        return NO_TOKEN
    tokens = torch.arange(len(scores), device=scores.device)
    if 0 < rule.top_k < len(scores):
        tokens = tokens[scores >= scores.topk(int(rule.top_k)).values[-1]]
    if rule.top_p < 1:
        ascending, order = scores[tokens].sort(stable=True)
        is_kept = ascending.softmax(0).cumsum(0) > 1 - rule.top_p
        is_kept[-1] = True
        tokens = tokens[order[is_kept]].sort().values
    weights = (scores[tokens] - scores.max()).exp()
    return tokens[(weights.where(weights >= rule.min_p, 0) / noise[tokens]).argmax()]
