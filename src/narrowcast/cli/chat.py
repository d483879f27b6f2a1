"""narrowcast chat"""

import io
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from torch import Tensor

from narrowcast.cli import text_model
from narrowcast.cli.terminal import Revision, note
from narrowcast.errors import ArgumentError, UnsupportedError
from narrowcast.integrations.transformers.tokenizer import check_text, encode_chat

Messages = list[dict[str, str]]


def chat(
    model: text_model.Model,
    format: text_model.Format = None,
    system: Annotated[str | None, typer.Option(help="A system message to begin with.")] = None,
    max_new_tokens: text_model.MaxNewTokens = 1024,
    temperature: text_model.Temperature = 0.0,
    device: text_model.Device = None,
    kv_cache: text_model.KVCache = None,
    formats: text_model.Formats = None,
    revision: Revision = None,
) -> None:
    """Chat with a model. Each line of stdin is a message; /clear starts again, and /exit or Ctrl-D ends."""
    settings = text_model.sampling(max_new_tokens, temperature)
    opening = [] if system is None else [{"role": "system", "content": system}]
    source = text_model.Source(model, revision, format, formats, kv_cache, device)
    tokenizer = source.tokenizer
    if not tokenizer.chat_template:
        raise UnsupportedError(f"{model} has no chat template; `narrowcast generate` can continue a text with it")
    encode_chat(tokenizer, [*opening, {"role": "user", "content": "Hello"}])  # fails now, not after loading
    loaded = source.load()
    from narrowcast.integrations.transformers.generation.conversation import CachedText  # it imports transformers

    text = CachedText(loaded)
    turns: Messages = []
    for line in _lines():
        if line == "/clear":
            turns = []
            continue
        try:
            check_text(line)
            kept, ids = _fitting(loaded, tokenizer, opening, [*turns, {"role": "user", "content": line}])
            budget = text_model.token_budget(loaded, ids, max_new_tokens)
        except ArgumentError as error:
            note(f"error: {error}")  # the chat so far is not lost over one message
            continue
        streamer = text_model.timed_streamer(tokenizer)
        arguments = settings | {"max_new_tokens": budget, "streamer": streamer, "tokenizer": tokenizer}
        try:
            with text_model.settings_errors():
                answer = text.generate(ids.to(source.device), **arguments)
        except KeyboardInterrupt:
            streamer.end()
            note("stopped; that message and its answer are forgotten")
            continue
        turns = [*kept, {"role": "assistant", "content": tokenizer.decode(answer, skip_special_tokens=True)}]
        note(f"{streamer.speed()}; {text.reused} of {ids.shape[1]} tokens were cached")


def _lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # so that one bad line can be refused alone
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        message = line.removeprefix("\ufeff").strip()
        if not line or message == "/exit":
            return
        if message:
            yield message


def _fitting(model: Any, tokenizer: Any, opening: Messages, turns: Messages) -> tuple[Messages, Tensor]:
    """The latest turns that leave room for an answer in the model's context, and their tokens."""
    context = text_model.context_of(model)
    for start in range(0, len(turns), 2):
        ids = encode_chat(tokenizer, opening + turns[start:])
        if ids.shape[1] <= 0.9 * context:
            break
    if start and ids.shape[1] < context:
        note(f"the model's context is full, so the first {start} messages are forgotten")
    return turns[start:], ids
