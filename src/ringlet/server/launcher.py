"""Binds the server's socket and configures uvicorn."""

import os
import socket
from collections.abc import Sequence

import uvicorn

from ringlet.errors import InputError
from ringlet.server.access import AccessPolicy
from ringlet.server.app import Route, make_app, model_routes
from ringlet.server.connection import IDLE_SECONDS, SHUTDOWN_SECONDS, BoundedConnection
from ringlet.server.engine_client import EngineClient


def bind_socket(host: str, port: int) -> socket.socket:
    """Bind without listening. Call this before loading the model, so that a taken port fails at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio turns Nagle's delay off only where the protocol is named.
    bound = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    if os.name == "posix":  # on Windows it would let two servers share the port
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind((host, port))
    except (OSError, TypeError) as error:
        bound.close()
        raise InputError(f"Cannot listen on {host}:{port} ({error}). Change --host or --port.") from None
    return bound


def url_of(bound: socket.socket) -> str:
    host, port, *_ = bound.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def make_server(
    client: EngineClient, access: AccessPolicy, *, prefix: str = "", page: bool = True
) -> uvicorn.Server:
    return server_for(model_routes(client), access, prefix=prefix, page=page)


def server_for(routes: Sequence[Route], access: AccessPolicy, *, prefix: str, page: bool) -> uvicorn.Server:
    """Create the uvicorn server. On SIGTERM or Ctrl-C, running replies get `SHUTDOWN_SECONDS` to finish."""
    config = uvicorn.Config(
        make_app(routes, access, prefix=prefix, page=page),
        log_level="warning",
        lifespan="off",
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS + 1,  # for work that outlives its connection
        loop="asyncio",  # uvicorn would switch to uvloop once Ray has installed it.
        http=BoundedConnection,
        ws="none",
    )
    return uvicorn.Server(config)
