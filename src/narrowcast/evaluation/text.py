"""A text file as rows of token ids, read a piece at a time."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from narrowcast.errors import ArgumentError

_USUAL_LENGTH = 512
_PIECE = 2**16  # characters
_LAST_WORD_BREAK = re.compile(r".*\w(?= \w)", re.DOTALL)
_CONTEXT = 32  # characters before a piece: many tokenizers treat the start of a text specially


def token_rows(path: Path, tokenizer: Any, length: int) -> Iterator[Tensor]:
    """Rows of `length` ids, and a last shorter one. Each starts with the tokenizer's start token, if it adds one."""
    start = [each for each in tokenizer("a", verbose=False)["input_ids"][:1] if each == tokenizer.bos_token_id]
    room, pending, count = length - len(start), [], 0
    for ids in _token_pieces(path, tokenizer):
        pending += ids
        while len(pending) >= room:
            yield torch.tensor(start + pending[:room])
            pending, count = pending[room:], count + 1
    if len(start + pending) >= 2:
        yield torch.tensor(start + pending)
    elif not count:
        raise ArgumentError(f"{path} has too little text: it comes to {len(pending)} tokens")


def _token_pieces(path: Path, tokenizer: Any) -> Iterator[list[int]]:
    def encode(text: str) -> list[int]:
        ids: list[int] = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return ids

    context = ""
    for piece in _text_pieces(path):
        before, both = encode(context), encode(context + piece)
        yield both[len(before) :] if both[: len(before)] == before else encode(piece)
        context = piece[-_CONTEXT:]


def _text_pieces(path: Path) -> Iterator[str]:
    """Cut between two words where there are any, so that the tokens are those of the whole text."""
    with path.open(encoding="utf-8-sig") as text:
        rest = ""
        try:
            while read := text.read(_PIECE):
                if "\0" in read:  # UTF-16 without a byte-order mark is valid UTF-8
                    raise ArgumentError(f"{path} is not UTF-8 text: it holds a zero byte")
                rest += read
                cut = found.end() if (found := _LAST_WORD_BREAK.match(rest)) else len(rest)
                yield rest[:cut]
                rest = rest[cut:]
        except UnicodeDecodeError as error:
            raise ArgumentError(f"{path} is not UTF-8 text: {error.reason}") from error
        yield rest


def row_length(model: Any, asked: int | None) -> int:
    context: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return asked or (min(_USUAL_LENGTH, context) if context and context > 1 else _USUAL_LENGTH)
