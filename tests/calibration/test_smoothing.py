import copy

import pytest
import torch
from checkpoint_helpers import tiny
from torch import nn

import narrowcast as nc
from narrowcast.calibration.folds import DenseModel, exact_folds, rescalings_of
from narrowcast.calibration.samples import batches_of
from narrowcast.calibration.smoothing import smoothing_factors
from narrowcast.evaluation.layer_losses import layer_losses
from narrowcast.weights.planning import chosen_layers

IDS, HELD_OUT = torch.randint(48, (2, 16, 32), generator=torch.Generator().manual_seed(0))
LLAMA = {"input_layernorm": 3, "post_attention_layernorm": 2, "up_proj": 1}


def dense_of(model, skip=("lm_head",)):
    return DenseModel(model, chosen_layers(model, skip), None)


def folds_of(model, batch, skip=("lm_head",)):
    """The number of readers, by the source's own name."""
    return {each.source.rpartition(".")[2]: len(each.readers) for each in exact_folds(dense_of(model, skip), batch)}


def with_loud_channels():
    """A few channels of each input are 16 times the others, and their weights as much smaller."""
    model = tiny("llama")
    folds = exact_folds(dense_of(model), {"input_ids": IDS})
    factors = {fold: torch.where(torch.arange(fold.width) % 16 == 3, 1 / 16, 1.0) for fold in folds}
    for name, rescaling in rescalings_of(factors).items():
        rescaling.apply(model.get_submodule(name))
    return model


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("llama", {}, LLAMA),
        ("llama", {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True}, LLAMA | {"v_proj": 1}),
        ("phi3", {}, {"input_layernorm": 1, "post_attention_layernorm": 1, "gate_up_proj": 1}),
        ("gpt2", {}, {"ln_1": 1, "c_attn": 1, "ln_2": 1}),  # GELU does not let a factor through
        ("gemma2", {}, {"up_proj": 1}),  # its norms multiply by 1 + weight
        ("olmo2", {}, {"up_proj": 1}),  # its norms write to the residual stream
        (
            "qwen3_moe",
            {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
            {"input_layernorm": 3},
        ),
    ],
)
def test_smoothing_leaves_the_dense_model_the_same_function(kind, settings, expected):
    model = tiny(kind, **settings)
    for each in model.parameters():
        each.detach().add_(0.1 * torch.randn_like(each) * (each.ndim == 1))
    before, (batch,) = copy.deepcopy(model), batches_of(model, IDS[:4])
    assert folds_of(model, batch) == expected
    for name, rescaling in rescalings_of(smoothing_factors(dense_of(model), [batch])).items():
        assert not torch.equal(rescaling.apply(model.get_submodule(name)).weight, before.get_submodule(name).weight)
    torch.testing.assert_close(model(HELD_OUT).logits, before(HELD_OUT).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_finds_the_same_folds(dtype, device):
    assert folds_of(tiny("llama").to(device, dtype), {"input_ids": IDS[:2]}) == LLAMA
    assert folds_of(tiny("gemma2").to(device, dtype), {"input_ids": IDS[:2]}) == {"up_proj": 1}


def test_a_skipped_reader_costs_only_its_own_fold():
    dense = dense_of(tiny("llama", num_hidden_layers=2), ["lm_head", "0.self_attn.k_proj"])
    sources = {each.source for each in exact_folds(dense, {"input_ids": IDS[:2]})}
    assert len(sources) == 5
    assert "model.layers.0.input_layernorm" not in sources


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.text = nn.LayerNorm(32), nn.Linear(32, 32)

    def forward(self, x, is_image=False):
        return (self.image if is_image else self.text)(input=self.norm(x))


class Indexed(Branches):
    def forward(self, x):
        x = self.norm(x)
        y, _ = self.text(x), self.indexer(x.flip(0))  # as if it mattered only for longer inputs
        return y


def test_a_reader_that_leaves_no_mark_on_this_output_is_noticed():
    model = Indexed()
    model.indexer = nn.Linear(32, 8)
    assert folds_of(model, {"x": torch.randn(8, 32)}) == {}


def test_what_a_trial_cannot_show_is_left_alone():
    plain, branching, tied, batch = Branches(), Branches(), Branches(), {"x": torch.randn(8, 32)}
    branching.image = nn.Linear(32, 32)
    tied.table = nn.Embedding(32, 32)
    tied.table.weight = tied.text.weight
    assert [folds_of(each, batch) for each in (plain, branching, tied)] == [{"norm": 1}, {}, {}]


@pytest.mark.parametrize(("format", "recipe"), [("nvfp4", "default"), ("mxfp4", "thorough")])
def test_four_bit_activations_are_smoothed_unless_refused(format, recipe, device):
    dense = with_loud_channels().to(device)
    smooth, rough = (
        nc.calibrate(copy.deepcopy(dense), format, IDS, format, recipe=recipe, smooth=each) for each in (None, False)
    )
    assert nc.evaluate(smooth, HELD_OUT, dense).kl < 0.5 * nc.evaluate(rough, HELD_OUT, dense).kl
    assert torch.equal(rough.model.layers[0].input_layernorm.weight, dense.model.layers[0].input_layernorm.weight)


def test_smoothing_is_not_counted_as_a_layers_loss():
    dense = with_loud_channels()
    model = nc.calibrate(copy.deepcopy(dense), "nvfp4", IDS, "nvfp4")
    total = sum(layer_losses(model, dense, list(HELD_OUT)).values())
    assert total == pytest.approx(nc.evaluate(model, HELD_OUT, dense).kl, rel=0.5)


@pytest.mark.parametrize("settings", [{"smooth": True}, {"recipe": "distill", "steps": 2}], ids=str)
def test_a_rotated_model_computes_the_same_and_is_saved_so(settings, tmp_path):
    dense = tiny("llama")
    model = nc.calibrate(copy.deepcopy(dense), "mxfp8", IDS, rotate=True, **settings)
    name = "model.layers.0.mlp.down_proj"
    weight, own = dense.get_submodule(name).weight, model.get_submodule(name).weight.dequantize()
    assert (own - weight).norm() > weight.norm()
    with torch.no_grad():
        logits, expected = model(HELD_OUT).logits, dense(HELD_OUT).logits
        assert (logits - expected).norm() < 0.1 * expected.norm()
        nc.save(model, tmp_path)
        assert torch.equal(nc.load(tmp_path, "cpu")(HELD_OUT).logits, logits)


def test_a_layer_that_is_read_but_never_called_is_not_rotated():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.called, self.read = nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x):
            return nn.functional.linear(self.called(x), self.read.weight)

    dense, x = Reader().requires_grad_(False), torch.randn(64, 32)
    with pytest.warns(UserWarning, match="never reached"):
        model = nc.calibrate(copy.deepcopy(dense), "mxfp8", [{"x": x}], rotate=True)
    assert (model(x) - dense(x)).norm() < 0.1 * dense(x).norm()
