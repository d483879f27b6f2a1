"""narrowcast chat"""

import io
import math
import re
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from narrowcast import extras
from narrowcast.cli import text_model
from narrowcast.cli.serve import Speculate
from narrowcast.cli.terminal import Revision, note
from narrowcast.errors import ArgumentError, CheckpointError, UnsupportedError
from narrowcast.integrations.transformers.tokenizer import check_text
from narrowcast.printable import printable
from narrowcast.serve.errors import RequestError

if TYPE_CHECKING:  # they import transformers
    from narrowcast.serve.answer import Answer
    from narrowcast.serve.model import Prompt, ServedModel
    from narrowcast.serve.template import Message

_HELP = """\
Enter sends a message. A paste is one message. Alt-Enter, or a backslash before Enter, starts a new line.
Up and Down bring back earlier messages, and Ctrl-R searches them. Ctrl-C stops an answer.
/clear starts again.
/help shows this.
/exit or Ctrl-D ends."""


def chat(
    model: text_model.Model,
    format: text_model.Format = None,
    system: Annotated[str | None, typer.Option(help="A system message to begin with.")] = None,
    max_new_tokens: text_model.MaxNewTokens = 1024,
    temperature: Annotated[float | None, typer.Option(help="Sample at this temperature; 0 is greedy.")] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, help="Sample from this much of the mass.")] = None,
    top_k: Annotated[int | None, typer.Option(min=0, help="Sample from this many tokens; 0 is all.")] = None,
    min_p: Annotated[float | None, typer.Option(min=0, max=1, help="Leave out those this far below the top.")] = None,
    repetition_penalty: Annotated[float | None, typer.Option(min=0.01, max=100, help="1 is none.")] = None,
    frequency_penalty: Annotated[float, typer.Option(min=-2, max=2, help="For each use in the answer.")] = 0.0,
    presence_penalty: Annotated[float, typer.Option(min=-2, max=2, help="For any use in the answer.")] = 0.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    device: text_model.Device = None,
    kv_cache: text_model.KVCache = None,
    formats: text_model.Formats = None,
    revision: Revision = None,
    adapter: text_model.Adapter = None,
    draft: text_model.Draft = None,
    compute: text_model.Compute = None,
    speculate: Speculate = True,
) -> None:
    """Chat with a model; /help lists the keys. From a pipe, each line is a message."""
    text_model.sampling(max_new_tokens, temperature or 0.0)  # checks them
    filters, penalties = (top_p, top_k, min_p), (repetition_penalty, frequency_penalty, presence_penalty)
    if any(math.isnan(each or 0) for each in (*filters, *penalties)):
        raise ArgumentError("a sampling option is not a number")
    if adapter is not None and len(adapter) > 1:
        raise ArgumentError("give one --adapter")
    source = text_model.TextModel(model, revision, format, formats, kv_cache, device, adapter, draft, compute)
    from narrowcast.serve.model import ServedModel, Settings
    from narrowcast.serve.template import Message, Template

    if not source.tokenizer.chat_template:
        raise UnsupportedError(f"{model} has no chat template; `narrowcast generate` can continue a text with it")
    check_text(system or "")
    opening = [] if system is None else [Message("system", (system,))]
    Template(source.tokenizer).render([*opening, Message("user", ("Hello",))], [], None, {})  # fails before loading
    messages, loaded = _typed() if sys.stdin.isatty() else _piped(), source.load()
    name, drafting = next(iter(source.folders.adapters), None), source.load_drafter(loaded)
    served = ServedModel(loaded, source.tokenizer, [name], is_shared=False, drafting=drafting, speculates=speculate)
    temperature = 0.0 if temperature is None and filters == (None,) * 3 else temperature
    settings = Settings(max_new_tokens, temperature, *filters, *penalties, adapter=name)
    turns: list[Message] = []
    for number, text in enumerate(messages):
        if text == "/exit":
            return
        if text == "/clear":
            turns = []
        elif re.fullmatch(r"/[a-z?]+", text):
            print(_HELP if text in ("/help", "/?") else f"there is no {text}; see /help", file=sys.stderr)
        elif text:
            try:
                check_text(text)
                kept, prompt = _fitting(served, opening, [*turns, Message("user", (text,))])
                (answer,) = served.answers(prompt, settings._replace(seed=seed if seed is None else seed + number))
            except ArgumentError as error:
                note(f"error: {error}")  # the chat so far is not lost over one message
                continue
            if answer.job.most_new_tokens < max_new_tokens:
                note(f"the model's context has room for {answer.job.most_new_tokens} new tokens")
            if _shown(served, answer):
                turns = [*kept, Message("assistant", (answer.joined("content"),), reasoning=answer.joined("reasoning"))]


def _typed() -> Iterator[str]:
    extras.require("prompt_toolkit", "transformers")
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
    from prompt_toolkit.output import create_output

    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    options: dict[str, Any] = {"multiline": True, "prompt_continuation": "  ", "output": create_output(sys.stderr)}
    session = PromptSession[str]([("ansicyan", "> ")], key_bindings=keys, **options)
    note("/help lists the keys")
    while True:
        try:
            yield session.prompt().strip("\n").rstrip()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def _piped() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # so that one bad line can be refused alone
    return (line.removeprefix("\ufeff").strip() for line in sys.stdin)


def _fitting(
    served: "ServedModel", opening: list["Message"], turns: list["Message"]
) -> tuple[list["Message"], "Prompt"]:
    """The latest turns that leave room for an answer in the model's context, and their tokens."""
    for start in range(0, len(turns), 2):
        prompt = served.chat_prompt(opening + turns[start:])
        if len(prompt.tokens) <= 0.9 * served.context:
            break
    if start and len(prompt.tokens) < served.context:
        note(f"the model's context is full, so the first {start} messages are forgotten")
    return turns[start:], prompt


def _shown(served: "ServedModel", answer: "Answer") -> bool:
    """Prints the answer as it comes, and its reasoning to stderr. False if the user stopped it."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack what the model writes
    worker, started, first, kind = served.worker, time.perf_counter(), None, "content"
    worker.submit(answer.job)
    try:
        while answer.finish_reason is None:
            for update in (each for each in worker.step() if each.job is answer.job):
                first = first or (time.perf_counter(), len(update.tokens))
                for piece in answer.take(update):
                    print("\n\n" * (kind == "reasoning" != piece.kind), end="", file=sys.stderr, flush=True)
                    kind, stream = piece.kind, sys.stdout if piece.kind == "content" else sys.stderr
                    print(printable(piece.text), end="", file=stream, flush=True)
    except KeyboardInterrupt:
        worker.reset(RequestError("stopped"))  # it may have come in the middle of a pass
        print(flush=True)
        note("stopped; that message and its answer are forgotten")
        return False
    except RequestError as error:
        raise CheckpointError(str(error)) from error
    finally:
        worker.cancel(answer.job)
    print(flush=True)
    assert first is not None
    more, seconds = answer.tokens - first[1], time.perf_counter() - first[0]
    rate = f", then {more} more at {more / seconds:.1f} tokens/s" if more else ""
    cached = f"{answer.reused} of {len(answer.job.prompt)} tokens were cached"
    note(f"speed: first token after {first[0] - started:.2f} s{rate}; {cached}")
    return True
