"""The server's app in this process, around a model that writes what it is told to."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import transformers
from generation_helpers import save_byte_model, small

import narrowcast as nc

openai = pytest.importorskip("openai", reason="needs the serve extra")

TEMPLATE = (
    "{{ reasoning_effort or '' }}"
    "{% if tools %}{{ tools | map(attribute='function.name') | join(',') }};{% endif %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}({{ call.function.arguments.city }}){% endfor %};"
    "{% endfor %}<|im_start|>assistant\n{{ '' }}"
)
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "properties": {}}}}]
QUESTION = {"role": "user", "content": "Rain?"}


def tool_call(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


class Scripted:
    """Its type is one whose tool calls transformers can read."""

    def __init__(self, folder):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(save_byte_model(folder), chat_template=TEMPLATE)
        self.tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
        self.end = self.tokenizer.eos_token_id
        self.model = nc.optimize(small("qwen2", vocab_size=257, eos_token_id=self.end, max_position_embeddings=512))
        self.script, self.prompt, self.may_write = "", None, threading.Event()
        self.may_write.set()

    def __getattr__(self, name):
        return getattr(self.model, name)

    def generate(self, input_ids, **arguments):
        assert self.may_write.wait(60)
        self.prompt, length = self.tokenizer.decode(input_ids[0]), input_ids.shape[1]
        script = [*self.tokenizer.encode(self.script), self.end]
        return self.model.generate(
            input_ids, **arguments, prefix_allowed_tokens_fn=lambda _, ids: [script[len(ids) - length]]
        )


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    import uvicorn

    from narrowcast.integrations.transformers.serving.app import build_app
    from narrowcast.integrations.transformers.serving.engine import Engine

    model = Scripted(tmp_path_factory.mktemp("scripted"))
    engine = Engine("scripted", model, model.tokenizer)
    server = uvicorn.Server(uvicorn.Config(build_app(engine), log_level="warning", lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = threading.Thread(target=server.run, args=([listener],), daemon=True)
        for thread in (serving, threading.Thread(target=engine.runner.run, daemon=True)):
            thread.start()
        url, direct = f"http://127.0.0.1:{listener.getsockname()[1]}/v1", openai.DefaultHttpxClient(trust_env=False)
        yield model, openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=60, http_client=direct)
        server.should_exit = True
        serving.join(10)


def ask(served, script, stream, messages=(QUESTION,), **arguments):
    model, client = served
    model.script, arguments = script, {"model": "scripted", "messages": list(messages), "tools": TOOLS} | arguments
    if not stream:
        return client.chat.completions.create(**arguments).choices[0]
    with client.chat.completions.stream(**arguments) as events:
        for _ in events:
            pass
        return events.current_completion_snapshot.choices[0]


@pytest.mark.parametrize("stream", [False, True])
def test_tool_calls_go_out_and_their_results_come_back(served, stream):
    choice = ask(served, f"Let me see.\n{tool_call('Oslo')}\n{tool_call('Łódź')}", stream)
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me see.")
    assert [(each.function.name, json.loads(each.function.arguments)["city"]) for each in calls] == [
        ("weather", "Oslo"),
        ("weather", "Łódź"),
    ]
    assert len({each.id for each in calls}) == 2

    results = [{"role": "tool", "tool_call_id": each.id, "content": "wet"} for each in calls]
    choice = ask(served, "Yes.", stream, [QUESTION, choice.message, *results])
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", "Yes.", None)
    assert served[0].prompt.startswith(
        "weather;user:Rain?;assistant:Let me see.weather(Oslo)weather(Łódź);tool:wet;tool:wet;"
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("call", ["{oops}", '{"name": "weather"}', "[]", '{"name": 1, "arguments": {}}'])
def test_a_garbled_tool_call_is_the_models_text_and_not_the_clients_fault(served, call, stream):
    script = f"So: <tool_call>{call}</tool_call> Łódź"
    choice = ask(served, script, stream)
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")
    assert choice.message.content == script


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_that_is_cut_short(served, stream):
    served[0].script = tool_call("Oslo")
    arguments = {"model": "scripted", "messages": [QUESTION], "tools": TOOLS, "max_tokens": 30, "stream": stream}
    answer = served[1].chat.completions.create(**arguments)
    choices = [each.choices[0] for each in (answer if stream else [answer])]
    text = "".join((each.delta if stream else each.message).content or "" for each in choices)
    assert (text, choices[-1].finish_reason) == (tool_call("Oslo")[:30], "length")


def test_tool_choice_none_hides_the_tools(served):
    ask(served, "No.", False, tool_choice="none")
    assert served[0].prompt.startswith("user:Rain?;")
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        ask(served, "", False, tool_choice="required")


def test_the_reasoning_effort_reaches_the_template(served):
    ask(served, "No.", False, reasoning_effort="high")
    assert served[0].prompt.startswith("highweather;")


def test_a_call_sent_back_with_broken_arguments(served):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{"}}
    with pytest.raises(openai.BadRequestError, match=r"messages\.1\.tool_calls\.0\.function\.arguments"):
        ask(served, "", False, [QUESTION, {"role": "assistant", "tool_calls": [call]}])


def test_a_full_queue_turns_requests_away_even_if_they_come_at_once(served, monkeypatch):
    from narrowcast.integrations.transformers.serving import app

    monkeypatch.setattr(app, "MOST_REQUESTS", 3)
    served[0].may_write.clear()
    with ThreadPoolExecutor(8) as pool:
        answers = [pool.submit(ask, served, "Hi", index % 2) for index in range(8)]
        deadline = time.monotonic() + 30
        while sum(each.done() for each in answers) < 5 and time.monotonic() < deadline:
            time.sleep(0.01)
        served[0].may_write.set()
        wait(answers)
    refusals = [each.exception() for each in answers if each.exception()]
    assert [type(each) for each in refusals] == [openai.RateLimitError] * 5
    assert "3 requests" in str(refusals[0])
    assert ask(served, "Hi", False).finish_reason == "stop"
