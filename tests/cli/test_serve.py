"""A real server on loopback, asked through the official client. `make test-serve` sends it 500 requests."""

import json
import os
import random
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from checkpoint_helpers import edit_config
from generation_helpers import save_byte_model

import narrowcast as nc

openai = pytest.importorskip("openai", reason="needs the serve extra")

REQUESTS = int(os.environ.get("SERVE_REQUESTS", 48))
CONTEXT = 50_000  # an answer of that length would outlast every wait here
HELLO = [{"role": "user", "content": "hello"}]


class Server(NamedTuple):
    name: str
    url: str
    pid: int
    client: object

    def chat(self, **arguments):
        usual = {"model": self.name, "messages": HELLO, "max_tokens": 8, "temperature": 0}
        return self.client.chat.completions.create(**usual | arguments)

    def send(self, path, content=None, type="application/json"):
        request = urllib.request.Request(self.url + path, content, {"Content-Type": type})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)["error"]["message"]

    def wait_for(self, requests):
        for _ in range(600):
            if json.loads(self.send("/health")[1])["requests"] == requests:
                return
            time.sleep(0.05)
        pytest.fail(f"the server never came to {requests} requests")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_byte_model(tmp_path_factory.mktemp("served"))
    edit_config(folder, lambda config: config.update(max_position_embeddings=CONTEXT))
    template = folder / "chat_template.jinja"
    refusal = "{% if messages[0].role == 'tool' %}{{ raise_exception('no call to answer') }}{% endif %}"
    template.write_text(refusal + template.read_text())
    log = folder / "log"
    command = [
        sys.executable,
        "-m",
        "narrowcast",
        "serve",
        folder,
        "--format",
        "nvfp4",
        "--port",
        "0",
        "--device",
        "cpu",
    ]
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors) as process:
        try:
            while not (found := re.search(r"at (http://127\.0\.0\.1:\d+)/v1", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
            direct = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=f"{found[1]}/v1", api_key="none", max_retries=0, http_client=direct)
            yield Server(str(folder), found[1], process.pid, client)
        finally:
            process.terminate()
    assert "Traceback" not in log.read_text()


@pytest.fixture(scope="module")
def answer(server):
    """What `model.generate` writes."""
    from transformers import AutoTokenizer

    model, tokenizer = nc.load(server.name, "cpu", format="nvfp4"), AutoTokenizer.from_pretrained(server.name)

    def answer(text, count=8):
        ids = torch.tensor([tokenizer.encode(f"u:{text};a:")])
        return tokenizer.decode(model.generate(ids, max_new_tokens=count)[0, ids.shape[1] :])

    return answer


def streamed(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def whole_characters(text):
    """A stream leaves out bytes at its end that make no character."""
    return text.rstrip("\ufffd")


def test_chat_streaming_completions_and_the_list_of_models(server, answer):
    assert [each.id for each in server.client.models.list()] == [server.name]
    reply = server.chat(n=1, presence_penalty=0, user="me", metadata={"run": "1"})
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (answer("hello"), "length")
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.completion_tokens) == (server.name, 10, 8)
    chunks = list(server.chat(stream=True, stream_options={"include_usage": True}))
    assert (streamed(chunks), chunks[-1].usage.completion_tokens) == (whole_characters(answer("hello")), 8)
    completion = server.client.completions.create(model=server.name, prompt=["u:hello;a:"], max_tokens=8, echo=False)
    assert completion.choices[0].text == answer("hello")
    body = json.dumps({"messages": HELLO, "max_tokens": 1, "stream": True}).encode("utf-8-sig")
    assert server.send("/v1/chat/completions", body)[1].endswith("data: [DONE]\n\n")


def test_sampling_follows_the_temperature_the_seed_and_the_bias(server):
    texts = [server.chat(temperature=2, seed=seed).choices[0].message.content for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert server.chat(temperature=1e-40, logit_bias={"64": 100}).choices[0].message.content == "a" * 8
    completion = server.client.completions.create(model=server.name, prompt="b", max_tokens=3, logit_bias={"64": 100})
    assert completion.choices[0].text == "aaa"


def test_an_answer_ends_before_its_stop_string(server, answer):
    whole = answer("hello", 40)
    stop = re.search("[ -~]{2}", whole[1:])[0]
    choice = server.chat(stop=stop, max_tokens=40).choices[0]
    assert (choice.message.content, choice.finish_reason) == (whole[: whole.index(stop)], "stop")
    assert streamed(server.chat(stop=[stop, "never"], max_tokens=40, stream=True)) == choice.message.content


def test_a_stream_holds_back_only_what_may_begin_a_stop_string():
    from narrowcast.integrations.transformers.serving.stops import StopFilter

    for pieces, expected in ((["xa", "c", "a", None], ["x", "ac", "a", None]), (["xa", "by", "z", None], ["x", None])):
        put = StopFilter((seen := []).append, ["ab"])
        for piece in pieces:
            put(piece)
        assert seen == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"model": "other/model"}, 404, "has only the model"),
        ({"generation_config": '{"custom_generate": "other/code"}'}, 400, "generation_config"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "chat_template_kwargs.chat_template"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}]}]}, 400, "'text'"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"content": "a"}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "tool", "content": "a"}]}, 400, "no call to answer"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "Invalid JSON"),
        ({"messages": [{"role": "user", "content": "a" * CONTEXT}]}, 400, f"context holds {CONTEXT}"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"n": 2}, 400, "only 1 is supported"),
        ({"stop": ""}, 400, "stop"),
        ({"logit_bias": {"256": 1}}, 400, "token 256"),
    ],
)
def test_a_bad_request_gets_its_cause(server, fields, status, cause, stream):
    body = json.dumps({"messages": HELLO, "stream": stream} | fields).encode()
    found, message = server.send("/v1/chat/completions", body)
    assert (found, cause in message) == (status, True), message


