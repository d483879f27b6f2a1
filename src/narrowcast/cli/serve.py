"""narrowcast serve"""

import ipaddress
import socket
import threading
from typing import Annotated

import torch
import typer
from packaging.version import Version

from narrowcast import extras
from narrowcast.cli import text_model
from narrowcast.cli.terminal import Revision, note
from narrowcast.errors import ArgumentError, MissingExtraError

_OLDEST_TRANSFORMERS = "5.27"  # its server was arranged otherwise before


def serve(
    model: text_model.Model,
    format: text_model.Format = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on. There is no authentication.")] = "127.0.0.1",
    device: text_model.Device = None,
    kv_cache: text_model.KVCache = None,
    formats: text_model.Formats = None,
    revision: Revision = None,
) -> None:
    """Answer OpenAI clients with one model, a request at a time."""
    uvicorn, *_, transformers = (
        extras.require(each, "serve") for each in ("uvicorn", "fastapi", "openai", "transformers")
    )
    if Version(transformers.__version__) < Version(_OLDEST_TRANSFORMERS):
        raise MissingExtraError(
            f"this needs transformers {_OLDEST_TRANSFORMERS} or later, not {transformers.__version__}"
        )
    from narrowcast.integrations.transformers.serving.app import build_app
    from narrowcast.integrations.transformers.serving.engine import Engine

    with _bound(host, port) as listener:  # before the wait for the model
        source = text_model.Source(model, revision, format, formats, kv_cache, device)
        loaded = source.load()
        with text_model.settings_errors():  # so that no client waits for a compiler, or meets a bad setting
            ids = torch.zeros((1, 2), dtype=torch.long, device=source.device)
            inputs = {"attention_mask": torch.ones_like(ids), "tokenizer": source.tokenizer}
            loaded.generate(ids, **inputs, **text_model.sampling(3, 0), min_new_tokens=3, max_new_tokens=3)
        engine = Engine(model, loaded, source.tokenizer)
        server = uvicorn.Server(uvicorn.Config(build_app(engine), log_level="warning", lifespan="off"))
        threading.Thread(target=server.run, args=([listener],), daemon=True).start()
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            note("warning: anyone who can reach this address can use the model")
        note(f"serving {model} at http://{f'[{address}]' if ':' in address else address}:{port}/v1")
        engine.runner.run()


def _bound(host: str, port: int) -> socket.socket:
    if not host:  # which a socket takes for every address
        raise ArgumentError("--host is empty")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise ArgumentError(f"cannot listen on {host} port {port}: {error}") from error
