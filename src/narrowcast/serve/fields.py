"""What the requests of all routes share. A field that is not named is refused, since it might change the answer."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError, from_json

from narrowcast.serve.errors import RequestError
from narrowcast.serve.markup import Json
from narrowcast.serve.model import Settings

MOST_CHOICES, MOST_LOGPROBS = 128, 20
_MOST_STOPS = 16  # OpenAI takes 4, but lm-eval sends up to 7
_LONGEST_STOP, _MOST_BIASES = 64, 1024
_FAULTS_NAMED = 3
_CODES = {
    "missing": "missing_required_parameter",
    "extra_forbidden": "unknown_parameter",
    "unsupported": "unsupported_parameter",
}


def only(*harmless: object) -> BeforeValidator:
    """For a field that we lack. Clients often send a value that asks for nothing."""

    def check(given: object) -> object:
        if given not in harmless:
            but = f", except as {harmless[0]!r}" if harmless else ""
            raise PydanticCustomError("unsupported", "this server does not support it{but}", {"but": but})
        return given

    return BeforeValidator(check)


def listed(is_one: Callable[[object], bool], wrap: Callable[[Any], object] = lambda one: one) -> BeforeValidator:
    """For a list that may be given as its only item."""
    return BeforeValidator(lambda given: [wrap(given)] if is_one(given) else given)


def is_text(given: object) -> bool:
    return isinstance(given, str)


def _as_json(text: str) -> str:
    from_json(text or "{}", allow_inf_nan=False)
    return text or "{}"


Arguments = Annotated[str, AfterValidator(_as_json)]
ToolName = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.-]{1,128}$")]
Unsupported = Annotated[object, only()]
_Stop = Annotated[str, Field(min_length=1, max_length=_LONGEST_STOP)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        return {key: each for key, each in given.items() if each is not None} if isinstance(given, dict) else given


class Loose(Strict):
    """Clients send an answer back as they got it, with fields that no template reads."""

    model_config = ConfigDict(extra="ignore")


class StreamOptions(Loose):
    include_usage: bool = False


class Body(Strict):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=_MOST_BIASES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Annotated[list[_Stop], Field(max_length=_MOST_STOPS), listed(is_text)] = []
    moderation: Unsupported = None
    # These cannot change the answer.
    user: str | None = None
    safety_identifier: str | None = None
    metadata: dict[str, str] | None = None
    store: bool = False
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: Json | None = None

    @classmethod
    def read(cls, content: bytes) -> Self:
        try:
            given = from_json(content.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=True)  # so that its field is named
        except ValueError as error:
            raise RequestError(f"Invalid JSON: {error}", code="invalid_json") from error
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            faults = error.errors(include_input=False, include_url=False)[:_FAULTS_NAMED]
            places = [".".join(map(str, each["loc"])) for each in faults]
            causes = (f"{place or 'the request'}: {each['msg']}" for place, each in zip(places, faults, strict=True))
            code = _CODES.get(
                faults[0]["type"], "invalid_type" if faults[0]["type"].endswith("_type") else "invalid_value"
            )
            raise RequestError("; ".join(causes), places[0] or None, code) from error

    def settings(self, most_new_tokens: int | None, n: int, logprobs: int | None) -> Settings:
        return Settings(
            most_new_tokens,
            self.temperature,
            self.top_p,
            self.top_k,
            self.min_p,
            self.repetition_penalty,
            self.frequency_penalty,
            self.presence_penalty,
            {int(token): bias for token, bias in self.logit_bias.items()},
            self.seed,
            self.stop,
            n,
            logprobs,
        )


def by_type(kinds: Mapping[str, type[Strict]], usual: str | None = None) -> BeforeValidator:
    """For a union. Unlike pydantic's own, its errors name only the request's fields."""

    def read(given: object) -> Strict:
        kind = given.get("type", usual) if isinstance(given, dict) else None
        if not isinstance(kind, str) or kind not in kinds:
            raise ValueError(f"it must be an object whose type is one of {', '.join(map(repr, kinds))}")
        return kinds[kind].model_validate(given)

    return BeforeValidator(read)
