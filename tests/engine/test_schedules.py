"""The engine against the model's own forward, while sequences come, go, share their starts and run out of pages."""

import collections
import copy
import functools
import random

import pytest
import torch
from generation_helpers import build, small

import narrowcast as nc
from narrowcast.engine.lookup import Lookup
from narrowcast.engine.loop import Engine
from narrowcast.engine.sampler import seeded_noise
from narrowcast.engine.sequence import Sampling, Sequence
from narrowcast.integrations.transformers.generation.plan import make_plan
from narrowcast.ops.step import Rule, sample

CHUNKED = {"attention_chunk_size": 12, "floor_scale": 4, "intermediate_size_mlp": 64, "num_local_experts": 2}
MODELS = {
    "llama": functools.partial(small, initializer_range=0.2),
    "gpt_oss": functools.partial(small, "gpt_oss"),
    "llama4_text": functools.partial(small, "llama4_text", no_rope_layers=[1, 0], **CHUNKED),
    "qwen3_5": functools.partial(build, "qwen3_5"),
}
RULES = [Rule(), Rule(frequency_penalty=0.02, presence_penalty=0.1), Rule(0.05, 4, 0.9, 0.01, 1.1)]


@functools.cache
def models(name, device):
    ordinary = MODELS[name]().to(device).requires_grad_(False)
    return ordinary, make_plan(nc.optimize(copy.deepcopy(ordinary)), None).model


def engine_for(name, device="cpu", **options):
    """With all that a GPU's does, on a CPU too."""
    model = models(name, torch.device(device))[1]
    engine = Engine(model, page_size=16, **options)
    engine.runs_ahead, engine.runner.pads = True, model.rows == "ragged"
    return engine


def finish(engine, *sequences):
    for each in sequences:
        engine.add(each)
    while engine.is_busy:
        engine.step()
    return sequences


def assert_is_the_models(sequence, ordinary, forced=()):
    """Each token, but for `forced` indices, is what its rule picks from one plain pass over the whole text."""
    ids, sampling, start = (
        torch.tensor(sequence.tokens, device=ordinary.device).long(),
        sequence.sampling,
        sequence.prompt_length,
    )
    logits = ordinary(ids[None]).logits[0]
    for index in {*range(start, len(ids))}.difference(forced):
        counts = torch.stack([each.bincount(minlength=logits.shape[1]) for each in (ids[:start], ids[start:index])])
        noise, rules = torch.ones_like(logits[:1]), torch.tensor([sampling.rule], device=ids.device)
        if sampling.noise is not None:
            sampling.noise(index - start, noise[0])
        assert sample(logits[None, index - 1], rules, noise, counts[None].int()) == ids[index]
    if sampling.logprobs is not None and sequence.finish_reason != "cancelled":
        assert sorted(sequence.logprobs) == list(range(1 if sampling.scores_prompt else start, len(ids)))
        for index, (chosen, likeliest) in sequence.logprobs.items():
            expected = logits[index - 1].log_softmax(-1)
            wanted = [expected[ids[index]].item(), *expected.topk(sampling.logprobs).values.tolist()]
            assert [chosen, *(value for _, value in likeliest)] == pytest.approx(wanted, abs=1e-3)


def assert_holds_nothing(engine):
    while engine.scheduler.evict():
        pass
    for pool in (*engine.cache.pools.values(), engine.cache.slots):
        assert (sorted(pool.free), any(pool.holders)) == (list(range(1, pool.size + 1)), False)


def random_sequence(draw, earlier, device):
    """It often begins as another did, or goes on from one."""
    start = draw.choice([[], *(each.tokens.tolist() for each in earlier[-4:])])
    start = start[: draw.choice([70, draw.randint(0, 70)])]
    prompt = start + [draw.randrange(3, 48) for _ in range(draw.randint(0 if start else 1, 25))]
    rule, logprobs = draw.choice(RULES), draw.choice([None, None, 0, 2])
    noise = seeded_noise(draw.randrange(99), device) if rule.temperature else None
    sampling = Sampling(rule, noise, logprobs=logprobs, scores_prompt=logprobs is not None and draw.random() < 0.4)
    return Sequence(prompt, draw.choice([0, 1, 9, 24, 24]), sampling, {draw.randrange(48)})


