"""Drafts from the text itself: what followed the longest earlier match of its end."""

import bisect
from collections.abc import Hashable, Mapping

from narrowcast.engine.drafts import LONGEST_DRAFT, Tally, cumulative
from narrowcast.engine.runner import Pass
from narrowcast.engine.sequence import Chunk, Sequence

_LONGEST_SOUGHT = 64  # of matches as long as this, the latest is taken
# By a match's least length: how often it goes on, until the text at hand says otherwise.
_EXPECTED = {1: 0.2, 2: 0.35, 3: 0.5, 4: 0.6, 6: 0.7, 10: 0.8, 16: 0.92}
_KINDS = [bisect.bisect(list(_EXPECTED), length) - 1 for length in range(_LONGEST_SOUGHT + LONGEST_DRAFT + 1)]


class _Match:
    """Tokens are kept as the characters of a string, which Python searches at the speed of C."""

    end: int  # where the earlier match ends
    length: int

    def __init__(self, sequence: Sequence) -> None:
        self.text = sequence.tokens.tobytes().decode("utf-32-le", "surrogatepass")
        self.tallies = [Tally(each) for each in _EXPECTED.values()]
        self._search()

    def extend(self, token: int) -> None:
        """A guess is scored whether it was drafted or not, so wrong ones need cost no pass."""
        self.text += chr(token)
        goes_on = self.length > 0 and self.text[self.end] == self.text[-1]
        if self.length:
            self.tallies[_KINDS[self.length]].note(goes_on)
        if goes_on:  # and no other match can have grown longer
            self.end, self.length = self.end + 1, min(self.length + 1, _LONGEST_SOUGHT)
        else:
            self._search()

    def _search(self) -> None:
        text = self.text
        self.end, self.length = len(text) - 1, 0
        while self.length < _LONGEST_SOUGHT and (found := text.rfind(text[-self.length - 1 :], 0, self.end)) >= 0:
            self.length += 1
            self.end = found + self.length


class Lookup:
    name: Hashable = "lookup"
    cost = 0.0

    def __init__(self, most: int = LONGEST_DRAFT) -> None:
        self._most = min(most, LONGEST_DRAFT)
        self._matches: dict[Sequence, _Match] = {}

    def chances(self, sequence: Sequence) -> list[float]:
        if sequence not in self._matches:
            self._matches[sequence] = _Match(sequence)
        match = self._matches[sequence]
        kinds = _KINDS[match.length : match.length + self._most] if match.length else []
        return cumulative([match.tallies[kind].chance for kind in kinds])

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """A match that runs into the text's end repeats."""
        following = {each: each.tokens[self._matches[each].end :][:length] for each, length in lengths.items()}
        return {each: (tokens * lengths[each])[: lengths[each]].tolist() for each, tokens in following.items()}

    def watch(self, done: Pass) -> None:
        return None

    def learn(self, chunk: Chunk, tokens: list[int]) -> None:
        for token in tokens if chunk.sequence in self._matches else ():
            self._matches[chunk.sequence].extend(token)

    def forget(self, sequence: Sequence) -> None:
        self._matches.pop(sequence, None)
