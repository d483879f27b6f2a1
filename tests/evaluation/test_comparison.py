from types import SimpleNamespace

import pytest
import torch
import transformers

from narrowcast.evaluation import comparison

READING, WRITING = 1000, 50  # tokens a second


class Clocked:
    """A model with a clock of its own. It compiles once for each shape, and five calls in a row are disturbed."""

    device = "cpu"

    def __init__(self, context, busy_from):
        self.busy = range(busy_from, busy_from + 5)
        self.config, self.now, self.shapes = transformers.LlamaConfig(max_position_embeddings=context), 0.0, []

    def generate(self, prompt, max_new_tokens, **settings):
        shape = (prompt.shape[1], max_new_tokens)
        assert sum(shape) <= self.config.max_position_embeddings
        assert settings["min_new_tokens"] == max_new_tokens  # or an end token would cut it short
        self.now += shape[0] / READING + (max_new_tokens - 1) / WRITING
        self.now += 30 * (shape not in self.shapes) + 0.1 * (len(self.shapes) in self.busy)
        self.shapes.append(shape)
        return prompt


@pytest.mark.parametrize(("context", "length"), [(2048, 512), (16, 16), (2048, 2)])
def test_speeds_leave_out_compiling_disturbances_and_the_prompt(context, length, monkeypatch):
    for busy_from in range(18):
        model = Clocked(context, busy_from)
        monkeypatch.setattr(comparison, "time", SimpleNamespace(perf_counter=lambda model=model: model.now))
        assert comparison.speeds(model, torch.arange(length)) == pytest.approx((READING, WRITING))
