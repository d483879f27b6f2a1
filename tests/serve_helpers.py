import contextlib
import http.client
import json
import socket
import threading
import time
from typing import NamedTuple

import openai
import pytest
import torch
from generation_helpers import small
from openai.lib.streaming.chat import ChatCompletionStreamState
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import narrowcast as nc
from narrowcast.integrations.transformers import serving
from narrowcast.serve.access import Access
from narrowcast.serve.app import Server
from narrowcast.serve.model import ServedModel

SIZE = 288
PLAIN = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}<|im_start|>a:"
WITH_TOOLS = (
    "{{ reasoning_effort or '' }}"
    "{% if tools %}{{ tools | map(attribute='function.name') | join(',') }};{% endif %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function.name }}({{ call.function.arguments.city }}){% endfor %};{% endfor %}"
    "a:{% if enable_thinking %}<think>{% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Łódź"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock"}}


def user(content):
    return [{"role": "user", "content": content}]


def byte_tokenizer(template=PLAIN, special=(), added=()):
    """Token 64 is "a", and 256 ends a turn."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    raw = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    raw.pre_tokenizer, raw.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=raw, chat_template=template, eos_token="<|im_end|>")
    tokenizer.add_tokens(["<|im_start|>", *special], special_tokens=True)
    tokenizer.add_tokens(list(added))
    return tokenizer


def random_model(model_type="llama", **settings):
    return small(model_type, **{"vocab_size": SIZE, "max_position_embeddings": 2048} | settings)


def greedy(model, prompt, count):
    ids = torch.tensor([prompt], device=model.device)
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count)[0, len(prompt) :].tolist()


class Running(NamedTuple):
    port: int
    served: ServedModel | None
    client: openai.OpenAI

    def chat(self, messages="hello", **fields):
        messages = user(messages) if isinstance(messages, str) else messages
        return self.client.chat.completions.create(**{"model": "m", "messages": messages} | fields)

    def choice(self, stream, messages="hello", **fields):
        """A stream as the client puts it together."""
        if not stream:
            return self.chat(messages, **fields).choices[0]
        state = ChatCompletionStreamState()
        for chunk in self.chat(messages, stream=True, **fields):
            openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
            state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices[0]

    def send(self, path, body=None, **headers):
        """The status, the headers, and the body, as JSON if it is."""
        link = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        content = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json"} | {key.replace("_", "-"): it for key, it in headers.items()}
        with contextlib.closing(link):
            link.request(headers.pop("method", "GET" if body is None else "POST"), path, content, headers)
            response = link.getresponse()
            text, is_json = response.read().decode(), response.headers["Content-Type"] == "application/json"
        return response.status, response.headers, json.loads(text) if is_json else text

    def complete(self, prompt, **fields):
        status, _, body = self.send("/v1/completions", {"prompt": prompt} | fields)
        assert status == 200, body
        return body

    def text(self, prompt, **fields):
        return self.complete(prompt, **fields)["choices"][0]["text"]

    def begin(self, body):
        """A connection on which a request has been sent."""
        link = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        link.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        return contextlib.closing(link)

    def wait_for(self, requests):
        wait_until(lambda: self.send("/health")[2]["requests"] == requests)


def wait_until(is_so):
    deadline = time.monotonic() + 120
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def connect(port, served=None, key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    url = f"http://127.0.0.1:{port}/v1"
    return Running(port, served, openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=direct))


@contextlib.contextmanager
def running(model, tokenizer, names=None, access=None, **options):
    """A server in this process, on loopback."""
    names = names or {"m": None}
    served = ServedModel(nc.optimize(model), tokenizer, list(names.values()), **{"cache_tokens": 8192} | options)
    server = Server(served, names, access or Access())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=(listener,), daemon=True)).start()
        try:
            yield connect(listener.getsockname()[1], served)
        finally:
            server.stop()
            thread.join(60)


class Script:
    """Makes a random model favour `text` and then its end token, before any bias or grammar. Notes its last prompt."""

    def __init__(self, tokenizer):
        self.tokenizer, self.text, self.prompt = tokenizer, "", []

    @property
    def shown(self):
        return self.tokenizer.decode(self.prompt)

    def processors(self, config, length, device):
        tokens = self.tokenizer.encode(self.text, add_special_tokens=False) if isinstance(self.text, str) else self.text

        def favour(ids, logits):
            self.prompt, written = ids[0, :length].tolist(), ids.shape[1] - length
            logits[0, tokens[written] if written < len(tokens) else self.tokenizer.eos_token_id] += 50
            return logits

        return favour


@contextlib.contextmanager
def scripted(tokenizer, model_type="llama", **settings):
    script, model = Script(tokenizer), random_model(model_type, **{"eos_token_id": tokenizer.eos_token_id} | settings)
    with running(model, tokenizer) as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(serving, "processors_of", script.processors)
        yield server, script
