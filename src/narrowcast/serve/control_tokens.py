"""Keep a user's text from becoming the tokens that mark turns, reasoning and calls.

Each one in the text gets a mark inside it, at which the tokenizer cuts. The mark's own token is then dropped.
"""

import itertools
import re
from typing import Any

from transformers import AddedToken

from narrowcast.serve.errors import RequestError

_BREAK = "\ufdd0"  # Unicode keeps it for a program's own use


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
        self.break_token: int = tokenizer.convert_tokens_to_ids(_BREAK)

    def defused(self, value: Any) -> Any:
        """With every control token in its strings broken, so that it is read as the text that it is."""
        if isinstance(value, dict):
            return {self.defused(key): self.defused(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.defused(each) for each in value]
        if not isinstance(value, str):
            return value
        while self._control.search(value):  # they may overlap
            value = self._control.sub(_broken, value)
        if self._normalizer is not None and (found := self._control.search(self._normalizer.normalize_str(value))):
            raise RequestError(f"the tokenizer would read part of a message as its token {found[0]}", "messages")
        end = value.rstrip()[-self._longest :]
        is_open = any(end[at:] in self._beginnings for at in range(len(end)))  # what follows it could complete one
        return value + _BREAK * is_open


def _any_of(texts: list[str]) -> str:
    """A pattern in the shape of a trie, since a tokenizer may have a thousand that begin alike."""
    if "" in texts:
        return ""
    groups = itertools.groupby(sorted(texts), lambda text: text[0])
    return f"(?:{'|'.join(re.escape(first) + _any_of([each[1:] for each in own]) for first, own in groups)})"


def _broken(token: re.Match[str]) -> str:
    """Before its first letter, where a tokenizer would mostly cut it anyway."""
    at = next((at for at, char in enumerate(token[0]) if char.isalnum()), 0) or 1
    return token[0][:at] + _BREAK + token[0][at:]
