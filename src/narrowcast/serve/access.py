"""Who may ask: the Host that a request names, and its key."""

import contextlib
import hmac
import ipaddress
import re
from collections.abc import Collection
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from narrowcast.serve.errors import RequestError


class Access(NamedTuple):
    api_key: str | None = None
    # The names that a request may have as its Host, beside loopback's. None allows any.
    hosts: Collection[str] | None = ()
    origins: Collection[str] = ()  # of the web pages that may ask


def error_response(error: RequestError) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return JSONResponse({"error": error.fields}, error.status, headers)


def host_name(host: str) -> str:
    """Without a port or brackets."""
    found = re.fullmatch(r"\[(.*)\](?::\d*)?|([^:]*)(?::\d*)?", host.strip().lower())
    return (host.lower() if found is None else found[1] or found[2] or "").removesuffix(".")


class Guard:
    """A web page can point a name of its own at loopback, but the browser then sends that name as the Host."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._key = app, access.api_key
        self._hosts = None if access.hosts is None else {"localhost", *map(host_name, access.hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, app = Headers(scope=scope), self._app
        if not self._is_ours(host := host_name(headers.get("host", "localhost"))):
            message = f"this server does not answer to the host {host!r}; --allowed-host adds one"
            app = error_response(RequestError(message, code="invalid_host", status=403))
        elif scope["path"] != "/health" and not self._has_key(headers):
            message = "the request must have the server's key, as 'Authorization: Bearer KEY'"
            app = error_response(RequestError(message, code="invalid_api_key", status=401))
        await app(scope, receive, send)

    def _is_ours(self, host: str) -> bool:
        if self._hosts is None or host in self._hosts:
            return True
        with contextlib.suppress(ValueError):
            return ipaddress.ip_address(host).is_loopback
        return False

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        return self._key is None or (
            scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode("latin-1"), self._key.encode())
        )