def test_bad_bodies_and_the_routes_that_could_load_or_read(server):
    for body in (b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"prompt": ""}'):
        assert server.send("/v1/completions", body)[0] == 400
    assert server.send("/v1/completions", b"{}", "text/plain")[0] == 415
    with pytest.raises(openai.APIStatusError, match=r"413.*larger than 1048576 bytes"):
        server.chat(messages=[{"role": "user", "content": "a" * 2**21}])
    for path in ("/load_model", "/reset", "/v1/responses", "/v1/audio/transcriptions"):
        assert server.send(path, b"{}")[0] == 404


def test_a_client_that_hangs_up_frees_its_work_whether_running_or_waiting(server):
    def ask(stream):
        body = json.dumps({"messages": HELLO, "max_tokens": 10**9, "stream": stream})
        connection = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])))
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        return connection

    for first in (True, False):
        with ask(first):
            server.wait_for(1)
            with ask(True), ask(False):
                server.wait_for(3)
        server.wait_for(0)


def test_many_clients_each_get_their_own_answer_and_memory_stays_flat(server, answer):
    texts = [f"{index} " * (1 + index) for index in range(12)]
    expected = [answer(text, 4 + index % 3) for index, text in enumerate(texts)]
    assert len(set(expected)) == len(texts)

    def is_right(seed):
        index, kind = random.Random(seed).randrange(len(texts)), seed % 5
        asked = {"messages": [{"role": "user", "content": texts[index]}], "max_tokens": 4 + index % 3}
        if kind == 0:
            return server.send("/v1/chat/completions", b"{")[0] == 400
        if kind == 1:
            with server.chat(stream=True, max_tokens=CONTEXT) as abandoned:
                return next(abandoned).choices[0].delta.role == "assistant"
        if kind == 2:
            return streamed(server.chat(**asked, stream=True)) == whole_characters(expected[index])
        return server.chat(**asked).choices[0].message.content == expected[index]

    def resident_megabytes():
        server.wait_for(0)
        return int(Path(f"/proc/{server.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6

    with ThreadPoolExecutor(16) as clients:
        assert all(clients.map(is_right, range(REQUESTS // 3)))
        warm = resident_megabytes()
        assert all(clients.map(is_right, range(REQUESTS // 3, REQUESTS)))
    print(f"{REQUESTS} requests; {warm:.1f} MB after a third of them, {resident_megabytes():.1f} MB after all")
    assert resident_megabytes() < warm + 10


def test_a_port_in_use_is_one_line_before_any_loading(server, cli):
    result = cli("serve", "absent", "--port", server.url.rpartition(":")[2])
    assert (result.code, result.err.count("\n")) == (1, 1)
    assert "cannot listen on 127.0.0.1" in result.err
