import copy

import pytest
import torch
from checkpoint_helpers import packed, tiny
from helpers import assert_equal, assert_same_parts
from torch import nn

import narrowcast as nc

INPUTS = torch.randn(17, 256, 32, generator=torch.Generator().manual_seed(0)) * 3 * (torch.arange(32) < 6)
HELD_OUT, SAMPLES = INPUTS[0], [{"input": each} for each in INPUTS[1:]]


class Twice(nn.Sequential):
    """Calibration sees only a layer's first call, but training sees the whole model."""

    def forward(self, input):
        return super().forward(input) + super().forward(input.flip(-1))


def network():
    torch.manual_seed(0)
    return Twice(nn.Linear(32, 64), nn.Tanh(), nn.RMSNorm(64), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))


@pytest.fixture(scope="module")
def distilled():
    return nc.calibrate(network(), "mxfp4", SAMPLES, recipe="distill")


def test_it_comes_closer_than_the_thorough_recipe(distilled):
    thorough = nc.calibrate(network(), "mxfp4", SAMPLES, recipe="thorough")
    before, after = ((each(HELD_OUT) - network()(HELD_OUT)).square().sum() for each in (thorough, distilled))
    assert after < 0.5 * before


def test_norms_are_trained_but_not_written_to():
    model = network()
    before = model[2].weight.detach()
    nc.calibrate(model, "mxfp4", SAMPLES, recipe="distill", steps=32)
    assert (before == 1).all()
    assert 0 < (model[2].weight - 1).abs().max() < 0.25


def test_a_killed_run_resumes_to_the_same_bytes(distilled, tmp_path, monkeypatch):
    def interrupt(done, total):
        if done == total - 60:
            raise KeyboardInterrupt

    model, steps, step = network(), [], torch.optim.Adam.step
    with pytest.raises(KeyboardInterrupt):
        nc.calibrate(model, "mxfp4", SAMPLES, recipe="distill", resume=tmp_path, progress=interrupt)
    assert_equal(model(HELD_OUT), network()(HELD_OUT))
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: steps.append(step(self)))
    nc.calibrate(model, "mxfp4", SAMPLES, recipe="distill", resume=tmp_path)
    assert len(steps) == 64
    for key, weight in packed(distilled.state_dict()).items():
        assert_same_parts(model.get_parameter(key), weight)
    assert_equal(model[2].weight, distilled[2].weight)


def test_a_smoothed_mixture_of_experts_is_no_worse_for_a_few_wild_steps(device):
    dense = tiny("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32).to(device, torch.bfloat16)
    samples, held_out = torch.randint(48, (2, 32, 32), generator=torch.Generator().manual_seed(0))
    thorough, distilled = (
        nc.calibrate(copy.deepcopy(dense), "nvfp4", samples, "nvfp4", **options)
        for options in ({"recipe": "thorough"}, {"recipe": "distill", "steps": 2})
    )
    assert not any("forward" in vars(each) for each in distilled.modules())
    assert nc.evaluate(distilled, held_out, dense).kl < 1.2 * nc.evaluate(thorough, held_out, dense).kl


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 5}, "for recipe='distill'"),
        ({"recipe": "distill", "steps": 0}, "positive"),
        ({"recipe": "distill"}, "at least two"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        nc.calibrate(network(), "mxfp4", SAMPLES[:1], **options)
