"""The bytes that each token adds to a text."""

import re
from typing import Any

# Byte-level tokenizers write these bytes as themselves, and the others as the characters from U+0100 on.
_PRINTED = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTED}
_BYTES |= {chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(0x100)} - {*_PRINTED}))}


class Vocabulary:
    """A token decoded alone may lose its space or be half a character, so it is decoded between two others."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, tokens = tokenizer, tokenizer.get_vocab()
        added = tokenizer.added_tokens_decoder
        self.special: dict[int, str] = {token: each.content for token, each in added.items() if each.special}
        self._known = frozenset(tokens.values())  # a model may have more
        self._neighbour = tokens["a"] if "a" in tokens else min(self._known - self.special.keys())
        self._before = self._decode(self._neighbour)
        self._after = self._decode(self._neighbour, self._neighbour).removeprefix(self._before)
        self._bytes = {token: text.encode() for token, text in self.special.items()}

    def bytes_of(self, token: int) -> bytes:
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token) if token in self._known else b""
        return self._bytes[token]

    def first_bytes_of(self, token: int) -> bytes:
        """At the start of a text, where SentencePiece's space is none."""
        found = self.bytes_of(token)
        return found[1:] if found.startswith(b" ") and not self._decode(token).startswith(" ") else found

    def _find_bytes(self, token: int) -> bytes:
        text = self._decode(self._neighbour, token, self._neighbour)
        text = text.removeprefix(self._before).removesuffix(self._after)
        if "\ufffd" in text:
            name = self._tokenizer.convert_ids_to_tokens(token)
            if re.fullmatch("<0x[0-9A-Fa-f]{2}>", name):
                return bytes.fromhex(name[3:5])
            if _BYTES.keys() >= set(name):
                return bytes(_BYTES[char] for char in name)
        return text.encode()

    def _decode(self, *tokens: int) -> str:
        text: str = self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)
        return text


def name_of(token: bytes) -> str:
    """As OpenAI spells a token in log-probabilities."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
