"""Drafts are checked only where they pay."""

from types import SimpleNamespace

import pytest
import torch

from narrowcast.engine.drafts import Pace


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
