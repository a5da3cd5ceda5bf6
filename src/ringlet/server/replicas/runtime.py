"""Joins a Ray cluster, or starts a private one that listens on loopback and is fully cleaned up."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

import psutil
import ray
from ray._common.network_utils import build_address  # type: ignore[attr-defined]
from ray._private.node import Node
from ray.exceptions import AuthenticationError

from ringlet.errors import InputError
from ringlet.server.access import is_loopback

_STORE_BYTES = 512 << 20  # only large bodies pass through it; Ray would take 30% of the memory


@contextmanager
def private_cluster(cpus: int) -> Iterator[None]:
    this_process = psutil.Process()
    earlier = set(this_process.children(recursive=True))
    try:
        with _without_api_server():
            _connect("local", num_cpus=cpus, include_dashboard=False, object_store_memory=_STORE_BYTES)
        yield
    finally:
        started = set(this_process.children(recursive=True)) - earlier
        ray.shutdown(wait_for_processes=True)
        for process in started:  # Ray waits for its own children, but not for theirs
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(started, timeout=5)


@contextmanager
def joined_cluster(address: str) -> Iterator[None]:
    try:
        _connect(address)
    except (AuthenticationError, ConnectionError, RuntimeError, ValueError) as error:
        raise InputError(f"Cannot join Ray at {address!r}; check --ray-address. {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def keep_replica_on_loopback() -> None:
    """Bind the replica's gRPC port to loopback on a loopback node. Serve would bind all interfaces."""
    if is_loopback(host := ray.util.get_node_ip_address()):
        serve_replica: Any = import_module("ray.serve._private.replica")
        add_port = serve_replica.add_port_to_grpc_server
        serve_replica.add_port_to_grpc_server = lambda server, _: add_port(server, build_address(host, 0))


@contextmanager
def _without_api_server() -> Iterator[None]:
    """Disable Ray's API server, which queries cloud metadata addresses even with the dashboard off."""
    node: Any = Node
    start, node.start_api_server = node.start_api_server, lambda *_, **__: None
    try:
        yield
    finally:
        node.start_api_server = start


def _connect(address: str, **options: Any) -> None:
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    ours = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.WARNING, **options)
    finally:
        signal.signal(signal.SIGTERM, ours)  # ray.init installs its own handler
