"""The routes, and a request's way from its bytes to its last event."""

import asyncio
import contextlib
import gc
import logging
import socket
import sys
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import uvicorn
from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from narrowcast.serve import chat_completions, completions, responses
from narrowcast.serve.access import Access, Guard, error_response
from narrowcast.serve.answer import Piece
from narrowcast.serve.errors import RequestError
from narrowcast.serve.fields import Body
from narrowcast.serve.grammar import Grammars
from narrowcast.serve.markup import Json
from narrowcast.serve.metrics import Metrics
from narrowcast.serve.model import ServedModel
from narrowcast.serve.reply import Reply, Target
from narrowcast.serve.worker import Job, Update

MOST_REQUESTS = 256
_BYTES_A_TOKEN, _LEAST_BODY_LIMIT, _MOST_BODY_LIMIT = 16, 1 << 20, 16 << 20
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_STREAM_HEADERS += [(b"x-accel-buffering", b"no")]  # or nginx would hold the events back
_HUNG_UP = 499


class Route(NamedTuple):
    path: str
    body: type[Body]
    reply: Callable[[Target, Any], Reply]


_ROUTES = (
    Route("/v1/chat/completions", chat_completions.ChatBody, chat_completions.ChatCompletion),
    Route("/v1/completions", completions.CompletionBody, completions.Completion),
    Route("/v1/responses", responses.ResponseBody, responses.Response),
)


