"""Hold an answer to a JSON schema, or to calls of some tools, with llguidance."""

import copy
import functools
import json
import os
import threading
from collections import deque
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import llguidance
import llguidance.hf
import llguidance.numpy
import numpy as np
import regex

from narrowcast.serve.errors import RequestError
from narrowcast.serve.markup import Json, Markup, Tools
from narrowcast.serve.template import Rendered

MOST_SCHEMA_BYTES, DEEPEST_SCHEMA = 100_000, 64  # the first is for all that one request has enforced
MOST_PROPERTIES = 1000  # of one object; the time to compile them grows with the square
# With free whitespace, a weak model may write nothing else.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# A mask takes all of a slice's tokens at once if it can. llguidance's own are too coarse for a string with a maxLength.
_PLAIN = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [r"[\x20\x0A\x0D\x09]+", *(f"{_PLAIN}{{1,{most}}}" for most in (4, 6, 8, 10, 15, 20, 30)), f"{_PLAIN}+"]
_END = "<|end of the grammar|>"
_GRAMMARS_KEPT, _MOST_ORIGINALS, _MOST_THREADS = 16, 32, 16
# llguidance follows $ref by recursion. A chain of those within our limits would overflow a usual stack.
_STACK_BYTES, _stack_lock = 200 << 20, threading.Lock()


