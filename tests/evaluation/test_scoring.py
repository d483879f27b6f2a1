import copy
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from checkpoint_helpers import tiny

import narrowcast as nc
from narrowcast.evaluation import scoring
from narrowcast.evaluation.layer_losses import layer_losses

IDS = torch.randint(48, (6, 20), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def test_the_figures_are_those_of_their_definitions(monkeypatch, device):
    monkeypatch.setattr(scoring, "_LOGITS_AT_ONCE", 7 * 48)
    dense = tiny("llama")
    model = nc.quantize_model(copy.deepcopy(dense), "mxfp4").to(device)
    score = nc.evaluate(model, IDS, dense)
    ours, theirs = (m(IDS.to(m.device)).logits[:, :-1].cpu().double().log_softmax(-1) for m in (model, dense))
    by_token = F.kl_div(ours, theirs, log_target=True, reduction="none").sum(-1)
    assert score.kl_p99 == pytest.approx(float(by_token.flatten().sort().values[-2]), rel=1e-3)  # of 114 tokens
    kl = by_token.mean(1)
    top1 = (ours.argmax(-1) == theirs.argmax(-1)).double().mean(1)
    loss = F.nll_loss(ours.mT, IDS[:, 1:], reduction="none").mean(1)
    assert score.tokens == 6 * 19
    assert score.reference_perplexity == pytest.approx(math.exp(dense(IDS, labels=IDS).loss), rel=1e-5)
    found = (score.kl, score.kl_error, score.top1, score.top1_error, score.perplexity, score.perplexity_error)
    perplexity = loss.mean().exp()
    wanted = (
        kl.mean(),
        kl.std() / 6**0.5,
        top1.mean(),
        top1.std() / 6**0.5,
        perplexity,
        perplexity * loss.std() / 6**0.5,
    )
    assert found == pytest.approx([float(each) for each in wanted], rel=1e-3)


def test_a_model_in_training_is_scored_without_dropout_and_left_in_training():
    model = tiny("llama", attention_dropout=0.5).train()
    score = nc.evaluate(model, IDS, model)
    assert (score.kl, score.top1) == (0, 1)
    assert all(each.training for each in model.modules())
    assert nc.evaluate(model, IDS).kl is None


def test_rows_of_any_length_stream_through_and_none_is_kept():
    model, alive = tiny("llama"), []
    model.lm_head.register_forward_hook(lambda _, __, logits: alive.append(weakref.ref(logits)))

    def rows():
        for length in (20, 5, 11):
            assert not any(each() is not None for each in alive)
            yield IDS[0, :length]

    score = nc.evaluate(model, rows())
    alone = [nc.evaluate(model, IDS[:1, :length]) for length in (20, 5, 11)]
    assert math.log(score.perplexity) * 33 == pytest.approx(sum(math.log(s.perplexity) * s.tokens for s in alone))
    assert all(0 < each.perplexity_error < math.inf for each in alone)


def test_bad_arguments():
    model, broken = tiny("llama"), tiny("llama")
    broken.lm_head.weight.detach()[3] = torch.nan
    for arguments, message in [
        ((model, []), "empty"),
        ((model, IDS[:, :1]), "at least 2 tokens"),
        ((model, IDS[0]), r"\[n, length\]"),
        ((model, IDS - 1), "token id -1"),
        ((model, "text"), "not str"),
        ((model, IDS, "a name"), "reference must be an nn.Module"),
        ((model, IDS, tiny("llama", vocab_size=50)), "48 tokens in its vocabulary, and the reference 50"),
        ((model, IDS, broken), "reference's logits hold a NaN"),
        ((model.model, IDS), "gives no logits"),
    ]:
        with pytest.raises(nc.NarrowcastError, match=message):
            nc.evaluate(*arguments)


def test_a_layers_estimated_loss_is_the_kl_that_it_causes_alone():
    dense, rows = tiny("llama"), torch.randint(48, (8, 128), generator=torch.Generator().manual_seed(0))
    model = copy.deepcopy(dense)
    nc.quantize_model(model.model.layers[0].mlp.down_proj, "mxfp4")
    nc.quantize_model(model.model.layers[0].mlp.up_proj, "mxfp8")
    losses = layer_losses(model, dense, rows)
    assert list(losses) == ["model.layers.0.mlp.down_proj", "model.layers.0.mlp.up_proj"]
    assert sum(losses.values()) == pytest.approx(nc.evaluate(model, rows, dense).kl, rel=0.25)
