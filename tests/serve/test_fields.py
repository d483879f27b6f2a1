"""Each field's meaning, against the same model in process."""

import copy
import json
import math
from collections import Counter

import openai
import pytest
import torch
from serve_helpers import SIZE, byte_tokenizer, greedy, random_model, running, user

import narrowcast as nc
from narrowcast.serve.model import Prompt, ServedModel, Settings

TOKENIZER = byte_tokenizer()
PROMPT = TOKENIZER.encode("one, two, one, two")
LETTERS = {str(token): 100 for token in range(TOKENIZER.encode("!")[0], TOKENIZER.encode("~")[0] + 1)}


@pytest.fixture(scope="module")
def model():
    return random_model()


@pytest.fixture(scope="module", params=["fast", "ordinary"])
def either(request, model):
    """A hook keeps a model off the fast path."""
    own = copy.deepcopy(model)
    if request.param == "ordinary":
        own.model.register_forward_hook(lambda *_: None)
    with running(own, TOKENIZER) as server:
        assert (server.served.worker.engines[None].fast is None) == (request.param == "ordinary")
        yield server


@pytest.fixture(scope="module")
def server(model):
    with running(copy.deepcopy(model), TOKENIZER) as server:
        yield server


def logprobs_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def text_of(tokens):
    return TOKENIZER.decode([token for token in tokens if token < 256])


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_gets_what_generate_writes(either, model, stream):
    prompt = TOKENIZER.apply_chat_template(user("hello"), return_dict=False)
    choice = either.choice(stream, max_completion_tokens=12)
    assert (choice.message.content, choice.finish_reason) == (text_of(greedy(model, prompt, 12)), "length")


def test_usage_counts_a_prompt_once_and_every_choice(server):
    reply = server.chat("usage", max_tokens=5, n=3, seed=0)
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (15, 15, 30)
    assert [each.index for each in reply.choices] == [0, 1, 2]
    assert len({each.message.content for each in reply.choices}) == 3
    *chunks, last = server.chat("usage", max_tokens=5, n=3, seed=0, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens, last.usage.prompt_tokens_details.cached_tokens) == ([], 30, 14)
    assert all(each.to_dict()["usage"] is None and each.id == last.id for each in chunks)
    for choice in reply.choices:
        own = [each.choices[0] for each in chunks if each.choices[0].index == choice.index]
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + ["length"]


def test_prompts_may_be_texts_tokens_or_lists_of_either(either, model):
    expected = [text_of(greedy(model, each, 4)) for each in (PROMPT, PROMPT[:5])]
    assert either.text("one, two, one, two", max_tokens=4) == either.text(PROMPT, max_tokens=4) == expected[0]
    for prompts in (["one, two, one, two", "one, "], [PROMPT, PROMPT[:5]]):
        reply = either.complete(prompts, max_tokens=4, n=2, temperature=0)
        assert [each["text"] for each in reply["choices"]] == [expected[0]] * 2 + [expected[1]] * 2
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (len(PROMPT) + 5, 16)


@pytest.mark.parametrize(("length", "count"), [(1, 2), (18, 0), (18, 3), (600, 1)])
def test_echo_scores_the_prompt(either, model, length, count):
    prompt = (PROMPT * 40)[:length]
    tokens = prompt + (greedy(model, prompt, count) if count else [])
    expected = logprobs_of(model, tokens)[:-1]
    choice = either.complete(prompt, max_tokens=count, echo=True, logprobs=2)["choices"][0]
    scores = choice["logprobs"]
    assert choice["text"] == text_of(tokens)
    assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
    assert scores["token_logprobs"][1:] == pytest.approx(expected[range(len(expected)), tokens[1:]].tolist(), abs=1e-4)
    best = [max(each.values()) for each in scores["top_logprobs"][1:]]
    assert best == pytest.approx(expected.amax(1).tolist(), abs=1e-4)
    assert all(token in top for token, top in zip(scores["tokens"][1:], scores["top_logprobs"][1:], strict=True))
    assert scores["text_offset"][: length + 1] == list(range(min(length + 1, len(tokens))))


def test_a_streamed_completion_is_the_whole_one(server):
    fields = {"model": "m", "prompt": "Łódź", "max_tokens": 9, "echo": True, "logprobs": 1}
    whole = server.client.completions.create(**fields).choices[0]
    chunks = [each.choices[0] for each in server.client.completions.create(**fields, stream=True)]
    assert ("".join(each.text for each in chunks), chunks[-1].finish_reason) == (whole.text, "length")
    assert [token for each in chunks[:-1] for token in each.logprobs.tokens] == whole.logprobs.tokens
    assert whole.logprobs.tokens[:2] == [r"bytes:\xc5", r"bytes:\x81"]
    assert server.send("/v1/completions", fields | {"stream": True})[2].endswith("\n\ndata: [DONE]\n\n")


