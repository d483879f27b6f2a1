"""The routes. Each checks its request, and leaves the rest to transformers' handler."""

import asyncio
import contextlib
import json
import uuid
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.utils import BaseHandler, CancelOnDisconnect

from narrowcast.integrations.transformers.serving.bodies import Body, ChatBody, CompletionBody
from narrowcast.integrations.transformers.serving.engine import Engine
from narrowcast.integrations.transformers.serving.stops import before_stop

MOST_REQUESTS = 256
_BYTES_A_TOKEN, _LEAST_BODY_LIMIT, _MOST_BODY_LIMIT = 16, 1 << 20, 16 << 20
_FAULTS_NAMED, _LONGEST_MESSAGE = 3, 1000


class _Handler(BaseHandler):
    def _build_generation_kwargs(self, body: dict[str, Any], model_generation_config: Any) -> dict[str, Any]:
        settings: dict[str, Any] = super()._build_generation_kwargs(body, model_generation_config)
        # transformers would ignore a completion's bias, and the temperature if the model's own setting is greedy.
        settings["sequence_bias"] = {(int(token),): bias for token, bias in body.get("logit_bias", {}).items()}
        return settings | ({"do_sample": True} if body.get("temperature") else {})

    def _check_prompt_length(self, engine: Any, inputs: Any) -> None:
        if engine.context is not None and (length := inputs["input_ids"].shape[1]) >= engine.context:
            raise ValueError(f"the prompt has {length} tokens, but the model's context holds {engine.context}")


class _Chat(_Handler, ChatCompletionHandler):
    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        """transformers would ignore both of these fields."""
        if body.pop("tool_choice", None) == "none":
            body.pop("tools", None)
        if effort := body.pop("reasoning_effort", None):
            body.setdefault("chat_template_kwargs", {})["reasoning_effort"] = effort
        return await super().handle_request(body, request_id)

    def get_processor_inputs_from_messages(self, messages: Any, modality: Any) -> Any:  # type: ignore[override]
        """transformers would drop what the assistant wrote beside its tool calls."""
        convert = super().get_processor_inputs_from_messages
        texts = convert([each | {"tool_calls": None} for each in messages], modality)
        return [whole | text for whole, text in zip(convert(messages, modality), texts, strict=True)]

    def render_messages(self, *args: Any) -> Any:
        try:
            return super().render_messages(*args)
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(f"the model's chat template cannot take these messages: {error}") from error


class _Completion(_Handler, CompletionHandler):
    pass


def build_app(engine: Engine) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(CancelOnDisconnect)
    app.add_exception_handler(HTTPException, lambda _, error: _error(error.status_code, error.detail))
    app.add_exception_handler(ValidationError, lambda _, error: _error(400, _faults(error)))
    app.add_exception_handler(ValueError, lambda _, error: _error(400, str(error)))
    app.add_exception_handler(RuntimeError, lambda _, error: _error(500, str(error)))
    chat, completion = (kind(engine, engine.generation_state) for kind in (_Chat, _Completion))  # type: ignore[arg-type]
    listed = {"id": engine.model_id, "object": "model", "created": 0, "owned_by": "narrowcast"}

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await _answer(engine, chat, await _body(engine, request, ChatBody), "chatcmpl")

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await _answer(engine, completion, await _body(engine, request, CompletionBody), "cmpl")

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [listed]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        _check_name(engine, name)
        return JSONResponse(listed)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok", "requests": len(engine.runner.unfinished_request_ids)})

    return app


async def _body(engine: Engine, request: Request, kind: type[Body]) -> dict[str, Any]:
    # A web page can post to a local server without asking first, but not with this type.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "the request's Content-Type must be application/json")
    limit = min(max(_BYTES_A_TOKEN * (engine.context or 0), _LEAST_BODY_LIMIT), _MOST_BODY_LIMIT)
    too_large = f"the request is larger than {limit} bytes"
    if int(request.headers.get("content-length", 0)) > limit:
        raise HTTPException(413, too_large)
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > limit:
            raise HTTPException(413, too_large)
    body = kind.model_validate_json(content.decode("utf-8-sig"))
    _check_name(engine, body.model)
    return body.model_dump(exclude_none=True)


def _check_name(engine: Engine, name: str | None) -> None:
    if name not in (None, engine.model_id):
        raise HTTPException(404, f"this server has only the model {engine.model_id!r}, not {name!r}")


async def _answer(engine: Engine, handler: Any, body: dict[str, Any], prefix: str) -> Response:
    if len(engine.admitted) >= MOST_REQUESTS:
        raise HTTPException(429, f"{MOST_REQUESTS} requests are running or waiting already")
    task: Any = asyncio.current_task()  # it lasts until the answer is sent, or the client has gone
    engine.admitted.add(task)
    task.add_done_callback(engine.admitted.discard)
    response: Any = await handler.handle_request(body, f"{prefix}-{uuid.uuid4().hex}")
    if body.get("stream"):
        response.body_iterator = _with_end_mark(response.body_iterator)
    elif "stop" in body:
        answer = json.loads(response.body)
        (choice,) = answer["choices"]
        holder, key = (choice["message"], "content") if "message" in choice else (choice, "text")
        holder[key] = before_stop(holder.get(key, ""), body["stop"])
        response = JSONResponse(answer)
    return response  # type: ignore[no-any-return]


async def _with_end_mark(events: Any) -> AsyncIterator[str]:
    async with contextlib.aclosing(events):
        async for event in events:
            yield event
    yield "data: [DONE]\n\n"


def _faults(error: Any) -> str:
    faults = error.errors(include_input=False)[:_FAULTS_NAMED]
    return "; ".join(f"{'.'.join(map(str, each['loc'])) or 'the request'}: {each['msg']}" for each in faults)


def _error(status: int, message: str) -> Response:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return JSONResponse({"error": {"message": message[:_LONGEST_MESSAGE], "type": kind}}, status)
