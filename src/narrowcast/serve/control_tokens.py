"""Keep a user's text from becoming the tokens that mark turns, reasoning and calls.

Each one in the text gets a mark inside it, at which the tokenizer cuts. The mark's own tokens are then dropped.
"""

import itertools
import re
from typing import Any

from transformers import AddedToken

from narrowcast.serve.errors import RequestError

_BREAK = "\ufdd0"  # Unicode keeps it for a program's own use
_SPACER = "\ufdd1"  # follows a break, to take the space that some SentencePiece tokenizers put after every cut


class ControlTokens:
    """The special tokens, and the added ones that `marks` holds or that look special. Adds the break to `tokenizer`."""

    def __init__(self, tokenizer: Any, marks: str) -> None:
        added = [each for each in tokenizer.added_tokens_decoder.values() if len(each.content.strip()) > 1]
        control = [
            each
            for each in added
            if each.special
            or (each.content in marks and not each.content.strip().isalnum())
            or each.content.startswith(("<|", "<\uff5c"))
        ]
        texts = [each.content for each in control]
        self._control = re.compile(_any_of(texts) if texts else "(?!)")
        self._beginnings = {text[:end] for text in texts for end in range(1, len(text)) if not text[0].isalnum()}
        self._longest = max(map(len, texts), default=1)
        normalizer = getattr(getattr(tokenizer, "backend_tokenizer", None), "normalizer", None)
        self._normalizer = normalizer if any(each.normalized for each in control) else None
        tokenizer.add_tokens([AddedToken(_BREAK, normalized=False)])
        adds_space = any(each.startswith("▁") for each in tokenizer.tokenize(f"{_BREAK}a"))
        self._mark = _BREAK + _SPACER * adds_space
        self._mark_tokens: list[int] = tokenizer.encode(self._mark, add_special_tokens=False)

    def kept(self, tokens: list[int]) -> list[bool]:
        """False for those of our marks."""
        kept, mark = [token != self._mark_tokens[0] for token in tokens], self._mark_tokens
        for at in [at for at, is_kept in enumerate(kept) if not is_kept and tokens[at : at + len(mark)] == mark]:
            kept[at : at + len(mark)] = [False] * len(mark)
        return kept

    def defused(self, value: Any) -> Any:
        """With every control token in its strings broken, so that it is read as the text that it is."""
        if isinstance(value, dict):
            return {self.defused(key): self.defused(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.defused(each) for each in value]
        if not isinstance(value, str):
            return value
        while self._control.search(value):  # they may overlap
            value = self._control.sub(self._broken, value)
        if self._normalizer is not None and (found := self._control.search(self._normalizer.normalize_str(value))):
            raise RequestError(f"the tokenizer would read part of a message as its token {found[0]}", "messages")
        end = value.rstrip()[-self._longest :]
        is_open = any(end[at:] in self._beginnings for at in range(len(end)))  # what follows it could complete one
        return value + self._mark * is_open

    def _broken(self, token: re.Match[str]) -> str:
        """Before its first letter, where a tokenizer would mostly cut it anyway."""
        at = next((at for at, char in enumerate(token[0]) if char.isalnum()), 0) or 1
        return token[0][:at] + self._mark + token[0][at:]


def _any_of(texts: list[str]) -> str:
    """A pattern in the shape of a trie, since a tokenizer may have a thousand that begin alike."""
    if "" in texts:
        return ""
    groups = itertools.groupby(sorted(texts), lambda text: text[0])
    return f"(?:{'|'.join(re.escape(first) + _any_of([each[1:] for each in own]) for first, own in groups)})"
