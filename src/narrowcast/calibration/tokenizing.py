"""Texts, conversations and token ids, as people have them, turned into rows of token ids."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from narrowcast.calibration import corpus
from narrowcast.errors import ArgumentError, ArgumentTypeError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

Samples = Tensor | os.PathLike[str] | Iterable[object]
Message = dict[str, Any]

_CONTEXT = 32  # characters before a piece: many tokenizers treat the start of a text specially
# The fields that hold a record's content, which is theirs joined. The first set that it has all of is taken.
_LAYOUTS = (
    ("messages",),
    ("conversations",),  # ShareGPT
    ("conversation",),
    ("text",),
    ("prompt", "completion"),  # TRL
    ("prompt", "chosen"),
    ("content",),
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def is_corpus(samples: object) -> bool:
    """Whether it is a file or a `datasets` object, which may hold far more than is wanted."""
    return isinstance(samples, os.PathLike) or hasattr(samples, "column_names")


def token_rows(samples: Samples, tokenizer: Tokenizer | None, length: int) -> Iterator[Tensor]:
    """Each record starts a row. Text, and all in a corpus, is cut to `length` tokens and goes on in the next."""
    if isinstance(samples, os.PathLike):
        path = Path(samples).expanduser()
        if corpus.holds_records(path):
            rows = _record_rows(corpus.records(path), tokenizer, length, cuts_ids=True)
        else:
            rows = _cut(_text_ids(path, _needed(tokenizer)), _start(tokenizer), length)
        if (first := next(rows, None)) is None:
            raise ArgumentError(f"{path} has too little text: it comes to fewer than 2 tokens")
        yield first
        yield from rows
    else:
        numbered = ((f"samples[{at}]", record) for at, record in enumerate(_records_of(samples)))
        yield from _record_rows(numbered, tokenizer, length, cuts_ids=is_corpus(samples))


def _records_of(samples: object) -> Iterable[object]:
    if isinstance(samples, str | bytes) or not isinstance(samples, Iterable):
        raise ArgumentTypeError(
            f"samples must be token ids, texts, conversations or a file's Path, not {type(samples).__name__}"
        )
    if hasattr(samples, "itertuples"):  # iterating a pandas DataFrame gives its columns' names
        return list(cast(Any, samples).to_dict("records"))
    if not isinstance(samples, Mapping):
        return samples
    if any(map(is_corpus, samples.values())):
        raise ArgumentError(f"samples has the splits {', '.join(samples)}; give one of them")
    if not all(isinstance(column, list | Tensor) for column in samples.values()):
        raise ArgumentTypeError("samples must be a list of records, or map each field to a list of its values")
    if len(set(map(len, samples.values()))) > 1:
        raise ArgumentError(f"the fields of samples ({', '.join(samples)}) differ in length")
    return (dict(zip(samples, row, strict=True)) for row in zip(*samples.values(), strict=True))


def _record_rows(
    records: Iterable[corpus.Record], tokenizer: Tokenizer | None, length: int, cuts_ids: bool
) -> Iterator[Tensor]:
    for place, record in records:
        try:
            content, tools = _content(record)
            if isinstance(content, Tensor):
                rows = [row for row in content.split(length) if len(row) > 1] if cuts_ids else [content]
            else:
                ids, start = _ids(content, tools, _needed(tokenizer)), _start(tokenizer)
                rows = list(_cut([ids], start, length, has_start=not isinstance(content, str)))
        except (ArgumentError, ArgumentTypeError) as error:
            raise type(error)(f"{place}: {error}") from error
        yield from rows


def _content(record: object) -> tuple[str | list[Message] | Tensor, Any]:
    """A text, a conversation or token ids; and the tools that a conversation may call."""
    if not isinstance(record, Mapping):
        return _joined([record]), None
    fields = {str(name).lower(): value for name, value in record.items() if value is not None}
    if "input_ids" in fields:
        ids = _token_ids(fields["input_ids"])
        mask = _token_ids(fields["attention_mask"]) if "attention_mask" in fields else torch.ones_like(ids)
        if mask.shape != ids.shape:
            raise ArgumentError(f"it has {len(ids)} input_ids, but an attention_mask of {len(mask)}")
        return ids[mask != 0], None
    if "role" in fields:
        raise ArgumentError("it is one message, but a record is a whole conversation: a list of messages")
    for layout in _LAYOUTS:
        if all(name in fields for name in layout):
            return _joined([fields[name] for name in layout]), fields.get("tools")
    if isinstance(fields.get("instruction"), str) and isinstance(fields.get("output"), str):  # Alpaca
        question = "\n\n".join(str(fields[name]) for name in ("instruction", "input") if fields.get(name))
        return [{"role": "user", "content": question}, {"role": "assistant", "content": fields["output"]}], None
    if len(fields) == 1 and len(record) == 1:
        return _joined(list(fields.values())), None
    found = ", ".join(fields) or "none"
    raise ArgumentError(f"it needs a value for messages, text, prompt and completion, or input_ids, but has {found}")


def _joined(values: list[Any]) -> str | list[Message] | Tensor:
    values = [list(each) if getattr(each, "dtype", None) == "object" else each for each in values]  # numpy's lists
    if all(isinstance(value, str) for value in values):
        return "".join(values)
    if all(isinstance(value, list | tuple) and all(isinstance(each, Mapping) for each in value) for value in values):
        return [_message(each) for value in values for each in value]
    if len(values) > 1:
        raise ArgumentTypeError("its prompt and answer must both be texts, or both be lists of messages")
    return _token_ids(values[0])


def _message(given: Mapping[str, Any]) -> Message:
    message = {name: value for name, value in given.items() if value is not None}  # Parquet fills in absent fields
    if "from" in message and "role" not in message:
        message |= {"role": _SHAREGPT_ROLES.get(str(message["from"]), message["from"]), "content": message.get("value")}
    has_content = isinstance(message.get("content"), str | list) or "tool_calls" in message
    if not (isinstance(message.get("role"), str) and message["role"].strip() and has_content):
        raise ArgumentError(f"a message needs a role and a content, unlike {dict(given)!r:.80}")
    return {"content": ""} | message | {"role": message["role"].strip().lower()}


def _token_ids(value: object) -> Tensor:
    try:
        ids = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ArgumentTypeError(f"{value!r:.80} is no text, list of messages or row of token ids") from error
    if ids.numel() and (ids.is_floating_point() or ids.is_complex()):
        raise ArgumentTypeError(f"token ids are integers, not {ids.dtype}")
    if ids.ndim != 1:
        raise ArgumentError(f"token ids must be [n, length], but this row's shape is {tuple(ids.shape)}")
    return ids.long()


def _ids(content: str | list[Message], tools: Any, tokenizer: Tokenizer) -> list[int]:
    if isinstance(content, str):
        return _encode(content, tokenizer) if content.strip() else []
    if not content:
        return []
    if not tokenizer.chat_template:
        raise ArgumentError("it is a conversation, but the tokenizer has no chat template")
    try:
        text = tokenizer.apply_chat_template(content, tools=tools or None, tokenize=False)
    except Exception as error:  # a template is a program, and can raise anything
        raise ArgumentError(f"the chat template refuses it: {error}") from error
    return _encode(cast(str, text), tokenizer)


def _encode(text: str, tokenizer: Tokenizer) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:  # JSON can spell half of a character
        raise ArgumentError(f"it is not valid text: {error.reason}") from error
    ids: list[int] = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    return ids


def _text_ids(path: Path, tokenizer: Tokenizer) -> Iterator[list[int]]:
    context = ""
    for piece in corpus.text_pieces(path):
        before, both = _encode(context, tokenizer), _encode(context + piece, tokenizer)
        yield both[len(before) :] if both[: len(before)] == before else _encode(piece, tokenizer)
        context = piece[-_CONTEXT:]


def _start(tokenizer: Tokenizer | None) -> list[int]:
    """The start token, if the tokenizer adds one."""
    tokenizer = _needed(tokenizer)
    return [each for each in tokenizer("a", verbose=False)["input_ids"][:1] if each == tokenizer.bos_token_id]


def _cut(pieces: Iterable[list[int]], start: list[int], length: int, has_start: bool = False) -> Iterator[Tensor]:
    """Rows of `length` ids and a last shorter one, each after `start`. A chat template writes the first's own."""
    row = [] if has_start else list(start)
    for ids in pieces:
        for each in ids:
            row.append(each)
            if len(row) >= length:
                yield torch.tensor(row)
                row = list(start)
    if len(row) > 1:
        yield torch.tensor(row)


def _needed(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise ArgumentError("text needs the model's tokenizer: give tokenizer=")
    return tokenizer
