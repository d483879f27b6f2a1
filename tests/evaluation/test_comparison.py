from types import SimpleNamespace

import pytest
import torch
import transformers

from narrowcast.evaluation import comparison

READING, WRITING = 1000, 50  # tokens a second


class Clocked:
    """A model with a clock of its own. It compiles once for each shape, and every other call is disturbed."""

    device = "cpu"

    def __init__(self, context):
        self.config, self.now, self.shapes = transformers.LlamaConfig(max_position_embeddings=context), 0.0, []

    def generate(self, prompt, max_new_tokens, **settings):
        shape = (prompt.shape[1], max_new_tokens)
        assert sum(shape) <= self.config.max_position_embeddings
        assert settings["min_new_tokens"] == max_new_tokens  # or an end token would cut it short
        self.now += shape[0] / READING + (max_new_tokens - 1) / WRITING
        self.now += 30 * (shape not in self.shapes) + 0.1 * (len(self.shapes) % 2)
        self.shapes.append(shape)
        return prompt


@pytest.mark.parametrize(("context", "length"), [(2048, 512), (16, 16), (2048, 2)])
def test_speeds_leave_out_compiling_disturbances_and_the_prompt(context, length, monkeypatch):
    model = Clocked(context)
    monkeypatch.setattr(comparison, "time", SimpleNamespace(perf_counter=lambda: model.now))
    assert comparison.speeds(model, torch.arange(length)) == pytest.approx((READING, WRITING))