class Grammars:
    """Of one tokenizer."""

    def __init__(self, tokenizer: Any, size: int, end_tokens: Collection[int]) -> None:
        """`size` is that of the model's logits."""
        if not end_tokens:  # llguidance would take token 0 for one
            (tokenizer := copy.deepcopy(tokenizer)).add_tokens([_END], special_tokens=True)
            end_tokens = [tokenizer.convert_tokens_to_ids(_END)]
        self.end_tokens, self._size = end_tokens, max(size, len(tokenizer))
        self._tokenizer: llguidance.LLTokenizer | str
        try:
            self._tokenizer = llguidance.hf.from_tokenizer(tokenizer, self._size, [*end_tokens], _SLICES)
        except ValueError as error:
            self._tokenizer = f"no grammar can be enforced with this model's tokenizer: {error}"
            return
        added = tokenizer.added_tokens_decoder.items()
        self._special = {each.content: token for token, each in added if self._tokenizer.is_special_token(token)}
        words = self._tokenizer
        self.is_word = functools.cache(lambda token: words.decode_bytes([token]).lstrip().isalpha())
        self._originals = functools.lru_cache(_GRAMMARS_KEPT)(lambda lark: deque[llguidance.LLMatcher]())
        self._finder = ThreadPoolExecutor(1)
        self._threads = llguidance.LLExecutor(min(os.cpu_count() or 1, _MOST_THREADS))

    def constraint(
        self,
        markup: Markup,
        prompt: Rendered,
        schema: Json | None,
        tools: Tools,
        must_call: bool,
        is_parallel: bool,
        lenient: Collection[str] = (),
    ) -> "Constraint":
        """After any reasoning: calls of `tools`, or else JSON that fits `schema`, or any text if there is none.

        Of the tools that `lenient` names, keywords that cannot be enforced are left to the model.
        """
        param = "tools" if schema is None or must_call else "response_format"
        if isinstance(self._tokenizer, str):
            raise RequestError(self._tokenizer, param, "unsupported_parameter")
        schemas = [*tools.values(), *([] if schema is None else [schema])]
        _check_size(schemas, param)
        arguments = {name: _json({"type": "object"} | each, name in lenient) for name, each in tools.items()}
        matcher = self._matcher(self._lark(markup, prompt, schema, arguments, must_call, is_parallel))
        if matcher.is_error():
            raise RequestError(f"the schema cannot be enforced: {_cause(matcher)}", param, "invalid_json_schema")
        return Constraint(self, matcher, param)

    def masks(self, places: list[tuple[llguidance.LLMatcher, int, list[int]]], rows: int) -> Future[np.ndarray]:
        """Side by side, and while the engine goes on, since one mask can take as long as a GPU's pass."""

        def find() -> np.ndarray:
            masks = llguidance.numpy.allocate_token_bitmask(rows, self._size)
            if plain := [(matcher, row) for matcher, row, draft in places if not draft]:
                llguidance.numpy.fill_next_token_bitmask_par(self._threads, plain, masks)
            if drafted := [each for each in places if each[2]]:
                llguidance.numpy.fill_next_token_bitmask_par_with_draft_tokens(self._threads, drafted, masks)
            return masks.view(np.uint8)

        return self._finder.submit(find)

    def _matcher(self, lark: str) -> llguidance.LLMatcher:
        """Copies of a matcher share its lexer and find their masks in turn, so a small grammar gets many originals."""
        originals = self._originals(lark)
        if len(originals) < min(max(MOST_SCHEMA_BYTES // len(lark), 1), _MOST_ORIGINALS):
            originals.append(original := self._compile(lark))
        else:
            original = originals[0]
            originals.rotate(-1)
        return original.deep_copy()

    def _compile(self, lark: str) -> llguidance.LLMatcher:
        assert not isinstance(self._tokenizer, str)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        with ThreadPoolExecutor(1) as own_thread:
            with _stack_lock:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    made = own_thread.submit(llguidance.LLMatcher, self._tokenizer, lark, log_level=0, limits=limits)
                finally:
                    threading.stack_size(usual)
            matcher = made.result()
        matcher.compute_bitmask()
        return matcher

    def _lark(
        self,
        markup: Markup,
        prompt: Rendered,
        schema: Json | None,
        tools: dict[str, str],
        must_call: bool,
        is_parallel: bool,
    ) -> str:
        """`tools` has the rule for each one's arguments."""
        rules = {"TEXT": r"/(.|\n)*/", "SPACE": r"/[ \n]{1,2}/"}
        answer, options = " ".join(self._atoms(markup.answer)), []
        before, after = markup.body
        for index, (name, arguments) in enumerate(tools.items()):
            rules[f"arguments_{index}"] = arguments
            atoms = (*self._atoms(before.replace("NAME", name)), f"arguments_{index}")
            rules[f"call_{index}"] = " ".join((*atoms, *self._atoms(after + markup.closing)))
        if tools:
            rules["call"] = " | ".join(f"call_{index}" for index in range(len(tools)))
            rest = "call"  # after the first opening
            # Where any text may stand between calls, only a block needs a rule for more than one.
            if is_parallel and markup.separator is not None and (must_call or schema is not None or any(markup.block)):
                rest += f" ({' '.join(self._atoms(markup.separator + markup.opening))} call)*"
            rules["calls"] = " ".join((rest, *self._atoms(markup.block[1])))
            options.append(" ".join((*self._atoms(markup.block[0] + markup.opening), "calls")))
        if schema is not None and not must_call:
            rules["value"] = _json(schema)
            options.append(f"{answer} value")
        elif not must_call and markup.separator is None:  # a call is the whole answer
            options.append(f"{answer} TEXT" if markup.opening else r"/\s*[^{\s](.|\n)*/")
        elif not must_call:
            options = [f"{answer} ({self._until(markup.block[0] + markup.opening, 'prose', rules)} calls)* TEXT"]
        rules["answer"] = " | ".join(options)
        start = "answer"
        if prompt.is_reasoning or prompt.may_reason:
            space = "SPACE?" if (must_call or schema is not None) and not markup.answer else ""
            thought = f"{self._until(markup.reasoning[1], 'thought', rules)} {space}"
            opened = f"({' '.join(self._atoms(markup.reasoning[0]))} {thought})?"
            start = f"{thought if prompt.is_reasoning else opened} answer"
        return "\n".join(f"{name}: {rule}" for name, rule in ({"start": start} | rules).items())

    def _until(self, mark: str, name: str, rules: dict[str, str]) -> str:
        """Any text up to and with the mark."""
        first, *rest = self._atoms(mark)
        rules[f"{name}[lazy]" if first.startswith('"') else name] = f"TEXT {first}"
        return " ".join((name, *rest))

    def _atoms(self, text: str) -> list[str]:
        """llguidance matches a special token only by its number."""
        special = [each for each in self._special if each in text]
        pieces = regex.split(r"(\L<special>)", text, special=special) if special else [text]
        return [f"<[{self._special[each]}]>" if each in special else json.dumps(each) for each in pieces if each]


def _json(schema: Json, is_lenient: bool = False) -> str:
    options = _OPTIONS | {"lenient": is_lenient, "coerce_one_of": is_lenient}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def _check_size(schemas: list[Json], param: str) -> None:
    refusal = functools.partial(RequestError, param=param, code="invalid_json_schema")
    if sum(len(json.dumps(each)) for each in schemas) > MOST_SCHEMA_BYTES:
        raise refusal(f"the schemas are longer than {MOST_SCHEMA_BYTES} bytes")
    for depth, value in _nested(schemas):
        if depth > DEEPEST_SCHEMA:
            raise refusal(f"a schema is nested more than {DEEPEST_SCHEMA} deep")
        if isinstance(value, dict) and len(value) > MOST_PROPERTIES:
            raise refusal(f"a schema has more than {MOST_PROPERTIES} properties or definitions in one place")


def _nested(value: object, depth: int = 0) -> Iterator[tuple[int, object]]:
    if isinstance(value, dict | list):
        yield depth, value
        for each in value.values() if isinstance(value, dict) else value:
            yield from _nested(each, depth + 1)


def _cause(matcher: llguidance.LLMatcher) -> str:
    """Without the place in our grammar, which the user has never seen."""
    return str(regex.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", matcher.get_error().split("\n")[0]))


class Constraint:
    """One answer's place in its grammar."""

    def __init__(self, grammars: Grammars, matcher: llguidance.LLMatcher, param: str) -> None:
        self._grammars, self._matcher, self._param = grammars, matcher, param
        self._is_in_word = False

    @classmethod
    def masks(cls, places: list[tuple[Self, int, list[int]]], rows: int) -> Future[np.ndarray]:
        return places[0][0]._grammars.masks([(each._matcher, row, draft) for each, row, draft in places], rows)

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice. Within a word, that is too rare to ask."""
        return [] if self._is_in_word else self._matcher.compute_ff_tokens()

    def follow(self, tokens: list[int]) -> int | None:
        for count, token in enumerate(tokens, 1):
            is_end = token in self._grammars.end_tokens
            if self._matcher.is_error() or not (is_end or self._matcher.consume_token(token)):
                message = f"the schema could not be enforced: {_cause(self._matcher)}"
                raise RequestError(message, self._param, "invalid_json_schema")
            if is_end or self._matcher.is_stopped():
                return count
            self._is_in_word = self._grammars.is_word(token)
        return None
