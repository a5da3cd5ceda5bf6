"""The router's own routes, in llama-server's shapes, and those that it passes to a model."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlencode

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, ProcessCollector, generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ringlet.hub.catalog import Entry
from ringlet.server.app import Handler, Route
from ringlet.server.body import parse_body
from ringlet.server.dialects import DIALECTS
from ringlet.server.dialects.errors import HttpError
from ringlet.server.dialects.request import Json
from ringlet.server.lora_adapters import LORA_ROUTE
from ringlet.server.pooling import POOLING_ROUTES
from ringlet.server.queries import GETS, HEALTH_ROUTES, POSTS
from ringlet.server.router.pool import ModelPool
from ringlet.server.router.registry import Registry
from ringlet.server.router.relay import RelayResponse
from ringlet.server.threads import run_parser


@dataclass
class Router:
    registry: Registry
    pool: ModelPool
    autoload: bool = True

    def routes(self) -> Iterator[Route]:
        relayed: dict[tuple[str, str], Handler] = {
            **{("GET", path): partial(self._relay_by_query, "GET", path) for path in GETS},
            ("POST", LORA_ROUTE): partial(self._relay_by_query, "POST", LORA_ROUTE),  # Its body is a list.
            **{
                ("POST", path): partial(self._relay_post, path)
                for path in (*POSTS, *POOLING_ROUTES, *DIALECTS)
            },
        }
        own: dict[tuple[str, str], Handler] = {
            **{("GET", path): self._health for path in HEALTH_ROUTES},
            ("GET", "/models"): self._models,
            ("GET", "/v1/models"): self._models,
            ("GET", "/v1/models/{name:path}"): self._model,
            ("POST", "/models/load"): self._load,
            ("POST", "/models/unload"): self._unload,
            ("GET", "/props"): self._props,
            ("GET", "/metrics"): self._metrics,
        }
        return (Route(method, path, handler) for (method, path), handler in {**relayed, **own}.items())

    def check_autoload(self, request: Request, entry: Entry) -> None:
        wanted = request.query_params.get("autoload", str(self.autoload)).lower() in ("true", "1")
        instance = self.pool.instances.get(entry.name)
        if not wanted and (not instance or instance.leaving):
            raise HttpError(400, f"{entry.name} is not loaded; POST its name to /models/load.")

    async def _relay_post(self, path: str, request: Request, body: bytes) -> Response:
        entry = await self._named_in(body)
        self.check_autoload(request, entry)
        return RelayResponse(self.pool.using(entry), "POST", path, body)

    async def _relay_by_query(self, method: str, path: str, request: Request, body: bytes) -> Response:
        entry = await self.registry.find(request.query_params.get("model"))
        self.check_autoload(request, entry)
        query = urlencode({name: value for name, value in request.query_params.items() if name != "model"})
        return RelayResponse(self.pool.using(entry), method, f"{path}?{query}", body)

    async def _named_in(self, body: bytes, missing_status: int = 400) -> Entry:
        name = await run_parser(lambda: parse_body(body).get("model"), len(body))
        return await self.registry.find(name, missing_status)

    async def _health(self, request: Request, body: bytes) -> Response:
        return JSONResponse({"status": "ok"})

    async def _models(self, request: Request, body: bytes) -> Response:
        return JSONResponse({"object": "list", "data": [*map(self._describe, await self.registry.entries())]})

    async def _model(self, request: Request, body: bytes) -> Response:
        return JSONResponse(self._describe(await self.registry.find(request.path_params["name"], 404)))

    def _describe(self, entry: Entry) -> Json:
        status: Json = {"value": "unloaded"}
        if instance := self.pool.instances.get(entry.name):
            status = {"value": "loaded" if instance.loaded else "loading"}
        elif entry.name in self.pool.exit_statuses:
            status |= {"failed": True, "exit_code": self.pool.exit_statuses[entry.name]}
        return {
            "id": entry.name,
            "aliases": entry.aliases,
            "object": "model",
            "created": int(entry.modified),
            "owned_by": "ringlet",
            "source": entry.source,
            "status": status,
        }

    async def _load(self, request: Request, body: bytes) -> Response:
        entry = await self._named_in(body, 404)
        if entry.name in self.pool.instances:
            raise HttpError(400, f"{entry.name} is already running.")
        self.pool.preload(entry)
        return JSONResponse({"success": True})

    async def _unload(self, request: Request, body: bytes) -> Response:
        entry = await self._named_in(body)
        if entry.name not in self.pool.instances:
            raise HttpError(400, f"{entry.name} is not running.")
        await self.pool.unload(entry.name)
        return JSONResponse({"success": True})

    async def _props(self, request: Request, body: bytes) -> Response:
        if "model" in request.query_params:
            return await self._relay_by_query("GET", "/props", request, body)
        limits = {"max_instances": self.pool.max_models, "models_autoload": self.autoload}
        return JSONResponse({"role": "router", **limits})

    async def _metrics(self, request: Request, body: bytes) -> Response:
        if "model" in request.query_params:
            return await self._relay_by_query("GET", "/metrics", request, body)
        ProcessCollector(registry=(registry := CollectorRegistry()))
        loaded = sum(instance.loaded for instance in self.pool.instances.values())
        Gauge("ringlet_models_loaded", "Models loaded", registry=registry).set(loaded)
        Gauge("ringlet_requests_routed", "Requests open", registry=registry).set(self.pool.requests)
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
