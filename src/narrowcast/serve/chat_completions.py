"""POST /v1/chat/completions"""

import json
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from narrowcast.serve import template
from narrowcast.serve.answer import Piece
from narrowcast.serve.conversation import (
    MOST_TOOLS,
    Conversation,
    Function,
    JsonSchema,
    PlainFormat,
    RefusalPart,
    TemplateOptions,
    TextPart,
    ToolChoice,
    answers_to,
    logprob_of,
)
from narrowcast.serve.errors import RequestError
from narrowcast.serve.fields import (
    MOST_CHOICES,
    MOST_LOGPROBS,
    Arguments,
    Body,
    Loose,
    Strict,
    Unsupported,
    by_type,
    is_text,
    listed,
    only,
)
from narrowcast.serve.images import ImageUrl
from narrowcast.serve.markup import Json
from narrowcast.serve.reply import ChoicesReply, Target
from narrowcast.serve.template import Effort


class Url(Loose):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class ImagePart(Loose):
    image_url: Annotated[Url, BeforeValidator(lambda given: {"url": given} if is_text(given) else given)]


Part = Annotated[
    TextPart | RefusalPart | ImagePart, by_type({"text": TextPart, "refusal": RefusalPart, "image_url": ImagePart})
]


class Called(Loose):
    name: str
    arguments: Arguments


class ToolCall(Loose):
    id: str
    type: Literal["function"] = "function"
    function: Called


class Message(Loose):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Part], listed(is_text, lambda text: {"type": "text", "text": text})] = Field([])
    name: str | None = None
    refusal: str | None = None
    tool_calls: list[ToolCall] = Field([])
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    audio: Unsupported = None
    function_call: Unsupported = None

    def for_template(self) -> template.Message:
        parts = [None if isinstance(part, ImagePart) else part.text for part in self.content]
        calls = (
            {"id": each.id, "name": each.function.name, "arguments": json.loads(each.function.arguments)}
            for each in self.tool_calls
        )
        role = "system" if self.role == "developer" else self.role
        parts += [self.refusal] if self.refusal else []
        return template.Message(role, tuple(parts), self.name, tuple(calls), self.tool_call_id, self.reasoning_content)


class Tool(Loose):
    type: Literal["function"]
    function: Function


class Mode(Strict):
    mode: Literal["none", "auto", "required"]


class Allowed(Strict):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class AllowedTools(Loose):
    allowed_tools: Allowed


class SchemaFormat(Strict):
    type: Literal["json_schema"]
    json_schema: JsonSchema


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    tools: list[Tool] = Field([], max_length=MOST_TOOLS)
    tool_choice: Annotated[
        Mode | Tool | AllowedTools,
        by_type({"mode": Mode, "function": Tool, "allowed_tools": AllowedTools}, "mode"),
        BeforeValidator(lambda given: {"mode": given} if is_text(given) else given),
    ] = Mode(mode="auto")
    parallel_tool_calls: bool = True
    response_format: Annotated[
        PlainFormat | SchemaFormat | None,
        by_type({"text": PlainFormat, "json_object": PlainFormat, "json_schema": SchemaFormat}),
    ] = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    prediction: Json | None = None  # it only promises speed
    modalities: Annotated[object, only(["text"])] = None
    verbosity: Annotated[object, only("medium")] = None
    audio: Unsupported = None
    functions: Annotated[object, only([])] = None
    function_call: Annotated[object, only("none")] = None
    web_search_options: Unsupported = None

    def conversation(self) -> Conversation:
        urls = [part.image_url for each in self.messages for part in each.content if isinstance(part, ImagePart)]
        format = self.response_format
        return Conversation(
            [each.for_template() for each in self.messages],
            [ImageUrl(each.url, each.detail == "low") for each in urls],
            [each.function for each in self.tools],
            self._choice(),
            self.parallel_tool_calls,
            format.json_schema if isinstance(format, SchemaFormat) else format,
            self.reasoning_effort,
            self.chat_template_kwargs,
        )

    def _choice(self) -> ToolChoice:
        if isinstance(choice := self.tool_choice, Mode):
            return ToolChoice(choice.mode)
        if isinstance(choice, Tool):
            return ToolChoice("required", [choice.function.name], is_one_call=True)
        return ToolChoice(choice.allowed_tools.mode, [each.function.name for each in choice.allowed_tools.tools])


class ChatCompletion(ChoicesReply):
    def __init__(self, target: Target, body: ChatBody) -> None:
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        most = body.max_completion_tokens or body.max_tokens
        settings = body.settings(most, body.n, body.top_logprobs if body.logprobs else None)
        answers = answers_to(body.conversation(), target, settings)
        super().__init__("chatcmpl-", ("chat.completion", "chat.completion.chunk"), target, body, answers, body.n)
        self._has_logprobs, self._calls_sent = body.logprobs, [0] * body.n

    def opening(self) -> list[Json]:
        return [self.chunk(index, delta={"role": "assistant", "content": ""}) for index in range(len(self.answers))]

    def events(self, index: int, pieces: list[Piece]) -> list[Json]:
        chunks, reason = [self._chunk_of(index, piece) for piece in pieces], self.answers[index].finish_reason
        return chunks if reason is None else [*chunks, self.chunk(index, reason, delta={})]

    def choice(self, index: int) -> Json:
        answer = self.answers[index]
        calls, content = [_call(piece) for piece in answer.pieces if piece.kind == "call"], answer.joined("content")
        others = {"reasoning_content": answer.joined("reasoning"), "tool_calls": calls}
        message: Json = {"role": "assistant", "content": content or (None if calls else ""), "refusal": None}
        message |= {name: value for name, value in others.items() if value}
        return {"message": message, "logprobs": self._logprobs(answer.pieces)}

    def _chunk_of(self, index: int, piece: Piece) -> Json:
        if piece.kind == "content":
            return self.chunk(index, None, self._logprobs([piece]), delta={"content": piece.text})
        if piece.kind == "reasoning":
            return self.chunk(index, delta={"reasoning_content": piece.text})
        self._calls_sent[index] += 1
        return self.chunk(index, delta={"tool_calls": [{"index": self._calls_sent[index] - 1, **_call(piece)}]})

    def _logprobs(self, pieces: list[Piece]) -> Json | None:
        if not self._has_logprobs:
            return None
        return {"content": [logprob_of(each) for piece in pieces for each in piece.scored], "refusal": None}


def _call(piece: Piece) -> Json:
    return {"id": piece.id, "type": "function", "function": {"name": piece.name, "arguments": piece.text}}
