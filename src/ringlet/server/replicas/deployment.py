"""Deploys the replicas on Ray Serve, with their resources, health checks and restarts."""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from ringlet.config import EngineConfig
from ringlet.errors import DeviceError, RingletError
from ringlet.host import count_cores
from ringlet.hub import locate_model
from ringlet.llm.loaded_model import LoadedModel
from ringlet.server.replicas.ingress import Ingress
from ringlet.server.replicas.replica import Replica
from ringlet.server.replicas.router import routing
from ringlet.server.replicas.runtime import joined_cluster, private_cluster
from ringlet.server.service import MAX_REPLIES, ServerConfig

_QUIET = {"log_level": "WARNING", "enable_access_log": False}


@contextmanager
def deployed(
    load: partial[LoadedModel], config: ServerConfig, count: int, address: str | None
) -> Iterator[Ingress]:
    engine: EngineConfig = load.keywords["config"]
    if engine.device not in ("auto", "cpu", "cuda"):
        raise DeviceError("With --replicas, use --device auto, cpu or cuda; CUDA_VISIBLE_DEVICES picks GPUs.")
    threads = engine.threads
    if address is None:
        threads = threads or max(count_cores() // count, 1)
        model = locate_model(load.keywords["model"])  # or each replica would download and convert it
        load = partial(load, model=model, config=engine.updated(threads=threads))
    cpus, name = threads or 1, f"ringlet-{secrets.token_hex(4)}"
    all_cpus = count * cpus + 1  # the router's actor holds no core, but needs a free one to start
    with private_cluster(all_cpus) if address is None else joined_cluster(address):
        resources = ray.cluster_resources()
        if (present := resources.get("CPU", 0)) < all_cpus:
            raise DeviceError(f"This needs {all_cpus} CPUs, and Ray has {present:g}. Lower --replicas or -t.")
        gpus = gpus_for_each(count, engine.device, engine.gpu_layers, resources.get("GPU", 0))
        deployment = serve.deployment(
            Replica,
            num_replicas=count,
            ray_actor_options={"num_cpus": cpus, "num_gpus": gpus},
            max_ongoing_requests=2 * MAX_REPLIES,  # so that the replica's own limit gives its quick 429
            max_queued_requests=MAX_REPLIES,
            request_router_config=routing(),
            health_check_period_s=2,
            max_constructor_retry_count=1,  # at the first start only; restarts are tried for ever
            logging_config=_QUIET,
        )
        try:
            yield Ingress(_run(deployment.bind(load, config), name))
        finally:
            if address is not None:
                _remove(name)


def gpus_for_each(count: int, device: str, gpu_layers: int | None, available: float) -> int:
    if device == "cpu" or gpu_layers == 0 or (device == "auto" and not available):
        return 0
    if available < count:
        raise DeviceError(
            f"Each replica takes a GPU, and Ray has {available:g}. Lower --replicas, or use --device cpu."
        )
    return 1


def _run(application: serve.Application, name: str) -> DeploymentHandle[Any]:
    serve.start(proxy_location="Disabled", logging_config=_QUIET)  # this process is the only way in
    try:
        return serve.run(application, name=name, route_prefix=None)
    except RuntimeError:
        traceback = serve.status().applications[name].deployments[Replica.__name__].message
        ours = re.findall(r"^ringlet\.errors\.\w+: (.*)", traceback, re.MULTILINE)
        raise RingletError(
            ours[-1] if ours else "A replica failed to start; Ray gives the cause above."
        ) from None


def _remove(name: str) -> None:
    """Delete our application from a shared cluster, and the router's actor, which Serve would keep."""
    serve.delete(name)
    with suppress(ValueError):  # no request was routed
        ray.kill(ray.get_actor("LlmPrefixTreeActor", namespace=f"serve::{name}::{Replica.__name__}"))