@pytest.mark.parametrize("stream", [False, True])
def test_a_chats_logprobs_are_the_models_own_whatever_the_sampling(either, model, stream):
    fields = {"max_tokens": 6, "temperature": 1.5, "logit_bias": LETTERS, "logprobs": True, "top_logprobs": 3}
    choice, prompt = either.choice(stream, **fields), TOKENIZER.apply_chat_template(user("hello"), return_dict=False)
    answer, entries = TOKENIZER.encode(choice.message.content), choice.logprobs.content
    expected = logprobs_of(model, prompt + answer)[len(prompt) - 1 : -1]
    assert b"".join(bytes(each.bytes) for each in entries).decode() == choice.message.content
    assert [each.logprob for each in entries] == pytest.approx(expected[range(6), answer].tolist(), abs=1e-4)
    found = torch.tensor([[top.logprob for top in each.top_logprobs] for each in entries])
    torch.testing.assert_close(found, expected.topk(3).values, atol=1e-4, rtol=0)


@pytest.mark.parametrize("penalties", [(2, 0, 1), (0, 2, 1), (-0.5, 0.3, 1), (0, 0, 3)])
def test_penalties_count_the_answer_and_only_repetition_counts_the_prompt(either, model, penalties):
    frequency, presence, repetition = penalties
    answer = []
    for _ in range(10):
        with torch.no_grad():
            scores = model(torch.tensor([PROMPT + answer])).logits[0, -1]
        for token in {*PROMPT, *answer}:
            scores[token] *= repetition if scores[token] < 0 else 1 / repetition
        for token, count in Counter(answer).items():
            scores[token] -= count * frequency + presence
        scores[PROMPT] += 1
        answer.append(int(scores.argmax()))
    fields = {"frequency_penalty": frequency, "presence_penalty": presence, "repetition_penalty": repetition}
    if repetition != 1:  # a bias comes before that penalty
        ids = model.generate(torch.tensor([PROMPT]), max_new_tokens=10, repetition_penalty=3.0)
        assert either.text(PROMPT, max_tokens=10, **fields) == text_of(ids[0, -10:].tolist())
    else:
        assert either.text(PROMPT, max_tokens=10, logit_bias=dict.fromkeys(PROMPT, 1), **fields) == text_of(answer)


def test_a_seed_fixes_its_own_answer_and_no_other(either):
    def text(**fields):
        return either.text(PROMPT, max_tokens=10, temperature=2, logit_bias=LETTERS, **fields)

    assert text(seed=1) == text(seed=1) != text(seed=2)
    assert [text(seed=7), text()][1] != [text(seed=7), text()][1]


def test_draws_follow_the_models_distribution_and_its_filters(server, model):
    chances = logprobs_of(model, PROMPT)[-1].exp().sort(descending=True).values

    def ranks(**fields):
        choices = server.complete(PROMPT, max_tokens=1, n=128, seed=0, logprobs=0, **fields)["choices"]
        drawn = (math.exp(each["logprobs"]["token_logprobs"][0]) for each in choices)
        return {int((chances - each).abs().argmin()) for each in drawn}

    assert max(ranks(temperature=2)) > 100  # no hidden top_k
    assert ranks(top_k=3) == {0, 1, 2}
    assert ranks(top_p=float(chances[:2].sum()) - 1e-4) == {0, 1}
    assert ranks(min_p=float(chances[3] / chances[0]) - 1e-4) == {0, 1, 2, 3}
    assert ranks(temperature=1e-40) == ranks(top_p=0) == {0}
    assert len({server.text(PROMPT, max_tokens=4, top_p=0.9, seed=seed) for seed in range(3)}) == 3


def test_what_a_request_leaves_out_comes_from_the_generation_config(model):
    own, first = copy.deepcopy(model), greedy(model, PROMPT, 1)[0]
    settings = {"do_sample": True, "top_k": 1, "suppress_tokens": [first], "no_repeat_ngram_size": 2}
    own.generation_config.update(**settings, repetition_penalty=1.5)
    expected = greedy(own, PROMPT, 12)
    with running(own, TOKENIZER) as server:
        assert server.text(PROMPT, max_tokens=12) == text_of(expected) != server.text(PROMPT, max_tokens=12, top_k=0)
    assert first not in expected


def test_an_answer_ends_with_the_context(server):
    reply = server.complete([5] * 2045, max_tokens=10**12)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (3, "length")


def test_without_a_limit_a_chat_may_fill_the_context_and_a_completion_has_16_tokens(model):
    own = copy.deepcopy(model)
    own.generation_config.max_new_tokens = 5
    served = ServedModel(nc.optimize(own), TOKENIZER, cache_tokens=4096)
    assert served.answers(Prompt(PROMPT), Settings())[0].job.most_new_tokens == 2048 - len(PROMPT)
    with running(own, TOKENIZER) as server:
        assert server.chat("a" * 2000).usage.total_tokens == 2048
        assert server.client.responses.create(model="m", input="a" * 2000).usage.total_tokens == 2048
        assert server.complete("a")["usage"]["completion_tokens"] == 16


