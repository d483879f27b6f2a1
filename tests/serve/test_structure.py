"""Stops, reasoning, tools and schemas, with a model that writes what it is told to unless a grammar forbids it."""

import json

import openai
import pydantic
import pytest
from serve_helpers import CITY, CLOCK, WEATHER, WITH_TOOLS, byte_tokenizer, scripted, user

TOOLS = [WEATHER, CLOCK]
either_way = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module", params=["marks are tokens", "marks are text"])
def pair(request):
    added = ["<think>", "</think>", "<tool_call>", "</tool_call>"] if request.param == "marks are tokens" else []
    with scripted(byte_tokenizer(WITH_TOOLS, added=added), "qwen2") as pair:
        yield pair


@pytest.fixture
def ask(pair):
    def ask(text, stream=False, messages="Rain?", **fields):
        pair[1].text = text
        return pair[0].choice(stream, messages, **fields)

    return ask


def call(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def calls_of(choice):
    return [(each.function.name, json.loads(each.function.arguments)) for each in choice.message.tool_calls or ()]


def format_of(schema):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}


@either_way
def test_a_stop_string_ends_only_the_answers_own_text(ask, stream):
    def ended(text, **fields):
        choice = ask(text, stream, **fields)
        return choice.message.content, choice.finish_reason

    assert ended("one, two", stop=[", t", "never"]) == ("one", "stop")
    assert ended("one, two", stop="tw", max_tokens=7) == ("one, ", "stop")
    assert ended("one, two", stop="two!", max_tokens=7) == ("one, tw", "length")
    assert ended("one", max_tokens=4) == ("one", "stop")
    assert ended("one<|im_start|>two", stop="<|im_start|>") == ("one", "stop")
    assert ended("one", stop=":o") == ("one", "stop")  # the prompt ends with a colon
    assert ended("<think>a\n\nb</think>\n\nŁódź\n\nc", stop="\n\n") == ("Łódź", "stop")


def test_the_end_token_is_scored_in_a_completion_and_nothing_after_a_stop(pair):
    server, script = pair
    for script.text, fields, tokens in (("a", {}, ["a", "<|im_end|>"]), ("ab.c", {"stop": "."}, ["a", "b"])):
        choice = server.complete("xy", logprobs=0, **fields)["choices"][0]
        assert (choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]) == (tokens, [2, 3])


@either_way
def test_reasoning_is_kept_apart(ask, pair, stream):
    for text, effort in (("<think>\nHm.\n</think>\n\nYes <think>", None), ("Hm.</think>Yes <think>", "high")):
        choice = ask(text, stream, reasoning_effort=effort, logprobs=True)
        assert (choice.message.reasoning_content, choice.message.content) == ("Hm.", "Yes <think>")
        assert "".join(each.token for each in choice.logprobs.content) == "Yes <think>"
    assert pair[1].shown == "highuser:Rain?;a:<think>"
    usage = pair[0].chat(reasoning_effort="high").usage
    assert usage.completion_tokens_details.reasoning_tokens == len(pair[1].tokenizer.encode("Hm.</think>"))


@either_way
def test_tool_calls_go_out_and_their_results_come_back(ask, pair, stream):
    choice = ask(f"Let me see.\n{call('Oslo')}\n{call('</tool_call>')}", stream, tools=TOOLS)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me see.")
    assert calls_of(choice) == [("weather", {"city": "Oslo"}), ("weather", {"city": "</tool_call>"})]
    results = [{"role": "tool", "tool_call_id": each.id, "content": "wet"} for each in choice.message.tool_calls]
    assert results[0] != results[1]
    choice = ask("Yes.", stream, [*user("Rain?"), choice.message.to_dict(), *results], tools=TOOLS)
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", "Yes.", None)
    calls = "<tool_call>weather(Oslo)<tool_call>weather(</tool_call>)"
    assert pair[1].shown == f"weather,clock;user:Rain?;assistant:Let me see.{calls};tool:wet;tool:wet;a:"


@pytest.mark.parametrize("body", ["{oops}", '{"name": "weather"}', "[]", '{"name": "other", "arguments": {}}'])
def test_a_garbled_call_is_the_models_text(ask, body):
    choice = ask(text := f"So: <tool_call>{body}</tool_call> Łódź", True, tools=TOOLS)
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text, None, "stop")


