"""POST /v1/responses, without state: each request brings its whole conversation."""

import itertools
import json
import secrets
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
from narrowcast.serve.reply import Reply, Target
from narrowcast.serve.template import Effort


class ImagePart(Loose):
    image_url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


_PARTS = {"input_text": TextPart, "output_text": TextPart, "refusal": RefusalPart, "input_image": ImagePart}
Parts = Annotated[
    list[Annotated[TextPart | RefusalPart | ImagePart, by_type(_PARTS)]],
    listed(is_text, lambda text: {"type": "input_text", "text": text}),
]


class Message(Loose):
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class Call(Loose):
    call_id: str
    name: str
    arguments: Arguments


class Result(Loose):
    call_id: str
    content: Parts = Field(alias="output")


class Thought(Loose):
    content: list[TextPart] = Field([])


_ITEMS = {"message": Message, "function_call": Call, "function_call_output": Result, "reasoning": Thought}
Item = Annotated[Message | Call | Result | Thought, by_type(_ITEMS, "message")]


class Tool(Function):
    type: Literal["function"]


class Choice(Strict):
    type: Literal["allowed_tools"] | None = None
    mode: Literal["none", "auto", "required"]
    tools: list[Tool] | None = None


class SchemaFormat(JsonSchema):
    type: Literal["json_schema"]


class TextOptions(Strict):
    format: Annotated[
        PlainFormat | SchemaFormat,
        by_type({"text": PlainFormat, "json_object": PlainFormat, "json_schema": SchemaFormat}),
    ] = PlainFormat(type="text")
    verbosity: Annotated[object, only("medium")] = None


class Reasoning(Strict):
    effort: Effort | None = None
    summary: str | None = None  # the reasoning itself is always given
    generate_summary: str | None = None
    context: Annotated[object, only("auto")] = None
    mode: Annotated[object, only("standard")] = None


class ResponseBody(Body):
    input: Annotated[list[Item], Field(fail_fast=True), listed(is_text, lambda it: {"role": "user", "content": it})] = (
        Field([])
    )
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    include: list[str] = Field([])
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    tools: list[Tool] = Field([], max_length=MOST_TOOLS)
    tool_choice: Annotated[
        Choice | Tool,
        by_type({"function": Tool, "allowed_tools": Choice}, "allowed_tools"),
        BeforeValidator(lambda given: {"mode": given} if is_text(given) else given),
    ] = Choice(mode="auto")
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    max_tool_calls: int | None = None  # of built-in tools, and we have none
    storage_routing: Json | None = None  # nothing is stored
    access_programs: Json | None = None
    background_options: Json | None = None
    image: Annotated[object, only({"context_compression": "auto"}, {"context_compression": "disabled"}, {})] = None
    truncation: Annotated[object, only("disabled")] = None
    background: Annotated[object, only(False)] = None
    context_management: Annotated[object, only([])] = None
    previous_response_id: Unsupported = None
    conversation: Unsupported = None
    prompt: Unsupported = None

    def as_conversation(self) -> Conversation:
        parts = [part for item in self.input if isinstance(item, Message | Result) for part in item.content]
        if isinstance(given := self.tool_choice, Tool):
            choice = ToolChoice("required", [given.name], is_one_call=True)
        else:
            choice = ToolChoice(given.mode, None if given.tools is None else [each.name for each in given.tools])
        return Conversation(
            self._messages(),
            [ImageUrl(each.image_url, each.detail == "low") for each in parts if isinstance(each, ImagePart)],
            [*self.tools],
            choice,
            self.parallel_tool_calls,
            self.text.format,
            self.reasoning.effort,
            self.chat_template_kwargs,
        )

    def _messages(self) -> list[template.Message]:
        """An answer's reasoning, text and calls are items of their own here, and one message for a template."""
        messages = [template.Message("system", (self.instructions,))] if self.instructions else []
        for item in self.input:
            last = messages[-1] if messages and messages[-1].role == "assistant" else None
            if isinstance(item, Thought):
                if thought := "".join(part.text for part in item.content):
                    messages.append(template.Message("assistant", (), reasoning=thought))
            elif isinstance(item, Call):
                last = messages.pop() if last else template.Message("assistant", ())
                call = {"id": item.call_id, "name": item.name, "arguments": json.loads(item.arguments)}
                messages.append(last._replace(calls=(*last.calls, call)))
            else:
                parts = tuple(None if isinstance(part, ImagePart) else part.text for part in item.content)
                if isinstance(item, Result):
                    messages.append(template.Message("tool", parts, call_id=item.call_id))
                elif item.role == "assistant" and last and (last.calls or not last.parts):
                    messages[-1] = last._replace(parts=last.parts + parts)
                else:
                    messages.append(template.Message("system" if item.role == "developer" else item.role, parts))
        if not messages:
            raise RequestError("the request has no input", "input", "missing_required_parameter")
        return messages


# By kind of piece: its item's prefix for ids, and the stem of its events.
_KINDS = {
    "reasoning": ("rs_", "response.reasoning_text"),
    "content": ("msg_", "response.output_text"),
    "call": ("fc_", "response.function_call_arguments"),
}
_RENAMED = {"messages": "input", "response_format": "text.format"}