def test_fields_that_cannot_change_the_answer_are_accepted(server):
    harmless = {"user": "me", "metadata": {"run": "1"}, "store": True, "service_tier": "auto", "modalities": ["text"]}
    harmless |= {"prompt_cache_key": "k", "safety_identifier": "s", "reasoning_effort": "none", "audio": None}
    harmless |= {"prediction": {"type": "content", "content": "a"}, "response_format": {"type": "text"}, "stop": []}
    reply = server.chat(max_tokens=4, **harmless)
    assert reply.choices[0].message.content == server.chat(max_tokens=4).choices[0].message.content
    assert reply.service_tier == "default"
    harmless = {"image": {"context_compression": "auto"}, "access_programs": {}, "background_options": {}}
    assert server.send("/v1/responses", {"input": "a", "max_output_tokens": 1} | harmless)[0] == 200
    body = json.dumps({"messages": user("a"), "max_tokens": 1}).encode("utf-8-sig")
    assert server.send("/v1/chat/completions", body)[0] == 200


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
CALL = {"id": "a", "function": {"name": "f", "arguments": "{"}}


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"generation_config": "{}"}, "generation_config", "not permitted"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs.chat_template", "not permitted"),
        ({"messages": user([IMAGE])}, "messages", "takes no images"),
        ({"messages": user([{"type": "file"}])}, "messages.0.content.0", "'text'"),
        ({"messages": user([{"type": "text"}])}, "messages.0.content.0.text", "required"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"content": "a"}]}, "messages.0.role", "required"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [CALL]}]},
            "messages.0.tool_calls.0.function.arguments",
            "EOF",
        ),
        ({"messages": user("\ud800")}, None, "Invalid JSON"),
        ({"messages": user("a" * 2048)}, "messages", "context holds 2048"),
        ({"max_tokens": 0}, "max_tokens", "greater"),
        ({"temperature": math.nan}, "temperature", "finite"),
        ({"n": 129}, "n", "128"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"stop": ""}, "stop.0", "at least 1"),
        ({"stop": ["a"] * 17}, "stop", "at most 16"),
        ({"logit_bias": {SIZE: 1}}, "logit_bias", f"token {SIZE}"),
        ({"modalities": ["audio"]}, "modalities", "does not support"),
        ({"verbosity": "low"}, "verbosity", "does not support"),
        ({"tool_choice": "required"}, "tool_choice", "no tool"),
        ({"tools": [{"type": "custom"}]}, "tools.0.type", "'function'"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "required"),
        ({"prompt": ""}, "prompt", "no tokens"),
        ({"prompt": [[1], []]}, "prompt", "no tokens"),
        ({"prompt": [1, SIZE]}, "prompt", f"token {SIZE}"),
        ({"prompt": [1, -1]}, "prompt.1", "greater"),
        ({"prompt": ["a"] * 9, "n": 128}, "prompt", "1024 answers"),
        ({"prompt": "a", "suffix": "b"}, "suffix", "does not support"),
        ({"prompt": "a", "best_of": 2}, "best_of", "equal to n"),
        ({"input": "a", "previous_response_id": "b"}, "previous_response_id", "does not support"),
        ({"input": "a", "tools": [{"type": "web_search"}]}, "tools.0.name", "'function'"),
        ({"input": [{"type": "item_reference"}]}, "input.0", "'message'"),
        ({"input": "a" * 2048}, "input", "context holds"),
    ],
)
def test_a_bad_request_gets_its_cause(server, fields, param, cause):
    route = "completions" if "prompt" in fields else "responses" if "input" in fields else "chat/completions"
    for stream in (False, True):
        body = ({"messages": user("a")} if "chat" in route else {}) | fields | {"stream": stream}
        status, _, reply = server.send(f"/v1/{route}", body)
        error = openai.types.ErrorObject.model_validate(reply["error"])
        assert (status, error.type, error.param) == (400, "invalid_request_error", param)
        assert cause in error.message


def test_bad_bodies_routes_and_models(server):
    for body in (b"", b"{", b"[]", b"\xff", b"[" * 100_000):
        assert server.send("/v1/completions", body)[0] == 400
    assert server.send("/v1/completions", b"{}", Content_Type="text/plain")[0] == 415
    with pytest.raises(openai.APIStatusError, match=r"413.*larger than 1048576 bytes"):
        server.chat("a" * 2**21)
    for path in ("/load_model", "/v1/audio/transcriptions"):
        assert server.send(path, b"{}")[::2][1]["error"]["code"] == "unknown_url"
    with pytest.raises(openai.NotFoundError, match="has only the model 'm'") as refusal:
        server.chat(model="other/model")
    assert (refusal.value.param, refusal.value.code) == ("model", "model_not_found")
    assert [each.id for each in server.client.models.list()] == [server.client.models.retrieve("m").id] == ["m"]