def test_a_call_that_is_cut_short_is_text(ask):
    choice = ask(call("Oslo"), tools=TOOLS, max_tokens=30)
    assert (call("Oslo").startswith(choice.message.content), choice.finish_reason) == (True, "length")
    assert len(choice.message.content) >= 30


def test_tool_choice_limits_the_calls(ask, pair):
    choice = ask(call("Oslo"), tools=TOOLS, tool_choice="none")
    assert (choice.message.content, calls_of(choice), pair[1].shown) == (call("Oslo"), [], "user:Rain?;a:")
    choice = ask(call("Oslo") + call("Łódź"), tools=TOOLS, parallel_tool_calls=False)
    assert (calls_of(choice), choice.finish_reason) == ([("weather", {"city": "Oslo"})], "tool_calls")
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CLOCK]}}
    assert calls_of(ask(call("Oslo"), tools=TOOLS, tool_choice=allowed)) == []


@either_way
def test_a_call_can_be_forced(ask, stream):
    choice = ask("No.", stream, tools=TOOLS, tool_choice=CLOCK, reasoning_effort="none")
    assert (calls_of(choice), choice.finish_reason, choice.message.content or None) == (
        [("clock", {})],
        "tool_calls",
        None,
    )
    ((name, arguments),) = calls_of(
        ask("No.", stream, tools=[WEATHER], tool_choice="required", reasoning_effort="none")
    )
    assert (name, arguments["city"] in ("Oslo", "Łódź")) == ("weather", True)
    choice = ask(f"<think>Hm.</think>\n{call('Oslo')}\n{call('Łódź')}", stream, tools=TOOLS, tool_choice="required")
    assert (choice.message.reasoning_content, [each[1]["city"] for each in calls_of(choice)]) == (
        "Hm.",
        ["Oslo", "Łódź"],
    )


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(ask):
    others = {"file": {"type": "string", "format": "path"}, "days": {"type": "array", "uniqueItems": True}}
    function = {"name": "weather", "parameters": CITY | {"properties": CITY["properties"] | others}}
    fields = {"tool_choice": "required", "reasoning_effort": "none"}
    choice = ask(call("Osxx"), tools=[{"type": "function", "function": function}], **fields)
    assert calls_of(choice) == [("weather", {"city": "Oslo"})]
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        ask("", tools=[{"type": "function", "function": function | {"strict": True}}], **fields)


def test_a_strict_tool_is_held_to_its_schema_only_once_it_is_called(ask):
    strict = [{"type": "function", "function": WEATHER["function"] | {"strict": True}}, CLOCK]
    assert ask("No <b>.", tools=strict).message.content == "No <b>."
    choice = ask(f"Well. {call('Osxx')}", tools=strict)
    assert (choice.message.content, calls_of(choice)) == ("Well.", [("weather", {"city": "Oslo"})])


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=6)
    age: int = pydantic.Field(ge=0, le=120)
    is_here: bool


def test_an_answer_fits_its_schema_whatever_the_model_would_write(pair, drafts_are_free):
    server, script = pair
    script.text = "Sorry."
    messages, sampling = user('{"name": "Ada", "age": 1}'), {"n": 6, "temperature": 2, "seed": 0}
    reply = server.client.chat.completions.parse(
        model="m", messages=messages, response_format=Person, reasoning_effort="none", **sampling
    )
    assert len({each.message.parsed.model_dump_json() for each in reply.choices}) > 4
    assert {each.finish_reason for each in reply.choices} == {"stop"}