class Response(Reply):
    """Each call is an output item, and so is each run of reasoning or of text."""

    names_events = True

    def __init__(self, target: Target, body: ResponseBody) -> None:
        has_logprobs = "message.output_text.logprobs" in body.include or body.top_logprobs > 0
        settings = body.settings(body.max_output_tokens, 1, body.top_logprobs if has_logprobs else None)
        try:
            answers = answers_to(body.as_conversation(), target, settings)
        except RequestError as error:
            error.param = _RENAMED.get(error.param or "", error.param)
            raise
        super().__init__("resp_", target, body, answers, 1)
        self._body, self._numbers, self._stem = body, itertools.count(), secrets.token_hex(12)
        self._done: list[Json] = []
        self._open: list[Piece] = []

    def opening(self) -> list[Json]:
        response = self._response("in_progress")
        return [self._event(f"response.{name}", response=response) for name in ("created", "in_progress")]

    def events(self, index: int, pieces: list[Piece]) -> list[Json]:
        events = []
        for piece in pieces:
            if self._open and (piece.kind != self._open[0].kind or piece.kind == "call"):
                events += self._close("completed")
            events += self._extend(piece)
        return events

    def closing(self) -> list[Json]:
        status = "incomplete" if self.answers[0].finish_reason == "length" else "completed"
        events = [] if self._open or self._done else self._extend(Piece("content", ""))
        events += self._close("completed" if self._open[0].kind == "call" else status)
        return [*events, self._event(f"response.{status}", response=self._response(status))]

    def failure(self, error: RequestError) -> list[Json]:
        response = self._response("failed") | {"error": {"code": "server_error", "message": str(error)}}
        return [
            self._event("error", code=error.code, message=str(error), param=error.param),
            self._event("response.failed", response=response),
        ]

    def whole(self) -> Json:
        self.events(0, self.answers[0].pieces)
        response: Json = self.closing()[-1]["response"]
        return response

    def _extend(self, piece: Piece) -> list[Json]:
        events, empty = [], [piece._replace(text="", scored=())]
        self._open.append(piece)
        if len(self._open) == 1:
            item: Json = self._item(empty, "in_progress") | ({} if piece.kind == "call" else {"content": []})
            events.append(self._event("response.output_item.added", output_index=len(self._done), item=item))
            if piece.kind != "call":
                events.append(self._within("response.content_part.added", part=_part(empty)))
        logprobs = {"logprobs": _part([piece])["logprobs"]} if piece.kind == "content" else {}
        return [*events, self._within(f"{_KINDS[piece.kind][1]}.delta", delta=piece.text, **logprobs)]

    def _close(self, status: str) -> list[Json]:
        first, item = self._open[0], self._item(self._open, status)
        done = f"{_KINDS[first.kind][1]}.done"
        if first.kind == "call":
            events = [self._within(done, name=first.name, arguments=first.text)]
        else:
            part = item["content"][0]
            fields = {name: part[name] for name in ("text", "logprobs") if name in part}
            events = [self._within(done, **fields), self._within("response.content_part.done", part=part)]
        events.append(self._event("response.output_item.done", output_index=len(self._done), item=item))
        self._done.append(item)
        self._open = []
        return events

    def _item(self, pieces: list[Piece], status: str) -> Json:
        first, head = pieces[0], {"id": self._item_id(), "status": status}
        if first.kind == "call":
            return head | {"type": "function_call", "call_id": first.id, "name": first.name, "arguments": first.text}
        if first.kind == "reasoning":
            return head | {"type": "reasoning", "summary": [], "content": [_part(pieces)]}
        return head | {"type": "message", "role": "assistant", "content": [_part(pieces)]}

    def _item_id(self) -> str:
        return f"{_KINDS[self._open[0].kind][0]}{self._stem}{len(self._done)}"

    def _within(self, kind: str, **fields: object) -> Json:
        place = {} if self._open[0].kind == "call" else {"content_index": 0}
        return self._event(kind, item_id=self._item_id(), output_index=len(self._done), **place, **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str) -> Json:
        body, usage, rule = self._body, self.usage, self.answers[0].job.rule
        given = body.model_dump(by_alias=True, exclude_none=True, include={"tools", "tool_choice", "text"})
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.answer,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.answer,
        }
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.name,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": self._done.copy(),
            "usage": None if status == "in_progress" else counts,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls,
            "previous_response_id": None,
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "service_tier": "default",
            "store": False,
            "temperature": rule.temperature,
            "top_logprobs": body.top_logprobs,
            "top_p": rule.top_p if body.top_p is None else body.top_p,
            "text": given["text"],
            "tools": given["tools"],
            "tool_choice": _choice_as_given(given["tool_choice"]),
            "truncation": "disabled",
        }


def _choice_as_given(choice: Json) -> object:
    if choice.get("type") == "function":
        return {"type": "function", "name": choice["name"]}
    return choice | {"type": "allowed_tools"} if "tools" in choice else choice["mode"]


def _part(pieces: list[Piece]) -> Json:
    text = "".join(piece.text for piece in pieces)
    if pieces[0].kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    logprobs = [logprob_of(each) for piece in pieces for each in piece.scored]
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
