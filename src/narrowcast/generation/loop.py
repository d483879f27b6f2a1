"""Greedy search and sampling, with the meaning of transformers' loop, and the GPU kept a step ahead of Python."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from narrowcast.generation.session import Session, capture_lock
from narrowcast.integrations.transformers.decoding.dynamic_cache import write_to
from narrowcast.integrations.transformers.decoding.request import Request

_ARGMAX_PIECES = 128


def decode(request: Request, session: Session) -> Any:
    """Processors, criteria and the streamer are called as often as in transformers, and with the same values.

    The step that takes a token is queued before we know whether that token was the last. If it was, the step is
    wasted, and nothing sees it.
    """
    ids, prompt, streamer, pad_token = request.ids, request.prompt, request.streamer, request.pad_token
    all_scores: Any = () if request.wants("scores") else None
    all_logits: Any = () if request.wants("logits") else None
    unfinished, has_finished_rows = torch.ones(len(ids), dtype=torch.bool, device=ids.device), False
    most, count = request.most_new_tokens, 0
    needs_scores = request.processors or request.config.do_sample or all_scores is not None or all_logits is not None
    shows_states = session.plan.state_layers and request.is_cache_kept  # a wasted step would have changed them
    may_run_ahead = ids.is_cuda and ids.device == session.plan.device and not shows_states
    latest = session.start(prompt, most)
    while True:
        logits = latest.to(ids.device, torch.float32, copy=True) if needs_scores else latest.to(ids.device)
        scores = request.processors(ids, logits)
        all_scores = None if all_scores is None else (*all_scores, scores)
        all_logits = None if all_logits is None else (*all_logits, logits)
        tokens = _sampled(scores) if request.config.do_sample else likeliest(scores)
        if has_finished_rows and pad_token is not None:
            tokens = torch.where(unfinished[:, None], tokens, pad_token)
        count += 1

        is_ahead = may_run_ahead and session.has_graph and count < most
        beside_the_step = _from_here_on(session) if is_ahead else contextlib.nullcontext()
        if is_ahead:
            latest = session.step(tokens)
        with beside_the_step:
            ids = torch.cat([ids, tokens], 1)
            unfinished = unfinished & ~request.criteria(ids, all_scores)
            going_on = unfinished.tolist()
            on_host = None if streamer is None else tokens[:, 0].cpu()
        if streamer is not None:
            streamer.put(on_host)
        if not any(going_on):
            break
        has_finished_rows = not all(going_on)
        if not is_ahead:
            latest = session.step(tokens)

    if request.is_cache_kept:
        write_to(prompt.cache, session.cache, prompt.in_cache, prompt.length + count - 1, prompt.order is not None)
    if streamer is not None:
        streamer.end()
    return request.result(ids.clone(), all_scores, all_logits)  # its memory may be the side stream's


def likeliest(scores: Tensor) -> Tensor:
    """argmax. On a GPU torch leaves a whole row to one thread block, which takes 26 us for Llama 3 on an H100."""
    pieces = math.gcd(scores.shape[1], _ARGMAX_PIECES)
    if pieces == 1:
        return scores.argmax(-1, keepdim=True)
    best, places = scores.reshape(len(scores), pieces, -1).max(-1)
    piece = best.argmax(-1, keepdim=True)
    return places.gather(1, piece).add_(piece, alpha=scores.shape[1] // pieces)


def _sampled(scores: Tensor) -> Tensor:
    with capture_lock:
        return torch.multinomial(scores.softmax(-1), 1)


def _from_here_on(session: Session) -> contextlib.AbstractContextManager[Any]:
    """A stream that waits for the work queued so far, and for none that is queued later."""
    assert session.side_stream is not None
    session.side_stream.wait_stream(torch.cuda.current_stream(session.plan.device))
    return torch.cuda.stream(session.side_stream)
