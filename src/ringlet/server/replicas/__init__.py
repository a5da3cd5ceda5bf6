"""`--replicas`: data-parallel copies of the model on Ray Serve, behind this process's routes."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ringlet.errors import InputError
from ringlet.llm.loaded_model import LoadedModel
from ringlet.server.engine_client import EngineClient
from ringlet.server.service import ServerConfig


@contextmanager
def replicated(
    load: partial[LoadedModel], config: ServerConfig, count: int, address: str | None
) -> Iterator[EngineClient]:
    """Run `count` replicas, on a private cluster if `address` is None. `load` must bind only keywords."""
    # For "" or "local" Ray would start an unauthenticated cluster; ray:// would proxy every stream.
    if address is not None and (address in ("", "local") or "://" in address):
        raise InputError(
            f"--ray-address cannot be {address!r}; give auto or HOST:PORT, on a node of the cluster."
        )
    prepare_environment(private=address is None)
    try:
        from ringlet.server.replicas.deployment import deployed
    except ImportError as error:
        raise InputError(
            f'--replicas needs Ray Serve ({error}). In Ringlet\'s folder, run: pip install ".[ray]"'
        ) from None
    logging.basicConfig(level=logging.WARNING, force=True)  # importing the router set it to INFO, as JSON
    with deployed(load, config, count, address) as ingress:
        yield ingress


def prepare_environment(*, private: bool) -> None:
    """Set Ray's environment variables. Call this before importing Ray; its processes inherit them."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # or the lines of similar replies would be folded into one
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    os.environ.setdefault("RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S", "1")  # a busy replica can miss 0.1
    if private:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this means loopback only
        os.environ["RAY_enable_worker_prestart"] = "0"  # noqa: SIM112 (an idle process for each core)
        # Whoever can call Ray can run code, so other users of this machine must not.
        os.environ["RAY_AUTH_MODE"] = "token"
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
