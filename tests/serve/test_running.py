"""The command, and a server under load. `make test-serve` sends it 5000 requests."""

import json
import os
import random
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import peft
import pytest
from prometheus_client.parser import text_string_to_metric_families
from serve_helpers import CITY, byte_tokenizer, connect, greedy, random_model, running, user, wait_until

import narrowcast as nc
from narrowcast.serve import app
from narrowcast.serve.access import Access

REQUESTS = int(os.environ.get("SERVE_REQUESTS", 72))
CONTEXT = 100_000  # an answer of that length would outlast every wait here
TOKENIZER = byte_tokenizer()
KEY = {"Authorization": "Bearer key"}


def metrics_of(server, **headers):
    families = text_string_to_metric_families(server.send("/metrics", **headers)[2])
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_only_named_hosts_origins_and_keys_are_let_in():
    access = Access("key", ["Proxy.test:443"], ["https://app.test"])
    with running(random_model(), TOKENIZER, access=access) as server:
        for path in ("/v1/models", "/metrics", "/absent"):
            for given in ({}, {"Authorization": "Bearer keys"}, {"Authorization": "key"}):
                status, _, body = server.send(path, **given)
                assert (status, body["error"]["code"]) == (401, "invalid_api_key")
        assert (server.send("/health")[0], connect(server.port, key="key").chat(max_tokens=1).model) == (200, "m")
        for host, status in (("localhost:1", 200), ("[::1]:80", 200), ("proxy.test", 200), ("localhost.test", 403)):
            assert server.send("/v1/models", Host=host, **KEY)[0] == status
        asking = {"method": "OPTIONS", "Access_Control_Request_Method": "POST"}
        for origin, allowed in (("https://app.test", "https://app.test"), ("https://other.test", None)):
            for headers in (asking, KEY):
                assert server.send("/v1/models", Origin=origin, **headers)[1]["Access-Control-Allow-Origin"] == allowed


def test_hang_ups_free_their_work_and_a_full_queue_turns_requests_away(monkeypatch):
    monkeypatch.setattr(app, "MOST_REQUESTS", 3)
    with running(random_model(max_position_embeddings=CONTEXT), TOKENIZER, cache_tokens=CONTEXT) as server:
        assert "Access-Control-Allow-Origin" not in server.send("/health", Origin="https://app.test")[1]
        whole, streamed = ({"prompt": "a", "max_tokens": CONTEXT, "stream": each} for each in (False, True))
        with server.begin(whole), server.begin(streamed), server.begin(streamed | {"n": 2}):
            wait_until(lambda: metrics_of(server)["narrowcast_answers_batched",] == 4)
            with pytest.raises(openai.RateLimitError, match="3 requests"):
                server.chat()
        server.wait_for(0)
        wait_until(lambda: not server.served.worker.jobs)
        before = metrics_of(server)
        server.complete("abc", max_tokens=2)
        after = metrics_of(server)
    assert [after["narrowcast_requests_total", "/v1/completions", status] for status in ("200", "499")] == [1, 3]
    names = [f"narrowcast_{kind}_tokens_total" for kind in ("prompt", "cached", "generation")]
    assert [after[name,] - before[name,] for name in names] == [3, 1, 2]


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """With a drafter and an adapter, and with eight pages of cache for it and as many for the model."""
    folder = tmp_path_factory.mktemp("served")
    for each in (random_model(format=None), TOKENIZER):
        each.save_pretrained(folder)
    model = nc.load(folder, "cpu", format="nvfp4")
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=["o_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(model, config).eval()).save_pretrained(folder / "tuned")
    options = ["--format", "nvfp4", "--port", "0", "--device", "cpu", "--served-model-name", "m"]
    options += ["--cache-tokens", "4096", "--adapter", f"tuned={folder / 'tuned'}", "--draft", folder]
    arguments, log = [sys.executable, "-m", "narrowcast", "serve", folder, *options], folder / "log"
    variables = os.environ | {"NARROWCAST_API_KEY": "key"}
    with log.open("w") as errors, subprocess.Popen(arguments, stderr=errors, env=variables) as process:
        try:
            wait_until(lambda: "/v1" in log.read_text() or process.poll() is not None)
            found = re.search(r"at http://127\.0\.0\.1:(\d+)/v1", log.read_text())
            assert found, log.read_text()
            yield connect(int(found[1]), key="key"), process, adapted
        finally:
            process.kill()
    assert "error" not in log.read_text().lower()


def test_many_clients_and_a_small_cache_lose_no_answer_and_memory_stays_flat(command):
    server, _, adapted = command
    assert ([each.id for each in server.client.models.list()], server.send("/v1/models")[0]) == (["m", "tuned"], 401)
    texts = [f"{index} " * (1 + 40 * (index % 4)) + "x" * 244 * (index == 4) for index in range(8)]

    def written(text):
        tokens = greedy(adapted, TOKENIZER.apply_chat_template(user(text), return_dict=False), 8)
        return TOKENIZER.decode([token for token in tokens if token < 256])

    expected = {("tuned", text): written(text) for text in texts[:2]}
    with adapted.disable_adapter():
        expected |= {("m", text): written(text) for text in texts}
    assert len(set(expected.values())) == len(expected)
    format = {"type": "json_schema", "json_schema": {"name": "it", "schema": CITY}}

    def is_right(seed):
        (name, text), kind = random.Random(seed).choice(list(expected)), seed % 8
        if kind == 0:
            return server.send("/v1/chat/completions", b"{", **KEY)[0] == 400
        if kind == 1:
            with server.chat(text, stream=True, max_tokens=CONTEXT) as abandoned:
                return all(next(abandoned).choices[0].index == 0 for _ in range(1 + seed % 3))
        if kind == 2:
            content = server.choice(seed % 3 == 0, text, response_format=format, temperature=1).message.content
            return json.loads(content)["city"] in ("Oslo", "Łódź")
        if kind == 3:
            found = server.client.responses.create(model=name, input=text, max_output_tokens=8).output_text
        else:
            found = server.choice(kind % 2, text, model=name, max_tokens=8, logprobs=kind > 5).message.content
        return found == expected[name, text]

    def resident_megabytes():
        server.wait_for(0)
        return metrics_of(server, **KEY).get(("process_resident_memory_bytes",), 0) / 1e6  # on Linux

    with ThreadPoolExecutor(64) as clients:
        assert all(clients.map(is_right, range(REQUESTS // 2)))
        warm = resident_megabytes()
        assert all(clients.map(is_right, range(REQUESTS // 2, REQUESTS)))
    print(f"{REQUESTS} requests; {warm:.1f} MB after half of them, {resident_megabytes():.1f} MB after all")
    assert resident_megabytes() <= 1.05 * warm


def test_a_port_in_use_or_an_empty_key_is_one_line_before_any_loading(command, cli):
    for options, cause in ((["--port", command[0].port], "cannot listen on 127.0.0.1"), (["--api-key", ""], "empty")):
        result = cli("serve", "absent", *options)
        assert (result.code, result.err.count("\n"), cause in result.err) == (1, 1, True)


def test_sigterm_lets_a_running_answer_finish(command):
    server, process, _ = command
    with server.chat(stream=True, max_tokens=400, stream_options={"include_usage": True}) as chunks:
        next(chunks)
        process.send_signal(signal.SIGTERM)
        *_, last = chunks
    assert (last.usage.completion_tokens, process.wait(60)) == (400, 0)
