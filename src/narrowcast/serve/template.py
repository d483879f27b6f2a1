"""From messages to a prompt's tokens, through the model's chat template.

A template leaves out what it does not know, so it is tried on made-up chats first. What it would drop is written
into the messages' text.
"""

import copy
import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from narrowcast.errors import CheckpointError
from narrowcast.serve.control_tokens import ControlTokens
from narrowcast.serve.errors import RequestError
from narrowcast.serve.markup import HERMES, Json, markup_of

_WORD = "zyzzyva"  # in a made-up chat, the part that is looked for
_TOOLS = (
    "You may call these functions:\n{}\n"
    'To call one, write <tool_call>{{"name": NAME, "arguments": ARGUMENTS}}</tool_call>.'
)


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
        self._takes_parts, self._has_short_ids = False, "[TOOL_CALLS]" in self._source
        self._takes_parts = not self._shows(_user(_WORD))
        try:
            self.generation_prompt = self._generation_prompt([_user("Hello")])
        except RequestError as error:
            raise CheckpointError(f"the model's chat template fails: {error.__cause__}") from error
        self._try_out()
        self.own_markup = markup_of(self._source)
        self.markup = self.own_markup or HERMES
        opening, closing = self.markup.reasoning
        marks = (self._source, self.generation_prompt, opening, closing, self.markup.opening, self.markup.closing)
        self.control = ControlTokens(self.tokenizer, "".join(marks))
        self._knows_reasoning = opening in self._source or closing in self._source or bool(self.markup.answer)
        self._knows_reasoning |= opening in tokenizer.get_added_vocab()

    def render(
        self, messages: list[Message], tools: list[Json], instruction: str | None, options: Mapping[str, object]
    ) -> Rendered:
        """`instruction` is ours, and goes where the system's do."""
        if tools and not self._shows_tools:
            listed = _TOOLS.format("\n".join(json.dumps(each["function"], ensure_ascii=False) for each in tools))
            tools, instruction = [], listed if instruction is None else f"{listed}\n\n{instruction}"
        messages = self._with_system([each for given in messages for each in self._rewritten(given)], instruction)
        text = self._apply(
            self.control.defused(list(map(self._as_json, messages))), self.control.defused(tools), options
        )
        opening, closing = self.markup.reasoning
        is_reasoning = text.rstrip().endswith(opening) and opening in self._source
        if is_reasoning and options.get("enable_thinking") is False:
            text, is_reasoning = f"{text}{closing}\n\n", False
        is_over = text.rstrip().endswith(closing) and not self.markup.answer  # gpt-oss's also ends every prompt
        may_reason = self._knows_reasoning and not is_over and options.get("enable_thinking") is not False
        return Rendered(text, is_reasoning, may_reason)

    def encode(self, text: str) -> list[int]:
        tokens = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return [token for token in tokens if token != self.control.break_token]

    def _try_out(self) -> None:
        user, answer, word = _user("Hello"), Message("assistant", ("Hello",)), Message("system", (_WORD,))
        schema = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}}
        tool = {"type": "function", "function": {"name": _WORD, "description": "A tool", "parameters": schema}}
        call: Json = {"id": "123456789", "name": "weather", "arguments": {"city": "Oslo"}}
        calling, result = Message("assistant", (), calls=(call,)), Message("tool", ("Rain",), "weather", (), call["id"])
        named = calling._replace(calls=(call | {"name": _WORD},))
        self._shows_tools = self._shows(user, tools=[tool])
        self._shows_calls = self._shows(user, named, result)
        self._shows_results = self._shows(user, calling, result._replace(parts=(_WORD,)))
        self._shows_text_beside_calls = self._shows(user, calling._replace(parts=(_WORD,)), result)
        self._shows_several_calls = self._shows(user, calling._replace(calls=(call, *named.calls)), result, result)
        self._takes_two_answers = self._shows(user, answer, named, result, answer, user)
        self._shows_names = {
            "system": self._shows(Message("system", ("Hello",), _WORD), user),
            "user": self._shows(user._replace(name=_WORD)),
            "assistant": self._shows(user, answer._replace(name=_WORD), user),
        }
        self._shows_system = self._shows(word, user)
        self._shows_later_system = self._shows(user, answer, word, user)

    def _shows(self, *messages: Message, tools: list[Json] | None = None) -> bool:
        try:
            return _WORD in self._apply(list(map(self._as_json, messages)), tools, {})
        except RequestError:
            return False

    def _generation_prompt(self, messages: list[Message]) -> str:
        given = list(map(self._as_json, messages))
        whole, start = (self._apply(given, None, {"add_generation_prompt": each}) for each in (True, False))
        return whole.removeprefix(start) if whole.startswith(start) else ""

    def _rewritten(self, message: Message) -> list[Message]:
        """As messages of which the template shows everything."""
        opening, closing = self.markup.reasoning
        first = message.parts[0] if message.parts and message.role == "assistant" else None
        if first and first.lstrip().startswith(opening) and closing in first:  # as other servers answer
            reasoning, _, text = first.lstrip().removeprefix(opening).partition(closing)
            message = message._replace(parts=(text.lstrip(), *message.parts[1:]), reasoning=reasoning.strip())
        if message.name and not self._shows_names.get(message.role, True):
            message = message.after(f"{message.name}:", " ")._replace(name=None)
        if message.role == "tool" and not self._shows_results and message.call_id is not None:
            return [Message("user", ("<tool_response>\n", *message.parts, "\n</tool_response>"))]
        has_text = any(message.parts)
        is_whole = (self._shows_text_beside_calls or not has_text) and (
            self._shows_several_calls or len(message.calls) == 1
        )
        if not message.calls or (self._shows_calls and is_whole):
            return [message]
        if self._shows_calls and self._takes_two_answers:
            calls = [Message("assistant", (), calls=(call,)) for call in message.calls]
            return [message._replace(calls=())] * has_text + calls
        if self._shows_calls:
            what = "several tool calls" if len(message.calls) > 1 and not has_text else "both text and tool calls"
            raise RequestError(f"the model's chat template cannot show a message with {what}", "messages")
        before, after = HERMES.body
        written = [
            f"<tool_call>{before.replace('NAME', call['name'])}"
            f"{json.dumps(call['arguments'], ensure_ascii=False)}{after}</tool_call>"
            for call in message.calls
        ]
        return [message._replace(parts=(*message.parts, "\n" * has_text + "\n".join(written)), calls=())]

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
        joins = False
        for at, message in enumerate(messages):
            is_dropped = message.role == "system" and not (self._shows_later_system if at else self._shows_system)
            message = message._replace(role="user") if is_dropped else message
            is_result = message.parts[:1] == ("<tool_response>\n",)
            if kept and kept[-1].role == message.role == "user" and (joins or is_dropped or is_result):
                kept[-1] = kept[-1]._replace(parts=(*kept[-1].parts, "\n\n", *message.parts))
            else:
                kept.append(message)
            joins = is_dropped or is_result
        return kept

    def _as_json(self, message: Message) -> Json:
        parts: list[Json] = []
        for part in message.parts:  # joined, so that no control token can be sent in halves
            if part is not None and parts and "text" in parts[-1]:
                parts[-1]["text"] += part
            else:
                parts.append({"type": "image"} if part is None else {"type": "text", "text": part})
        as_parts = self._takes_parts or None in message.parts
        calls = [
            {
                "id": self._id(call["id"]),
                "type": "function",
                "function": {key: call[key] for key in ("name", "arguments")},
            }
            for call in message.calls
        ]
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

    def _apply(self, messages: list[Json], tools: list[Json] | None, options: Mapping[str, object]) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, tools=tools or None, tokenize=False, **{"add_generation_prompt": True, **options}
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(f"the model's chat template cannot take these messages: {error}", "messages") from error
        return text


def _user(text: str) -> Message:
    return Message("user", (text,))
