"""Time one request to `narrowcast serve` beside the same call of `model.generate`: serve_speed.py MODEL [FORMAT]."""

import re
import statistics
import subprocess
import sys
import time

from openai import OpenAI
from transformers import AutoTokenizer

import narrowcast as nc

name, format = [*sys.argv[1:], "nvfp4"][:2]
chat, NEW_TOKENS = [{"role": "user", "content": "Write a long story about a lighthouse."}], 128

model, tokenizer = nc.optimize(nc.load(name, format=format)), AutoTokenizer.from_pretrained(name)
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
request = {"model": name, "messages": chat, "max_tokens": NEW_TOKENS, "temperature": 0}


def generate() -> int:
    return model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False).shape[1] - inputs.input_ids.shape[1]


def whole() -> int:
    return client.chat.completions.create(**request).usage.completion_tokens


def streamed() -> int:
    *_, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    return last.usage.completion_tokens


command = [sys.executable, "-m", "narrowcast", "serve", name, "--format", format, "--port", "0"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    try:
        url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+/v1", line)))
        client = OpenAI(base_url=url, api_key="none")
        rates = {way: [] for way in (generate, whole, streamed)}
        for _ in range(6):
            for way, seen in rates.items():
                started = time.perf_counter()
                seen.append(way() / (time.perf_counter() - started))
    finally:
        server.terminate()

medians = {way: statistics.median(seen[1:]) for way, seen in rates.items()}  # the first round warms up
for way, rate in medians.items():
    print(f"{way.__name__}: {rate:.1f} tokens/s, {rate / medians[generate]:.2f} of generate")
