"""From messages to a prompt's tokens, through the model's chat template.

A template leaves out what it does not know, so it is tried on made-up chats first. What it would drop is written
into the messages' text.
"""

import contextlib
import copy
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, get_args

from narrowcast.errors import CheckpointError
from narrowcast.serve.control_tokens import ControlTokens
from narrowcast.serve.errors import RequestError
from narrowcast.serve.markup import HERMES, Json, Markup, markup_of

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_WORD = "zyzzyva"  # in a made-up chat, the part that is looked for
_TOOLS = "You may call these functions:\n{}\nTo call one, write this, with its arguments as JSON:\n{}"
_EFFORTS = get_args(Effort)
_RESULT = "<tool_response>\n"
_FILLER = "..."  # for a turn that a template insists on
_TAG = re.compile(r"<[^<>]+>|\[[^][]+\]")
_DEFINITIONS = {"$defs", "definitions"}


class Message(NamedTuple):
    role: str
    parts: tuple[str | None, ...]  # None stands for an image
    name: str | None = None
    calls: tuple[Json, ...] = ()  # each with an id, a name and arguments
    call_id: str | None = None  # of the call that it answers
    reasoning: str | None = None

    def after(self, text: str, gap: str = "\n\n") -> "Message":
        return self._replace(parts=(text + gap * any(part != "" for part in self.parts), *self.parts))


class Rendered(NamedTuple):
    text: str
    is_reasoning: bool  # the template has opened the answer's reasoning
    may_reason: bool  # or the model may


