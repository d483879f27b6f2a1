"""What the text itself suggests, and how long a draft is worth checking."""

import random
from types import SimpleNamespace

import pytest
import torch
from test_schedules import engine_for

from narrowcast.engine.drafts import Pace
from narrowcast.engine.lookup import Lookup
from narrowcast.engine.sequence import Chunk, Sequence


def grow(lookup, sequence, tokens):
    lookup.chances(sequence)
    sequence.tokens.extend(tokens)
    lookup.learn(SimpleNamespace(sequence=sequence), tokens)


@pytest.mark.parametrize("seed", range(5))
def test_a_draft_follows_a_longest_earlier_match(seed):
    draw, lookup = random.Random(seed), Lookup()
    alphabet = [0, 1, 0xD800, 0xDC00, 262143]  # the middle two would pair up in UTF-16
    sequence = Sequence(draw.choices(alphabet, k=20), 999)
    for _ in range(150):
        grow(lookup, sequence, draw.choices(alphabet, k=1))
        text = sequence.tokens.tolist()
        lengths = {
            end: max(n for n in range(end + 1) if text[end - n : end] == text[len(text) - n :])
            for end in range(len(text))
        }
        longest = max(lengths.values())
        assert bool(lookup.chances(sequence)) == (longest > 0)
        if longest:
            drafts = [(text[end:] * 3)[:3] for end, length in lengths.items() if length == longest]
            assert lookup.draft({sequence: 3})[sequence] in drafts


def chosen_length(text, seconds_of):
    """After the engine has seen what each length that it tries costs."""
    engine, lookup, sequence = engine_for("llama"), Lookup(), Sequence(text[:1], 999)
    engine.runner.pads = False
    engine.add(sequence)
    grow(lookup, sequence, text[1:])
    engine.scheduler.running.append(engine.scheduler.waiting.pop())
    sequence.text.length = len(text) - 1
    for _ in range(60):
        length = engine.pace.lengths(lookup, False).get(sequence, 0)
        engine.pace.note(
            [Chunk(sequence, len(text) - 1, [0] * (1 + length), length, 1 + length)], lookup, seconds_of(length)
        )
    return length


def test_the_length_follows_acceptance_and_cost():
    copied = [*range(100), *range(40)]
    misleading = [token for other in range(100, 160) for token in (1, 2, 3, other)][:-1]
    assert chosen_length(copied, lambda length: 1 + length / 100) == 15
    assert chosen_length(copied, lambda length: 1 + length / 100 + 9 * (length > 3)) == 3
    assert chosen_length(copied, lambda length: 1 + length) == 0
    assert chosen_length(misleading, lambda length: 1.1 if length else 1) == 0


@pytest.mark.parametrize(("device", "tries_again"), [("cuda", False), ("cpu", True)])
def test_a_gpus_idle_time_at_one_length_counts_against_all(device, tries_again):
    sequence = type("Sequence", (), {"tokens": [0] * 9, "unread": 1, "finish_reason": None})()
    scheduler = SimpleNamespace(running=[sequence], together=True, most_drafted=lambda _: 15)
    runner = SimpleNamespace(device=torch.device(device), padded=int, width_for=lambda _: 1)
    drafter = SimpleNamespace(name="lookup", cost=0.0, chances=lambda _: [0.6, 0.3, 0.1])
    pace = Pace(scheduler, runner)

    def note(drafted, seconds):
        for _ in range(3):
            pace.note([SimpleNamespace(tokens=[0] * (1 + drafted), drafted=drafted, end=9 + drafted)], drafter, seconds)

    note(0, 1.0)
    note(pace.lengths(drafter, False)[sequence], 2.5)
    assert bool(pace.lengths(drafter, False)) == tries_again
    drafter.chances = lambda _: [0.95] * 15
    assert pace.lengths(drafter, False)[sequence] > 3