@either_way
def test_a_grammar_leaves_an_answer_that_fits_alone(ask, stream, drafts_are_free):
    text = '{"a": [1, 1, 1, 1, 1, 1], "b":"Łódź"}'
    choice = ask(text, stream, text + text, response_format={"type": "json_object"}, max_tokens=len(text.encode()))
    assert (choice.message.content, choice.finish_reason) == (text, "stop")
    choice = ask('Hm {.</think>\n\n{"city": "Oslo"}', stream, response_format=format_of(CITY), reasoning_effort="low")
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm {.", '{"city": "Oslo"}')
    choice = ask(call("Oslo"), stream, response_format=format_of(CITY), tools=TOOLS)
    assert calls_of(choice) == [("weather", {"city": "Oslo"})]


def test_tokens_that_leave_no_choice_take_no_pass_and_are_those_that_it_would_give(ask, pair, monkeypatch):
    runner, passes = pair[0].served.worker.engines[None].fast.runner, []
    monkeypatch.setattr(runner, "run", lambda *given, run=runner.run: passes.append(1) or run(*given))
    fields = {"response_format": format_of(CITY), "reasoning_effort": "none"}
    text = '{"city": "Łódź"}'
    assert (ask(text, **fields).message.content, len(passes) <= 5) == (text, True)
    assert "".join(each.token for each in ask(text, logprobs=True, **fields).logprobs.content[:6]) == text[:6]
    choice = ask(text, max_tokens=4, **fields)
    assert (choice.message.content, choice.finish_reason) == (text[:4], "length")


def test_a_schemas_descriptions_reach_the_model(ask, pair):
    ask("1", response_format=format_of({"enum": [1], "description": "Always one"}))
    assert "Always one" in pair[1].shown


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"$ref": "other.json"}, "does not fetch"),
        ({"type": "string", "pattern": "("}, "regex"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"enum": list(range(30_000))}, "longer than 100000 bytes"),
        ({"type": "array", "minItems": 1, "items": {"$ref": "#/items"}}, "could not be enforced"),  # after a token
        (nested(70), "more than 64 deep"),
        ({"properties": {str(index): {} for index in range(1001)}}, "1000 properties"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(ask, schema, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        ask("", response_format=format_of(schema), reasoning_effort="none")
    assert refusal.value.param == "response_format"


def test_the_longest_chain_of_references_is_followed(ask):
    links = {str(at): {"allOf": [{"allOf": [{"$ref": f"#/$defs/{at + 1}"}]}, {"type": "null"}]} for at in range(999)}
    format = format_of({"$ref": "#/$defs/0", "$defs": links | {"999": {"type": "null"}}})
    assert ask("", response_format=format, reasoning_effort="none").message.content == "null"


def respond(server, stream, **fields):
    """Whatever is sent must be valid as the client's types."""
    if not stream:
        response = server.client.responses.create(model="m", **fields)
    else:
        events = list(server.client.responses.create(model="m", stream=True, **fields))
        adapter = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
        numbers = [adapter.validate_python(each.to_dict()).sequence_number for each in events]
        assert numbers == list(range(len(events)))
        response = events[-1].response
        assert events[-1].type == f"response.{response.status}"
        assert "".join(each.delta for each in events if each.type.endswith("output_text.delta")) == response.output_text
        assert [each.item for each in events if each.type == "response.output_item.done"] == response.output
    return openai.types.responses.Response.model_validate(response.to_dict())


@either_way
def test_a_response_with_reasoning_text_and_calls_can_be_sent_back(pair, stream):
    server, script = pair
    script.text, tools = f"<think>Hm.</think>See.{call('Oslo')}", [{"type": "function", **WEATHER["function"]}]
    first = respond(server, stream, input="Rain?", instructions="Be brief.", tools=tools)
    thought, message, called = first.output
    assert (thought.content[0].text, message.content[0].text, called.arguments) == ("Hm.", "See.", '{"city": "Oslo"}')
    assert (first.status, script.shown) == ("completed", "weather;system:Be brief.;user:Rain?;a:")
    script.text, result = "Yes, it is.", {"type": "function_call_output", "call_id": called.call_id, "output": "wet"}
    history = [*user([{"type": "input_text", "text": "Rain?"}]), *(each.to_dict() for each in first.output), result]
    second = respond(server, stream, input=history, max_output_tokens=4, include=["message.output_text.logprobs"])
    assert script.shown == "user:Rain?;assistant:See.<tool_call>weather(Oslo);tool:wet;a:"
    assert (second.output_text, second.incomplete_details.reason) == ("Yes,", "max_output_tokens")
    assert (second.usage.input_tokens, second.usage.output_tokens) == (len(script.prompt), 4)
    assert [each.token for each in second.output[0].content[0].logprobs] == list("Yes,")
    script.text = ""
    assert respond(server, stream, input="a").output[0].content[0].text == ""
    named = {"type": "function", "name": "weather"}
    forced = respond(server, stream, input="a", tools=tools, tool_choice=named, reasoning={"effort": "none"})
    assert (forced.output[0].name, forced.tool_choice.name) == ("weather", "weather")


def test_the_clients_own_parser_of_responses(pair):
    server, script = pair
    script.text = '{"name": "Ada", "age": 36, "is_here": true}'
    with server.client.responses.stream(model="m", input="Who?", text_format=Person) as events:
        assert events.get_final_response().output_parsed == Person(name="Ada", age=36, is_here=True)
