"""Time `narrowcast serve` at its clients, on a model with random weights: serve_speed.py [ROW...].

On a GPU the model has the shape of Llama-3.1-8B, and on a CPU that of SmolLM2-135M. The clients are another process.
The cost of a schema depends on the vocabulary, so `--tokenizer` can name a real one in place of the made-up one.
"""

import argparse
import http.client
import json
import multiprocessing
import random
import socket
import statistics
import string
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, NamedTuple

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 60},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "plan": {"enum": ["free", "team", "enterprise"]},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 30}, "minItems": 1, "maxItems": 4},
    },
    "required": ["name", "age", "plan", "tags"],
    "additionalProperties": False,
}


def workload(seed: int) -> list[tuple[list[int], int]]:
    """256 prompts, each with the length of its answer. 32 clients take them in order, and decode greedily."""
    draw = random.Random(seed)
    return [(tokens(draw, draw.randint(100, 2000)), draw.randint(50, 400)) for _ in range(256)]


def tokens(draw: random.Random, count: int) -> list[int]:
    return draw.choices(range(256, 49152), k=count)


def completion(prompt: list[int], count: int, stream: bool = True) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": count, "stream": stream}


class Result(NamedTuple):
    first: float  # seconds until the first event
    usage: dict[str, Any]
    text: str


def ask(port: int, body: dict[str, Any]) -> Result:
    content = json.dumps(body | {"temperature": 0, "stream_options": {"include_usage": True}}).encode()
    link, started = http.client.HTTPConnection("127.0.0.1", port), time.perf_counter()
    path = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
    link.request("POST", path, content, {"Content-Type": "application/json"})
    response = link.getresponse()
    lines, first = [response.readline()], time.perf_counter() - started
    lines += response.read().splitlines()
    link.close()
    events = [json.loads(line.removeprefix(b"data: ")) for line in lines if b"{" in line]
    assert "error" not in events[-1], events[-1]
    text = "".join(choice.get("delta", {}).get("content", "") for event in events for choice in event["choices"])
    return Result(first, events[-1]["usage"], text)


def ask_all(port: int, bodies: list[dict[str, Any]], clients: int) -> tuple[float, list[Result]]:
    """With the answers' tokens a second."""
    with ThreadPoolExecutor(clients) as pool:
        started = time.perf_counter()
        results = list(pool.map(lambda body: ask(port, body), bodies))
        return sum(each.usage["completion_tokens"] for each in results) / (time.perf_counter() - started), results


Send = Callable[[list[dict[str, Any]], int], tuple[float, list[Result]]]


def one(send: Send, draw: random.Random, of_generate: float) -> str:
    rates = [
        statistics.median([send([completion(tokens(draw, 64), 128, stream)], 1)[0] for _ in range(4)][1:])
        for stream in (False, True)
    ]
    whole, streamed = (f"{rate:.1f} tokens/s ({rate / of_generate:.3f} of generate)" for rate in rates)
    return f"whole {whole}, streamed {streamed}"


