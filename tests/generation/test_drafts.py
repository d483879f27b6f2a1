"""Drafts change the speed of `generate`, and nothing that its caller sees."""

import copy

import pytest
import torch
import transformers
from generation_helpers import (
    assert_generates_alike,
    build,
    generated,
    like_a_gpu,
    on_the_fast_path,
    pair,
    prompt,
    small,
    watch_sequences,
)
from helpers import relative_error

import narrowcast as nc

pytestmark = pytest.mark.usefixtures("drafts_are_free")
PLAIN = {"return_dict_in_generate": False, "output_scores": False, "output_logits": False}
# Cold enough for a random model to repeat itself, and not so cold that it always does.
SAMPLED = {"do_sample": True, "temperature": 0.05, "top_k": 3, "top_p": 0.9}


def tokens_a_pass(sequences):
    return sum(len(each.answer) for each in sequences) / sum(each.passes for each in sequences)


def nearly(model):
    """An assistant that is often right."""
    assistant = copy.deepcopy(model)
    weight = assistant.get_output_embeddings().weight
    weight.detach().add_(
        torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)).to(weight) * weight.std() / 4
    )
    return assistant


@pytest.mark.parametrize("lengths", [(9,), (9, 4, 6)], ids=str)
@pytest.mark.parametrize(
    "settings",
    [PLAIN, {}, PLAIN | SAMPLED, SAMPLED, PLAIN | SAMPLED | {"repetition_penalty": 1.05, "eos_token_id": [5, 17]}],
    ids=["greedy", "scores", "sampled", "sampled scores", "penalty"],
)
@pytest.mark.parametrize("drafter", ["text", "assistant"])
def test_the_tokens_and_the_random_stream_are_the_plain_loops(drafter, settings, lengths, device, monkeypatch):
    like_a_gpu(monkeypatch)
    ordinary, fast = pair("gemma3_text", device)
    call, sequences = prompt(*lengths, device=device) | settings | {"max_new_tokens": 40}, watch_sequences(monkeypatch)
    expected, next_draw = generated(ordinary, **call), torch.rand(1, device=device)
    with on_the_fast_path():
        actual = generated(fast, **call, **{"assistant_model": nearly(ordinary)} if drafter == "assistant" else {})
    assert torch.rand(1, device=device) == next_draw
    assert getattr(actual, "sequences", actual).tolist() == getattr(expected, "sequences", expected).tolist()
    if "output_logits" not in settings:
        assert relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-4
    assert tokens_a_pass(sequences) > 1


@pytest.mark.parametrize("with_a_processor", [True, False])
def test_callbacks_are_called_as_without_drafts(with_a_processor, device, monkeypatch):
    def events_of(model):
        events = []

        class Streamer:
            def put(self, tokens):
                events.append((tokens.device.type, tokens.dtype, tokens.tolist()))

            def end(self):
                events.append("end")

        def processor(ids, scores):
            events.append(("process", ids.device, ids.tolist(), scores.dtype))
            return scores

        def is_done(ids, scores):
            events.append(("stop?", ids.device, ids.tolist(), scores))
            return torch.tensor([21, 30], device=device) <= ids.shape[1]

        callbacks = {"streamer": Streamer(), "logits_processor": [processor] * with_a_processor}
        ids = model.generate(
            **prompt(4, 2, device=device), **callbacks, stopping_criteria=[is_done], max_new_tokens=40, eos_token_id=2
        )
        return events, ids.tolist()

    like_a_gpu(monkeypatch)
    (ordinary, fast), sequences = pair(device=device), watch_sequences(monkeypatch)
    with on_the_fast_path():
        assert events_of(fast) == events_of(ordinary)
    assert tokens_a_pass(sequences) > 1


@pytest.mark.parametrize("model_type", ["qwen3_5", "deepseek_v3"])
def test_states_and_latents_are_taken_back(model_type, device, monkeypatch):
    like_a_gpu(monkeypatch)
    ordinary, sequences = build(model_type).to(device), watch_sequences(monkeypatch)
    fast, call = nc.optimize(copy.deepcopy(ordinary)), prompt(8, 3, device=device) | {"eos_token_id": None}
    monkeypatch.setattr(
        type(fast), "_is_stateful", False, raising=False
    )  # transformers 5.17 refuses drafts for such models
    call |= {"max_new_tokens": 14}
    expected = generated(ordinary, **call)
    with on_the_fast_path():
        ids = generated(fast, **call | PLAIN, assistant_model=(assistant := nearly(ordinary)))
        assert (ids.tolist(), tokens_a_pass(sequences) > 1) == (expected.sequences.tolist(), True)
        actual = generated(fast, **call, assistant_model=assistant)
    more = call | {
        "input_ids": ids,
        "attention_mask": torch.nn.functional.pad(call["attention_mask"], (0, 14), value=1),
    }
    ours, theirs = (
        generated(ordinary, **more | {"max_new_tokens": 1}, past_key_values=each.past_key_values)
        for each in (actual, expected)
    )
    assert relative_error(ours.logits[0], theirs.logits[0]) < 1e-4


def test_only_an_argument_turns_drafts_on_again(monkeypatch):
    ordinary, sequences = small(), watch_sequences(monkeypatch)
    fast, call = nc.optimize(copy.deepcopy(ordinary), speculate=False), prompt(9) | {"max_new_tokens": 30}
    _, expected = assert_generates_alike(ordinary, fast, **call)
    assert tokens_a_pass(sequences) == 1
    with on_the_fast_path():
        assert fast.generate(**call, prompt_lookup_num_tokens=2).tolist() == expected.sequences.tolist()
    assert 1 < tokens_a_pass(sequences[-1:]) <= 3


def test_a_model_whose_tokens_share_a_scale_gets_no_drafts_unasked(monkeypatch):
    sequences, call = watch_sequences(monkeypatch), prompt(9) | {"max_new_tokens": 30}
    for activations, has_drafts in (("fp8_e4m3:tensor", False), ("fp8_e4m3:row", True)):
        nc.optimize(nc.quantize_model(small(format=None), "fp8_e4m3", activations=activations)).generate(**call)
        assert (tokens_a_pass(sequences[-1:]) > 1) == has_drafts


@pytest.mark.parametrize("speculate", [False, True])
def test_no_guess_passes_the_last_position(monkeypatch, drafts_are_free, speculate):
    like_a_gpu(monkeypatch)
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=48, n_positions=24, n_embd=32, n_layer=1, n_head=2, eos_token_id=None)
    ordinary = transformers.GPT2LMHeadModel(config).eval()
    call = prompt(5) | {"max_new_tokens": 99, "stopping_criteria": [lambda ids, _: torch.tensor([ids.shape[1] > 24])]}
    fast = nc.optimize(copy.deepcopy(ordinary), speculate=speculate)
    with on_the_fast_path():
        assert fast.generate(**call).tolist() == ordinary.generate(**call).tolist()


def test_an_assistant_that_does_not_fit():
    fast = pair()[1]
    with pytest.raises(ValueError, match="different tokenizers"):
        fast.generate(**prompt(5), max_new_tokens=3, assistant_model=small(vocab_size=64))
    hooked = small()
    hooked.model.norm.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="ordinary path: of its assistant, model.norm has a hook"):
        ids = fast.generate(**prompt(5), max_new_tokens=3, assistant_model=hooked)
    assert ids.tolist() == fast.generate(**prompt(5), max_new_tokens=3).tolist()
