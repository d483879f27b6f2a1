"""What a request may hold. transformers' server takes much more: files and URLs, templates, any `generate` argument."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import from_json

_MOST_STOPS, _LONGEST_STOP = 4, 64  # each is matched against the whole vocabulary before the first token


def _only(value: Any) -> Any:
    """For a field that we do not implement. Clients often send its default."""

    def check(given: Any) -> None:
        if given not in (value, None):
            raise ValueError(f"only {value!r} is supported")

    return Annotated[None, BeforeValidator(check)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _Loose(BaseModel):
    """Clients send an answer back as they got it, with fields that no template reads."""

    model_config = ConfigDict(extra="ignore", strict=True)


class Text(_Loose):
    type: Literal["text"]
    text: str


def _holds_json(text: str) -> str:
    from_json(text)
    return text


class Function(_Loose):
    name: str
    arguments: Annotated[str, AfterValidator(_holds_json)]


class ToolCall(_Loose):
    id: str
    type: Literal["function"] = "function"
    function: Function


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(_Loose):
    role: Annotated[
        Literal["system", "user", "assistant", "tool"],
        BeforeValidator(lambda it: "system" if it == "developer" else it),
    ]
    content: Annotated[list[Text] | None, BeforeValidator(_as_parts)] = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class Tool(_Strict):
    type: Literal["function"]
    function: dict[str, Any]


class StreamOptions(_Loose):
    include_usage: bool = False


Effort = Literal["low", "medium", "high"]


class TemplateOptions(_Strict):
    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None


Stops = Annotated[
    Annotated[list[Annotated[str, Field(min_length=1, max_length=_LONGEST_STOP)]], Field(max_length=_MOST_STOPS)]
    | None,
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop or None),
]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class Body(_Strict):
    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    frequency_penalty: float | None = Field(None, gt=-1, le=2)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = Field(None, max_length=1024)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Stops = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = Field(None, exclude=True)
    n: _only(1) = None  # type: ignore[valid-type]
    presence_penalty: _only(0) = None  # type: ignore[valid-type]
    logprobs: _only(False) = None  # type: ignore[valid-type]


class CompletionBody(Body):
    prompt: Annotated[str, BeforeValidator(lambda it: it[0] if isinstance(it, list) and len(it) == 1 else it)]
    best_of: _only(1) = None  # type: ignore[valid-type]
    echo: _only(False) = None  # type: ignore[valid-type]
    suffix: _only("") = None  # type: ignore[valid-type]


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: list[Tool] | None = None
    chat_template_kwargs: TemplateOptions | None = None
    reasoning_effort: Effort | None = None
    metadata: dict[str, str] | None = Field(None, exclude=True)
    tool_choice: Literal["auto", "none"] | None = None
    parallel_tool_calls: _only(True) = None  # type: ignore[valid-type]
    response_format: _only({"type": "text"}) = None  # type: ignore[valid-type]
    top_logprobs: _only(0) = None  # type: ignore[valid-type]
    store: _only(False) = None  # type: ignore[valid-type]
