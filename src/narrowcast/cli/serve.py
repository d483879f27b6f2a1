"""narrowcast serve"""

import ipaddress
import os
import signal
import socket
from typing import Annotated

import typer

from narrowcast import extras
from narrowcast.cli import text_model
from narrowcast.cli.terminal import Revision, note
from narrowcast.errors import ArgumentError

Speculate = Annotated[bool, typer.Option(help="Draft tokens from the text itself. It changes only the speed.")]

_KEY_VARIABLE = "NARROWCAST_API_KEY"
_UNNAMED = "default"  # an adapter that is given without a name


def serve(
    model: text_model.Model,
    format: text_model.Format = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    api_key: Annotated[str | None, typer.Option(help=f"What clients must send. Also from {_KEY_VARIABLE}.")] = None,
    served_model_name: Annotated[str | None, typer.Option(help="What clients call it. By default MODEL.")] = None,
    allowed_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A Host to answer to, as behind a proxy. May be repeated.")
    ] = None,
    allowed_origin: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="A site whose pages may ask (CORS). May be repeated.")
    ] = None,
    cache_tokens: Annotated[
        int | None, typer.Option(min=1, help="The cache's size. By default it follows the device's memory.")
    ] = None,
    device: text_model.Device = None,
    kv_cache: text_model.KVCache = None,
    formats: text_model.Formats = None,
    revision: Revision = None,
    adapter: text_model.Adapter = None,
    draft: text_model.Draft = None,
    compute: text_model.Compute = None,
    speculate: Speculate = True,
) -> None:
    """Answer OpenAI clients with one model."""
    for needed in ("uvicorn", "fastapi", "llguidance", "prometheus_client", "transformers"):
        extras.require(needed, "serve")
    from narrowcast.serve.access import Access
    from narrowcast.serve.app import Server
    from narrowcast.serve.model import ServedModel

    api_key = os.environ.get(_KEY_VARIABLE) if api_key is None else api_key
    if api_key is not None and not (api_key := api_key.strip()):
        raise ArgumentError(f"the key is empty; leave out --api-key and {_KEY_VARIABLE} to serve without one")
    with _bound(host, port) as listener:  # before the wait for the model
        source = text_model.TextModel(model, revision, format, formats, kv_cache, device, adapter, draft, compute)
        names = _names(served_model_name or model, list(source.folders.adapters))
        loaded = source.load()
        served = ServedModel(
            loaded,
            source.tokenizer,
            list(names.values()),
            source.folders.model,
            cache_tokens=cache_tokens,
            drafting=source.load_drafter(loaded),
            speculates=speculate,
        )
        served.warm_up()
        address, port = listener.getsockname()[:2]
        is_local = ipaddress.ip_address(address).is_loopback
        hosts = [host, *(allowed_host or ())] if is_local or allowed_host else None
        server = Server(served, names, Access(api_key, hosts, [each.rstrip("/") for each in allowed_origin or ()]))
        if served.context < text_model.context_of(loaded) < float("inf"):
            note(f"the cache limits the context to {served.context} tokens")
        if not is_local and api_key is None:
            note("warning: anyone who can reach this address can use the model; --api-key prevents that")

        def stop(*_: object) -> None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a second one does not wait
            server.stop()

        signal.signal(signal.SIGTERM, stop)
        note(f"serving {', '.join(names)} at http://{f'[{address}]' if ':' in address else address}:{port}/v1")
        server.run(listener)


def _names(own: str, adapters: list[str]) -> dict[str, str | None]:
    """The model's own name stands for the adapter that has none."""
    if own in adapters and own != _UNNAMED:
        raise ArgumentError(f"both the model and an adapter are called {own}")
    return {own: _UNNAMED if _UNNAMED in adapters else None} | {name: name for name in adapters if name != _UNNAMED}


def _bound(host: str, port: int) -> socket.socket:
    if not host:  # which a socket takes for every address
        raise ArgumentError("--host is empty")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise ArgumentError(f"cannot listen on {host} port {port}: {error}") from error