@pytest.mark.usefixtures("drafts_are_free")
@pytest.mark.parametrize(
    ("name", "seed"), [("llama", 0), ("llama", 1), ("gpt_oss", 2), ("gpt_oss", 3), ("llama4_text", 4), ("qwen3_5", 5)]
)
def test_random_schedules(name, seed, device):
    draw, sequences, forced = random.Random(seed), [], collections.defaultdict(set)
    engine = engine_for(
        name, device, cache_tokens=144, budget=draw.choice([20, 64]), most_rows=5, shares_prefixes=seed != 3
    )
    engine.drafter, engine.runs_ahead = Lookup(), seed != 1
    while len(sequences) < 16 or engine.is_busy:
        if len(sequences) < 16 and draw.random() < 0.35:
            sequences.append(random_sequence(draw, sequences, device))
            engine.add(sequences[-1])
        if sequences and draw.random() < 0.03:
            engine.finish(draw.choice(sequences))
        for each in engine.scheduler.running[:]:
            if each.answer and each.finish_reason is None and each.sampling.logprobs is None and draw.random() < 0.1:
                forced[each] |= set(range(len(each.tokens), len(each.tokens) + (count := draw.randint(1, 4))))
                engine.extend(each, [draw.randrange(48) for _ in range(count)])
        engine.step()
    for each in sequences:
        assert each.is_done
        assert each.finish_reason == "cancelled" or not each.room or each.tokens[-1] in each.stop_tokens
        assert not set(each.answer[:-1]) & each.stop_tokens
        assert_is_the_models(each, models(name, device)[0], forced[each])
    assert_holds_nothing(engine)


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_when_pages_run_out_a_sequence_is_read_again(name, monkeypatch):
    engine, starts = engine_for(name, cache_tokens=48), []
    run = engine.runner.run
    monkeypatch.setattr(
        engine.runner, "run", lambda chunks, *more: starts.extend(c.start for c in chunks) or run(chunks, *more)
    )
    for each in finish(engine, Sequence(range(3, 13), 30), Sequence(range(20, 30), 30)):
        assert len(each.answer) == 30
        assert_is_the_models(each, models(name, torch.device("cpu"))[0])
    assert starts.count(0) == 3
    with pytest.raises(ValueError, match="may take 49 tokens; the cache has 48"):
        engine.add(Sequence(range(9), 40))


@pytest.mark.parametrize(("name", "reused"), [("gpt_oss", [43, 21, 0]), ("qwen3_5", [43, 0, 0])])
def test_a_prefix_is_reused_to_the_token_or_to_the_last_state(name, reused):
    engine = engine_for(name, shares_prefixes=True)
    (first,) = finish(engine, Sequence(range(3, 43), 4))
    later = [finish(engine, Sequence(prompt, 3))[0] for prompt in ([*first.tokens, 7], [*first.tokens[:21], 2, 2], [2])]
    assert [each.reused for each in later] == reused
    for each in later:
        assert_is_the_models(each, models(name, torch.device("cpu"))[0])


def test_equal_prompts_that_come_together_are_read_once():
    sequences = finish(engine_for("llama", shares_prefixes=True), *(Sequence(range(3, 43), 3) for _ in range(3)))
    assert [(each.reused, each.answer) for each in sequences] == [(n, sequences[0].answer) for n in (0, 39, 39)]


def test_a_long_prompt_does_not_stall_an_answer():
    engine, short, long = engine_for("llama", budget=20), Sequence([5], 50), Sequence([7] * 99, 1)
    engine.add(short)
    engine.add(long)
    for count in range(1, 5):
        engine.step()
        assert (len(short.answer), long.answer) == (count, [])


def test_a_prompt_is_spread_over_the_passes_of_an_answer_and_read_whole_without_one():
    scheduler = engine_for("llama").scheduler
    scheduler.spreads = True
    for prompts, expected in (([1000], [1000]), ([1, 1000], [1, 255]), ([1, 3000, 3000], [1, 511])):
        scheduler.running = [Sequence([7] * length, 1) for length in prompts]
        for each in scheduler.running:
            each.text = scheduler.cache.new_text()
        assert [len(chunk.tokens) for chunk in scheduler.schedule({}, {})] == expected


def test_a_row_without_a_token_ends_alone():
    def forbid_all(logits, draft):
        logits.fill_(-torch.inf)

    engine = engine_for("llama")
    failed, other = finish(engine, Sequence([5], 4, Sampling(Rule(1.0), adjust=forbid_all)), Sequence([6], 4))
    assert (failed.finish_reason, failed.answer, other.finish_reason) == ("error", [], "length")
    assert_holds_nothing(engine)
