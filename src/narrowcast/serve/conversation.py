"""What chat completions and responses share: messages, tools and a format, and the answers that they ask for."""

import functools
import json
from typing import Literal, NamedTuple

from pydantic import AliasChoices, Field

from narrowcast.serve.answer import Answer, Scored
from narrowcast.serve.errors import RequestError
from narrowcast.serve.fields import Loose, Strict, ToolName
from narrowcast.serve.images import ImageUrl
from narrowcast.serve.markup import Json
from narrowcast.serve.model import Settings
from narrowcast.serve.reply import Target
from narrowcast.serve.template import Effort, Message, Template
from narrowcast.serve.vocabulary import name_of

MOST_TOOLS = 128
_NO_PARAMETERS: Json = {"type": "object", "properties": {}, "additionalProperties": False}


class TextPart(Loose):
    text: str


class RefusalPart(Loose):
    text: str = Field(alias="refusal")


class TemplateOptions(Strict):
    enable_thinking: bool | None = Field(default=None, validation_alias=AliasChoices("enable_thinking", "thinking"))
    reasoning_effort: Effort | None = None


class Function(Loose):
    name: ToolName
    description: str | None = None
    parameters: Json = _NO_PARAMETERS
    strict: bool = False


class JsonSchema(Loose):
    name: str | None = None
    description: str | None = None
    definition: Json = Field({}, alias="schema")


class PlainFormat(Strict):
    type: Literal["text", "json_object"]


class ToolChoice(NamedTuple):
    mode: Literal["none", "auto", "required"] = "auto"
    names: list[str] | None = None  # of the tools that may be called, if not all
    is_one_call: bool = False


class Conversation(NamedTuple):
    messages: list[Message]
    images: list[ImageUrl]
    tools: list[Function]
    choice: ToolChoice
    is_parallel: bool
    format: JsonSchema | PlainFormat | None
    effort: Effort | None
    options: TemplateOptions


def answers_to(conversation: Conversation, target: Target, settings: Settings) -> list[Answer]:
    model, choice = target.model, conversation.choice
    offered = [] if choice.mode == "none" else conversation.tools
    allowed, (schema, instruction) = _allowed(offered, choice), _format(conversation.format)
    prompt = model.chat_prompt(
        _with_tools_named(conversation.messages),
        conversation.images,
        list(map(_described, offered)),
        instruction,
        _options(conversation),
    )
    must_call, is_parallel = choice.mode == "required", conversation.is_parallel and not choice.is_one_call
    constrain = None
    if must_call or schema is not None or any(each.strict for each in allowed):
        assert isinstance(model.template, Template) and prompt.rendered is not None
        enforced = {each.name: each.parameters if must_call or each.strict else {} for each in allowed}
        markup, lenient = model.template.markup, {each.name for each in allowed if not each.strict}
        constrain = functools.partial(
            target.grammars.constraint, markup, prompt.rendered, schema, enforced, must_call, is_parallel, lenient
        )
    tools = {each.name: each.parameters for each in allowed}
    return model.answers(prompt, settings._replace(adapter=target.adapter), tools, not is_parallel, constrain)


def logprob_of(scored: Scored) -> Json:
    likeliest = [_logprob(token, logprob) for token, logprob in scored.likeliest]
    return _logprob(scored.token, scored.logprob) | {"top_logprobs": likeliest}


def _logprob(token: bytes, logprob: float | None) -> Json:
    return {"token": name_of(token), "logprob": logprob, "bytes": list(token)}


def _allowed(tools: list[Function], choice: ToolChoice) -> list[Function]:
    by_name = {each.name: each for each in tools}
    if len(by_name) < len(tools):
        raise RequestError("two tools have the same name", "tools")
    for name in choice.names or ():
        if name not in by_name:
            raise RequestError(f"tool_choice names {name!r}, which is not among the tools", "tool_choice")
    allowed = [each for each in tools if choice.names is None or each.name in choice.names]
    if choice.mode == "required" and not allowed:
        raise RequestError("tool_choice requires a call, but there is no tool to call", "tool_choice")
    for each in allowed:
        if each.parameters.get("type", "object") != "object":
            raise RequestError(f"the parameters of {each.name} must be a schema of type 'object'", "tools")
    return allowed


def _described(tool: Function) -> Json:
    """Templates take all three fields for granted."""
    fields = {"name": tool.name, "description": tool.description or "", "parameters": tool.parameters}
    return {"type": "function", "function": fields}


def _format(format: JsonSchema | PlainFormat | None) -> tuple[Json | None, str | None]:
    """The schema to enforce. If it has descriptions, which no grammar can convey, also an instruction with it."""
    if not isinstance(format, JsonSchema):
        return {"type": "object"} if format is not None and format.type == "json_object" else None, None
    text = json.dumps(format.definition, ensure_ascii=False)
    if not format.description and '"description": "' not in text:
        return format.definition, None
    return format.definition, f"{format.description or ''}\nAnswer in JSON that fits this schema: {text}".lstrip()


def _options(conversation: Conversation) -> Json:
    """Some templates take an effort, and others only a switch."""
    effort, thinks = conversation.effort or conversation.options.reasoning_effort, conversation.options.enable_thinking
    options = {"reasoning_effort": effort, "enable_thinking": effort and effort != "none" if thinks is None else thinks}
    return {name: value for name, value in options.items() if value is not None}


def _with_tools_named(messages: list[Message]) -> list[Message]:
    """Some templates say which tool a result is from."""
    names = {call["id"]: call["name"] for message in messages for call in message.calls}
    return [each._replace(name=names[each.call_id]) if each.call_id in names else each for each in messages]
