"""LangChain and lm-eval against a real model. `make test-serve` installs them and runs this."""

import asyncio
import copy
import math
from typing import Literal

import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from serve_helpers import running
from transformers import AutoTokenizer

import narrowcast as nc

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def model():
    return nc.load(NAME, "cpu", format="nvfp4", dtype="float32")


@pytest.fixture(scope="module")
def url(model):
    with (
        running(copy.deepcopy(model), AutoTokenizer.from_pretrained(NAME)) as server,
        pytest.MonkeyPatch.context() as it,
    ):
        it.setenv("NO_PROXY", "127.0.0.1")
        yield f"http://127.0.0.1:{server.port}/v1"


class Capital(pydantic.BaseModel):
    city: Literal["Oslo", "Paris", "Rome"]


@pytest.mark.parametrize("use_responses_api", [False, True])
@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchains_structured_output(url, method, use_responses_api):
    chat = ChatOpenAI(model="m", base_url=url, api_key="none", temperature=0, use_responses_api=use_responses_api)
    structured = chat.with_structured_output(Capital, method=method, strict=True)
    assert structured.invoke("What is the capital of France?") == Capital(city="Paris")


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchains_streamed_call_and_its_result(url, use_responses_api):
    @tool
    def weather(city: Literal["Oslo", "Paris"]) -> str:
        """The weather in a city."""
        return f"It rains in {city}."

    async def ask():
        first, *others = [
            each async for each in chat.bind_tools([weather], tool_choice="weather", strict=True).astream(messages)
        ]
        return sum(others, first)

    chat = ChatOpenAI(model="m", base_url=url, api_key="none", max_tokens=40, use_responses_api=use_responses_api)
    messages = [HumanMessage("How is the weather in Paris?")]
    answer = asyncio.run(ask())
    assert [each["args"] for each in answer.tool_calls] == [{"city": "Paris"}]
    messages += [answer, weather.invoke(answer.tool_calls[0])]
    assert chat.bind_tools([weather], tool_choice="none").invoke(messages).text


@pytest.mark.parametrize("tokenized_requests", [True, False])
def test_lm_evals_scores_are_those_of_the_model_in_process(url, model, tokenized_requests):
    options = {"tokenizer": NAME, "tokenizer_backend": "huggingface", "tokenized_requests": tokenized_requests}
    served = LocalCompletionsAPI(base_url=f"{url}/completions", model="m", batch_size=4, **options)
    own = HFLM(model, tokenizer=AutoTokenizer.from_pretrained(NAME), batch_size=1)
    pairs = [("The capital of France is", end) for end in (" Paris", " Rome", " not Łódź, I think.")]
    pairs += [("1, 2, 3,", " 4, 5"), ("", "Hello")]

    def asked(kind, arguments):
        requests = [Instance(kind, {}, each, index) for index, each in enumerate(arguments)]
        return (getattr(each, kind)(requests) for each in (served, own))

    actual, expected = asked("loglikelihood", pairs)
    assert [each[1] for each in actual] == [each[1] for each in expected]
    assert {each[1] for each in actual} == {True, False}
    print("largest difference:", max(math.fabs(a[0] - b[0]) for a, b in zip(actual, expected, strict=True)))
    assert [each[0] for each in actual] == pytest.approx([each[0] for each in expected], abs=1e-3)
    actual, expected = asked("loglikelihood_rolling", [("The lighthouse stood on a rock. " * 5,)])
    assert actual == pytest.approx(expected, abs=1e-3)
    actual, expected = asked("generate_until", [("1, 2, 3,", {"until": [" 7"], "max_gen_toks": 16})])
    assert actual == expected