def many(send: Send, draw: random.Random, _: float) -> str:
    send([completion(prompt, count // 2) for prompt, count in workload(1)[:56]], 32)  # captures graphs
    rate, results = send([completion(*each) for each in workload(0)], 32)
    return f"{rate:.0f} tokens/s; median first token after {statistics.median(each.first for each in results):.3f} s"


def turn(send: Send, draw: random.Random, _: float) -> str:
    """A turn adds 64 tokens."""
    times = []
    for _ in range(4):
        history = tokens(draw, 8192)
        _, (cold, warm) = send([completion(history + tokens(draw, 64), 1) for _ in range(2)], 1)
        assert warm.usage["prompt_tokens_details"]["cached_tokens"] >= 8192
        times.append((cold.first, warm.first))
    cold, warm = map(statistics.median, zip(*times[1:], strict=True))
    return f"{1e3 * warm:.1f} ms cached, {1e3 * cold:.1f} ms uncached: {warm / cold:.3f}"


def schema(send: Send, draw: random.Random, _: float) -> str:
    """Without the schema, each answer is cut at the length that it had with it."""

    def chats(counts: list[int]) -> list[dict[str, Any]]:
        texts = ("".join(draw.choices(string.ascii_lowercase, k=100)) for _ in counts)
        pairs = zip(texts, counts, strict=True)
        return [{"messages": [{"role": "user", "content": it}], "max_tokens": n, "stream": True} for it, n in pairs]

    format = {"response_format": {"type": "json_schema", "json_schema": {"name": "user", "schema": SCHEMA}}}
    send([body | format for body in chats([1000] * 96)], 32)  # captures graphs
    held, results = send([body | format for body in chats([1000] * 500)], 32)
    free, _ = send(chats([each.usage["completion_tokens"] for each in results]), 32)
    valid = sum(is_valid(json.loads(each.text)) for each in results)
    return f"{held:.0f} tokens/s with it, {free:.0f} without: {held / free:.3f}; {valid} of {len(results)} valid"


def is_valid(user: dict[str, Any]) -> bool:
    fits = len(user["name"]) <= 60 and 0 <= user["age"] <= 120 and user["plan"] in ("free", "team", "enterprise")
    return fits and len(user) == 4 and 1 <= len(user["tags"]) <= 4 and max(map(len, user["tags"])) <= 30


def four(send: Send, draw: random.Random, _: float) -> str:
    rounds = [[send([completion(tokens(draw, 16), 128) for _ in range(n)], n)[0] for n in (1, 4)] for _ in range(4)]
    alone, together = map(statistics.median, zip(*rounds[1:], strict=True))
    return f"{together:.1f} tokens/s for four clients, {alone:.1f} for one: {together / alone:.2f}"


def made_up_tokenizer(size: int) -> Any:
    """Bytes, and then words of two to nine letters."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    draw, words = random.Random(0), dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()))
    while len(words) < size:
        words["Ġ" * draw.randint(0, 1) + "".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 9)))] = None
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)


def main() -> None:
    import torch
    from transformers import AutoTokenizer

    import narrowcast as nc
    from narrowcast.bench.model import RUNS, random_model
    from narrowcast.serve.access import Access
    from narrowcast.serve.app import Server
    from narrowcast.serve.model import ServedModel

    known = {row.__name__: row for row in (one, many, turn, schema, four)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(known)}")
    parser.add_argument("--tokenizer", help="a folder or a hub id, with no more tokens than the model")
    given, device = parser.parse_args(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    usual = (one, many, turn, schema) if device.type == "cuda" else (one, four)
    rows = [known[name] for name in given.rows] or usual
    run, draw = RUNS["model" if device.type == "cuda" else "generate-135m"], random.Random(2)
    model = nc.optimize(random_model(run, "nvfp4", device), speculate=False)

    def generate() -> float:
        ids, started = torch.tensor([tokens(draw, 64)], device=device), time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=128)[0, -1].item()
        return 128 / (time.perf_counter() - started)

    of_generate = statistics.median([generate() for _ in range(4)][1:])
    size = run.shape["vocab_size"]
    tokenizer = AutoTokenizer.from_pretrained(given.tokenizer) if given.tokenizer else made_up_tokenizer(size)
    served = ServedModel(model, tokenizer, cache_tokens=100_000)
    served.warm_up()
    server = Server(served, {"random": None}, Access())

    def measure(port: int) -> None:
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:
                for row in rows:
                    result = row(lambda *given: clients.submit(ask_all, port, *given).result(), draw, of_generate)
                    print(f"{row.__name__}: {result}", flush=True)
        finally:
            server.stop()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=measure, args=(listener.getsockname()[1],), daemon=True).start()
        server.run(listener)


if __name__ == "__main__":
    main()