class Server:
    """`names` has the adapter for each name that a request may give as its model. The first is the default."""

    def __init__(self, model: ServedModel, names: Mapping[str, str | None], access: Access) -> None:
        grammars = Grammars(model.tokenizer, model.size, model.chat_end_tokens)
        self._targets = {name: Target(name, model, adapter, grammars) for name, adapter in names.items()}
        self._worker, self._created, self._open = model.worker, int(time.time()), 0
        limit = min(max(_BYTES_A_TOKEN * model.context, _LEAST_BODY_LIMIT), _MOST_BODY_LIMIT)
        self._body_limit = limit if isinstance(model.vision, str) else _MOST_BODY_LIMIT
        self._metrics = Metrics(model.worker, lambda: self._open)
        self._inboxes: dict[Job, asyncio.Queue[Update]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        config = uvicorn.Config(self._app(access), log_level="warning", lifespan="off", ws="none", access_log=False)
        self._http = uvicorn.Server(config)

    def run(self, listener: socket.socket) -> None:
        """Generates on this thread, which should be the one that loaded the model: another would start a second team
        of OpenMP threads, and once there are more of those than cores, they sleep between matmuls."""
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sys.setswitchinterval(0.0005)  # a GPU stands idle while the engine waits for another thread's Python
        http = threading.Thread(target=self._http.run, args=([listener],), daemon=True)
        gc.freeze()  # or a full collection would now and then hold every answer up for half a second
        http.start()
        try:
            while http.is_alive():
                if (updates := self._worker.step()) and self._loop is not None:
                    with contextlib.suppress(RuntimeError):  # the loop has just closed
                        self._loop.call_soon_threadsafe(self._deliver, updates)
        finally:
            gc.unfreeze()

    def stop(self) -> None:
        """No more connections are taken, and `run` returns once the open requests are answered."""
        self._http.should_exit = True

    def _app(self, access: Access) -> FastAPI:
        app = FastAPI(openapi_url=None, redirect_slashes=False)
        app.add_middleware(Guard, access=access)
        if access.origins:  # outermost, since a browser asks first without the key
            options: Json = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
            app.add_middleware(CORSMiddleware, allow_origins=list(access.origins), **options)
        for route in _ROUTES:
            app.add_api_route(route.path, self._endpoint(route), methods=["POST"])

        @app.exception_handler(RequestError)
        async def refuse(_: Request, error: RequestError) -> Response:
            return error_response(error)

        @app.exception_handler(HTTPException)
        async def no_route(request: Request, error: HTTPException) -> Response:
            message = f"{error.detail}: {request.method} {request.scope['path']}"
            return error_response(RequestError(message, code="unknown_url", status=error.status_code))

        @app.get("/v1/models")
        async def models() -> Response:
            return JSONResponse({"object": "list", "data": list(map(self._listed, self._targets))})

        @app.get("/v1/models/{name:path}")
        async def model(name: str) -> Response:
            return JSONResponse(self._listed(self._target(name).name))

        @app.get("/health")
        async def health() -> Response:
            return JSONResponse({"status": "ok", "requests": self._open})

        @app.get("/metrics")
        async def metrics() -> Response:
            return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

        return app

    def _listed(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "narrowcast"}

    def _target(self, name: str | None) -> Target:
        if name is not None and name not in self._targets:
            message = f"this server has only the model {' and '.join(map(repr, self._targets))}, not {name!r}"
            raise RequestError(message, "model", "model_not_found", 404)
        return next(iter(self._targets.values())) if name is None else self._targets[name]

    def _endpoint(self, route: Route) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            return _Deferred(lambda send: self._exchange(route, request, send))

        return endpoint

    async def _exchange(self, route: Route, request: Request, send: Send) -> None:
        status, arrived = _HUNG_UP, time.perf_counter()
        try:
            content = await self._content_of(request)
            if self._open >= MOST_REQUESTS:
                message = f"{MOST_REQUESTS} requests are running or waiting already"
                raise RequestError(message, code="rate_limit_exceeded", status=429)
            self._open += 1
            try:
                answering = self._answer(route, content, request, send, arrived)
                status = await _unless_hung_up(answering, request.receive) or _HUNG_UP
            finally:
                self._open -= 1
        except ClientDisconnect:
            pass
        except Exception as error:
            status = (refusal := _as_refusal(error)).status
            await error_response(refusal)(request.scope, request.receive, send)
        finally:
            self._metrics.requests.labels(route.path, status).inc()

    async def _content_of(self, request: Request) -> bytes:
        # A web page can post to a local server without asking first, but not with this type.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise RequestError("the request's Content-Type must be application/json", status=415)
        too_large = RequestError(f"the request is larger than {self._body_limit} bytes", status=413)
        if int(request.headers.get("content-length", 0)) > self._body_limit:
            raise too_large
        content = bytearray()
        async for chunk in request.stream():
            content += chunk
            if len(content) > self._body_limit:
                raise too_large
        return bytes(content)

    async def _answer(self, route: Route, content: bytes, request: Request, send: Send, arrived: float) -> int:
        """Returns the status. Raises only while nothing has been sent."""

        def prepare() -> Reply:
            body = route.body.read(content)
            return route.reply(self._target(body.model), body)

        reply = await asyncio.to_thread(prepare)  # templates, tokenizers, images and grammars take their time
        async with contextlib.aclosing(self._growth(reply, arrived)) as growth:
            if reply.is_streamed:
                return await _stream(reply, growth, send)
            async for _ in growth:
                pass
        is_long = any(each.job.logprobs is not None for each in reply.answers)
        whole = await asyncio.to_thread(reply.whole) if is_long else reply.whole()
        await Response(to_json(whole), media_type="application/json")(request.scope, request.receive, send)
        return 200

    async def _growth(self, reply: Reply, arrived: float) -> AsyncGenerator[tuple[int, list[Piece]]]:
        """Runs the reply's jobs, and yields each answer's index with its new pieces."""
        self._loop, inbox, is_first = asyncio.get_running_loop(), asyncio.Queue[Update](), True
        unfinished = {answer.job: index for index, answer in enumerate(reply.answers)}
        self._inboxes |= dict.fromkeys(unfinished, inbox)
        try:
            for job in unfinished:
                self._worker.submit(job)
            while unfinished:
                update = await inbox.get()
                if is_first:
                    self._metrics.first_token.observe(time.perf_counter() - arrived)
                    is_first = False
                if (index := unfinished.get(update.job)) is None:
                    continue
                pieces = reply.answers[index].take(update)
                if reply.answers[index].finish_reason is not None:
                    del unfinished[update.job]
                    self._drop(update.job)
                yield index, pieces
            self._metrics.duration.observe(time.perf_counter() - arrived)
        finally:
            for job in unfinished:
                self._drop(job)
            self._metrics.count(reply.usage)

    def _drop(self, job: Job) -> None:
        del self._inboxes[job]
        self._worker.cancel(job)

    def _deliver(self, updates: list[Update]) -> None:
        for update in updates:
            if (inbox := self._inboxes.get(update.job)) is not None:
                inbox.put_nowait(update)


class _Deferred(Response):
    """Its status is known only once the work has begun, and it must hear of a hang-up until that ends."""

    def __init__(self, respond: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._respond(send)


async def _unless_hung_up(work: Awaitable[int], receive: Receive) -> int | None:
    """After the body, all that can be received is the connection's end."""
    working, listening = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((working, listening), return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else None
    finally:
        working.cancel()
        listening.cancel()


async def _stream(reply: Reply, growth: AsyncIterator[tuple[int, list[Piece]]], send: Send) -> int:
    async def write(events: list[Json], end: bytes | None = None) -> None:
        names = (f"event: {each['type']}\n".encode() if reply.names_events else b"" for each in events)
        body = b"".join(b"%bdata: %b\n\n" % (name, _one_line(each)) for name, each in zip(names, events, strict=True))
        if body or end is not None:
            await send({"type": "http.response.body", "body": body + (end or b""), "more_body": end is None})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS.copy()})
    try:
        await write(reply.opening())
        async for index, pieces in growth:
            await write(reply.events(index, pieces))
        status, last = 200, reply.closing()
    except Exception as error:
        status, last = (refusal := _as_refusal(error)).status, reply.failure(refusal)
    await write(last, b"" if reply.names_events else b"data: [DONE]\n\n")
    return status


def _one_line(event: Json) -> bytes:
    """In ASCII, since some clients also end a line at U+0085 and U+2028."""
    return to_json(event, ensure_ascii=True)


def _as_refusal(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    logging.getLogger("narrowcast").error("error: a request failed: %r", error)
    return RequestError(f"the server failed: {error!r}", status=500)