class Template:
    def __init__(self, tokenizer: Any, source: str | Mapping[str, str] | None = None) -> None:
        """`source` replaces the tokenizer's template."""
        self.tokenizer = copy.deepcopy(tokenizer)
        self.tokenizer.chat_template = source = source or tokenizer.chat_template
        self._source = source if isinstance(source, str) else "".join(source.values())
        self._takes_parts = self._takes_arguments_as_text = False
        self._has_short_ids = "[TOOL_CALLS]" in self._source
        self._takes_parts = not self._shows(_user(_WORD))
        try:
            self.generation_prompt = self._generation_prompt([_user("Hello")])
        except RequestError as error:
            raise CheckpointError(f"the model's chat template fails: {error.__cause__}") from error
        self._try_out()
        self.markup = self._with_own_reasoning(self.own_markup or HERMES)
        self._efforts = [
            each for each in self.markup.efforts or _EFFORTS if self._shows(_user(_WORD), reasoning_effort=each)
        ]
        opening, closing = self.markup.reasoning
        marks = (self._source, self.generation_prompt, opening, closing, self.markup.written([("f", "{}")]))
        self.control = ControlTokens(self.tokenizer, "".join(marks))
        self._knows_reasoning = opening in self._source or closing in self._source or bool(self.markup.answer)
        self._knows_reasoning |= opening in tokenizer.get_added_vocab()

    def render(
        self, messages: list[Message], tools: list[Json], instruction: str | None, options: Mapping[str, object]
    ) -> Rendered:
        """`instruction` is ours, and goes where the system's do."""
        messages, (tools, instruction) = list(map(self._defused, messages)), self.control.defused([tools, instruction])
        if tools and not self._shows_tools:
            described = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in tools)
            listed = _TOOLS.format(described, self.markup.written([("NAME", "ARGUMENTS")]))
            tools, instruction = [], listed if instruction is None else f"{listed}\n\n{instruction}"
        messages, options = self._with_system(self._with_calls(messages), instruction), self._fitted(options)
        text = self._apply_somehow(messages, tools, options)
        (opening, closing), is_off = self.markup.reasoning, options.get("enable_thinking") is False
        is_reasoning = text.rstrip().endswith(opening) and opening in self._source
        if is_off and is_reasoning:
            text, is_reasoning = f"{text}{closing}\n\n", False
        elif is_off and self.markup.answer:  # gpt-oss has no switch
            text += opening + closing
        is_over = text.rstrip().endswith(closing) and not self.markup.answer  # gpt-oss's also ends every prompt
        return Rendered(text, is_reasoning, self._knows_reasoning and not is_over and not is_off)

    def end_of_turn(self) -> list[int]:
        """The special token that follows an answer, and no reasoning. Not every generation config names it."""
        with contextlib.suppress(RequestError):
            text = self._apply([_user("Hello"), Message("assistant", (_WORD,))], None, {"add_generation_prompt": False})
            rest, added = text.rpartition(_WORD)[2].lstrip(), self.tokenizer.added_tokens_decoder
            ends = {token: it.content for token, it in added.items() if it.special and rest.startswith(it.content)}
            return [token for token, text in ends.items() if text not in self.markup.reasoning[1]]
        return []

    def encode(self, text: str) -> list[int]:
        tokens = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return list(itertools.compress(tokens, self.control.kept(tokens)))

    def _try_out(self) -> None:
        user, answer, word = _user("Hello"), Message("assistant", ("Hello",)), Message("system", (_WORD,))
        schema = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}}
        tool: Json = {"type": "function", "function": {"name": _WORD, "description": "A tool", "parameters": schema}}
        call: Json = {"id": "123456789", "name": "weather", "arguments": {"city": "Oslo"}}
        calling, result = Message("assistant", (), calls=(call,)), Message("tool", ("Rain",), "weather", (), call["id"])
        named = calling._replace(calls=(call | {"name": _WORD},))
        self._shows_tools = self._shows(user, tools=[tool])
        defined = tool["function"] | {"name": "weather", "parameters": schema | {"$defs": {_WORD: {}}}}
        self._shows_definitions = self._shows(user, tools=[tool | {"function": defined}])
        self._takes_arguments_as_text = not self._shows(user, named, result)
        self._shows_calls = self._shows(user, named, result)
        self._takes_arguments_as_text &= self._shows_calls
        self._shows_results = self._shows(user, calling, result._replace(parts=(_WORD,)))
        self.own_markup = markup_of(self._source) if self._shows_tools or self._shows_calls else None
        if self.own_markup is None and self._shows_calls and not getattr(self.tokenizer, "response_template", None):
            self._shows_tools = self._shows_calls = self._shows_results = False  # we could not read such calls
        self._shows_text_beside_calls = self._shows(user, calling._replace(parts=(_WORD,), reasoning="Hm"), result)
        self._shows_several_calls = self._shows(user, calling._replace(calls=(call, *named.calls)), result, result)
        self._takes_two_answers = self._shows(user, answer, named, result, answer, user)
        self._shows_names = {
            "system": self._shows(Message("system", ("Hello",), _WORD), user),
            "user": self._shows(user._replace(name=_WORD)),
            "assistant": self._shows(user, answer._replace(name=_WORD), user),
        }
        # By the last message's role. Mistral's templates join it to that message, if it is the user's.
        self._shows_system = {
            "system": self._shows(word),
            "user": self._shows(word, user),
            "assistant": self._shows(word, user, answer),
            "tool": self._shows(word, user, calling, result),
        }
        self._shows_later_system = self._shows(user, answer, word, user)

    def _with_own_reasoning(self, markup: Markup) -> Markup:
        """With the marks that the template writes around reasoning and before the text, if they are others."""
        user, answer, ended = _user("Hello"), Message("assistant", (_WORD,)), {"add_generation_prompt": False}
        try:
            prompt, plain = self._apply([user], None, {}), self._apply([user, answer], None, ended)
            before, between, _ = self._apply([user, answer._replace(reasoning=_WORD)], None, ended).split(_WORD)
        except (RequestError, ValueError):  # it shows no reasoning
            return markup
        if markup.reasoning[1] in between or not before.startswith(prompt.rstrip()):
            return markup
        lead = plain.removeprefix(prompt).partition(_WORD)[0]
        lead = lead if between.endswith(lead) and lead.strip() not in ("", between.strip()) else ""
        opening = before.removeprefix(prompt.rstrip()).strip("\n") or "".join(_TAG.findall(prompt)[-1:])
        closing = between.removesuffix(lead).strip()
        if not (_TAG.search(opening) and _TAG.search(closing)):
            return markup
        skipped = "|".join((f" ?{re.escape(lead.strip())}", *map(re.escape, _TAG.findall(closing)))) if lead else None
        return markup._replace(reasoning=(opening, closing), answer=lead, skipped_pattern=skipped)

    def _shows(self, *messages: Message, tools: list[Json] | None = None, **options: object) -> bool:
        try:
            return _WORD in self._apply(messages, tools, options)
        except RequestError:
            return False

    def _generation_prompt(self, messages: list[Message]) -> str:
        whole, start = (self._apply(messages, None, {"add_generation_prompt": each}) for each in (True, False))
        return whole.removeprefix(start) if whole.startswith(start) else ""

    def _fitted(self, options: Mapping[str, object]) -> Json:
        """With the nearest effort that the template takes, and the switch under both of its names."""
        fitted = dict(options)
        if (effort := fitted.pop("reasoning_effort", None)) is not None and self._efforts:
            wanted = _EFFORTS.index(effort)
            efforts = [each for each in reversed(self._efforts) if each != "none" or effort == "none"] or ["none"]
            fitted["reasoning_effort"] = min(efforts, key=lambda each: abs(_EFFORTS.index(each) - wanted))
        return fitted | ({"thinking": fitted["enable_thinking"]} if "enable_thinking" in fitted else {})

    def _defused(self, message: Message) -> Message:
        """Its texts are joined first, so that no control token can be sent in halves."""
        parts, reasoning, (opening, closing) = _joined(message.parts), message.reasoning, self.markup.reasoning
        first = parts[0] if parts and message.role == "assistant" else None
        if first and first.lstrip().startswith(opening) and closing in first:  # as other servers answer
            reasoning, _, text = first.lstrip().removeprefix(opening).partition(closing)
            parts[0], reasoning = text.lstrip(), reasoning.strip()
        given = [parts, message.name, [*message.calls], message.call_id, reasoning]
        parts, name, calls, call_id, reasoning = self.control.defused(given)
        message = Message(message.role, tuple(parts), name, tuple(calls), call_id, reasoning)
        if name and not self._shows_names.get(message.role, True):
            return message.after(f"{name}:", " ")._replace(name=None)
        return message

    def _with_calls(self, messages: list[Message]) -> list[Message]:
        """As messages of which the template shows every call and result."""
        exchanges: list[list[Message]] = []
        for message in messages:
            if message.role == "tool" and exchanges:
                exchanges[-1].append(message)
            else:
                exchanges.append([message])
        shown = [each for first, *results in exchanges for each in self._exchange(first, results)]
        return [
            Message("user", (_RESULT, *each.parts, "\n</tool_response>"))
            if each.role == "tool" and not self._shows_results and each.call_id is not None
            else each
            for each in shown
        ]

    def _exchange(self, message: Message, results: list[Message]) -> list[Message]:
        """A message, and the results of its calls."""
        has_text, shown = any(message.parts), []
        if not message.calls:
            return [message, *results]
        if not self._shows_calls:
            calls = [(each["name"], json.dumps(each["arguments"], ensure_ascii=False)) for each in message.calls]
            parts = (*message.parts, "\n" * has_text, self.markup.written(calls))
            return [message._replace(parts=parts, calls=()), *results]
        if has_text and not self._shows_text_beside_calls:
            if self._takes_two_answers or not results:
                shown.append(message._replace(calls=(), reasoning=None))
            else:
                results[0] = results[0]._replace(parts=("(You wrote: ", *message.parts, ")\n", *results[0].parts))
            message = message._replace(parts=())
        if self._shows_several_calls:
            return [*shown, message, *results]
        for call in message.calls:  # a result is then taken to be of the call before it
            own = next(([results.pop(at)] for at, each in enumerate(results) if each.call_id == call["id"]), [])
            shown += [message._replace(calls=(call,)), *own]
            message = Message("assistant", ())
        return shown + results

    def _with_system(self, messages: list[Message], instruction: str | None) -> list[Message]:
        """Leading system messages become one. Those that the template would drop join a user's."""
        count = next((at for at, each in enumerate(messages) if each.role != "system"), len(messages))
        if count > 1 and not self._shows_later_system:
            parts = [part for each in messages[:count] for part in ("\n\n", *each.parts)]
            messages = [Message("system", tuple(parts[1:])), *messages[count:]]
        if instruction is not None and count:
            messages = [messages[0]._replace(parts=(*messages[0].parts, f"\n\n{instruction}")), *messages[1:]]
        elif instruction is not None:
            messages = [Message("system", (instruction,)), *messages]
        kept: list[Message] = []
        last = next((each.role for each in reversed(messages) if each.role != "system"), "system")
        joins, shows_first = False, self._shows_system[last]
        for at, message in enumerate(messages):
            is_dropped = message.role == "system" and not (self._shows_later_system if at else shows_first)
            message = message._replace(role="user") if is_dropped else message
            is_result = message.parts[:1] == (_RESULT,)
            if kept and kept[-1].role == message.role == "user" and (joins or is_dropped or is_result):
                kept[-1] = kept[-1]._replace(parts=(*kept[-1].parts, "\n\n", *message.parts))
            else:
                kept.append(message)
            joins = is_dropped or is_result
        return kept

    def _as_json(self, message: Message) -> Json:
        parts = [{"type": "image"} if it is None else {"type": "text", "text": it} for it in _joined(message.parts)]
        as_parts, calls = self._takes_parts or None in message.parts, []
        for call in message.calls:
            function = {key: call[key] for key in ("name", "arguments")}
            if self._takes_arguments_as_text:
                function["arguments"] = json.dumps(call["arguments"], ensure_ascii=False)
            calls.append({"id": self._id(call["id"]), "type": "function", "function": function})
        others = {
            "name": message.name,
            "tool_calls": calls,
            "tool_call_id": message.call_id and self._id(message.call_id),
            "reasoning_content": message.reasoning,
            "thinking": message.reasoning if calls and not any(message.parts) else None,  # gpt-oss's name
        }
        content = (parts or [{"type": "text", "text": ""}]) if as_parts else "".join(each["text"] for each in parts)
        return {"role": message.role, "content": content} | {key: value for key, value in others.items() if value}

    def _id(self, given: str) -> str:
        """Mistral's templates take only nine letters or digits."""
        return hashlib.sha256(given.encode()).hexdigest()[:9] if self._has_short_ids else given

    def _apply_somehow(self, messages: list[Message], tools: list[Json], options: Mapping[str, object]) -> str:
        """Templates that rewrite a tool's schema lose its definitions, and some fail on other parts of it."""
        if not self._shows_definitions:
            tools = [_spelled_out(it) if _DEFINITIONS & it["function"]["parameters"].keys() else it for it in tools]
        for given in (messages, alternating := _alternating(messages)):
            with contextlib.suppress(RequestError):
                return self._apply(given, tools, options)
        return self._apply(alternating, list(map(_spelled_out, tools)), options)

    def _apply(self, messages: Iterable[Message], tools: list[Json] | None, options: Mapping[str, object]) -> str:
        given = list(map(self._as_json, messages))
        try:
            text: str = self.tokenizer.apply_chat_template(
                given, tools=tools or None, tokenize=False, **{"add_generation_prompt": True, **options}
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(f"the model's chat template cannot take these messages: {error}", "messages") from error
        return text


def _user(text: str) -> Message:
    return Message("user", (text,))


def _spelled_out(tool: Json) -> Json:
    """With its schema in its description, which every template copies."""
    function, schema = tool["function"], tool["function"]["parameters"]
    if schema.keys() <= {"type"}:
        return tool
    description = f"{function['description']} Its arguments fit this schema: {json.dumps(schema, ensure_ascii=False)}"
    return tool | {"function": function | {"description": description, "parameters": {"type": "object"}}}


def _joined(parts: Iterable[str | None]) -> list[str | None]:
    joined: list[str | None] = []
    for part in parts:
        follows_text = part is not None and joined and joined[-1] is not None
        joined.append(f"{joined.pop()}{part}" if follows_text else part)
    return joined


def _alternating(messages: list[Message]) -> list[Message]:
    """Some templates insist that the user begins and that turns alternate, apart from calls and their results."""
    kept: list[Message] = []
    last = "assistant"
    for message in messages:
        is_turn = message.role in ("user", "assistant") and not message.calls
        message = message._replace(parts=(_FILLER,)) if is_turn and set(message.parts) <= {""} else message
        if is_turn and kept and kept[-1].role == message.role and not kept[-1].calls:
            message = message._replace(parts=(*kept.pop().parts, "\n\n", *message.parts))
        elif is_turn and message.role == last:
            kept.append(Message("user" if last == "assistant" else "assistant", (_FILLER,)))
        kept.append(message)
        last = message.role if is_turn else last
    return kept
