"""Ollama's routes under the router: listing, `keep_alive`, pulling and deleting."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ringlet.hub.catalog import Entry
from ringlet.hub.catalog.removal import check_removable, remove_model
from ringlet.server import ollama_models
from ringlet.server.access import is_loopback
from ringlet.server.app import Route
from ringlet.server.body import parse_body
from ringlet.server.dialects.errors import HttpError
from ringlet.server.dialects.ollama import OllamaChat, OllamaDialect, OllamaGenerate
from ringlet.server.dialects.ollama_body import keep_alive_seconds
from ringlet.server.dialects.request import Json
from ringlet.server.pooling import OLLAMA_EMBEDDING_ROUTES
from ringlet.server.router.pool import Instance
from ringlet.server.router.pull import Downloads
from ringlet.server.router.relay import RelayResponse
from ringlet.server.router.routes import Router
from ringlet.server.router.upstream import call
from ringlet.server.threads import run_parser

_ASK_SECONDS = 10  # for a model's process to describe itself


@dataclass
class OllamaRoutes:
    router: Router
    has_key: bool
    downloads: Downloads = field(default_factory=Downloads)

    def routes(self) -> Iterator[Route]:
        yield Route("POST", "/api/chat", partial(self._generate, "/api/chat", OllamaChat))
        yield Route("POST", "/api/generate", partial(self._generate, "/api/generate", OllamaGenerate))
        yield from (Route("POST", path, partial(self._embed, path)) for path in OLLAMA_EMBEDDING_ROUTES)
        yield Route("GET", "/api/version", self._version)
        yield Route("GET", "/api/tags", self._tags)
        yield Route("GET", "/api/ps", self._ps)
        yield Route("POST", "/api/show", self._show)
        yield Route("POST", "/api/pull", self._pull)
        yield Route("DELETE", "/api/delete", self._delete)

    async def _generate(
        self, path: str, dialect: type[OllamaDialect], request: Request, body: bytes
    ) -> Response:
        def read() -> tuple[object, float | None, bool]:
            fields = parse_body(body)
            is_empty = not any(map(fields.get, ["messages", "prompt", "suffix", "images"]))
            return fields.get("model"), keep_alive_seconds(fields.get("keep_alive")), is_empty

        name, keep_alive, is_empty = await run_parser(read, len(body))
        entry = await self.router.registry.find(name, 404)
        if is_empty and keep_alive == 0:
            await self.router.pool.unload(entry.name)
            return JSONResponse(dialect({"model": name}, entry.name).done_without_reply("unload"))
        self.router.check_autoload(request, entry)
        return RelayResponse(self.router.pool.using(entry, keep_alive), "POST", path, body)

    async def _embed(self, path: str, request: Request, body: bytes) -> Response:
        fields = await run_parser(lambda: parse_body(body), len(body))
        keep_alive = keep_alive_seconds(fields.get("keep_alive"))
        entry = await self.router.registry.find(fields.get("model"), 404)
        self.router.check_autoload(request, entry)
        return RelayResponse(self.router.pool.using(entry, keep_alive), "POST", path, body)

    async def _version(self, request: Request, body: bytes) -> Response:
        return JSONResponse({"version": ollama_models.API_VERSION})

    async def _tags(self, request: Request, body: bytes) -> Response:
        entries = await self.router.registry.entries()
        models = await asyncio.to_thread(ollama_models.listings, entries)
        return JSONResponse({"models": sorted(models, key=lambda model: model["modified_at"], reverse=True)})

    async def _ps(self, request: Request, body: bytes) -> Response:
        models = await asyncio.gather(*map(_running, self.router.pool.instances.values()))
        return JSONResponse({"models": [*filter(None, models)]})

    async def _show(self, request: Request, body: bytes) -> Response:
        entry = await self._named_in(body)
        if running := await _running(self.router.pool.instances.get(entry.name)):
            context = running["context_length"]
        else:
            flags = dict(flag.partition("=")[::2] for flag in self.router.pool.command(entry, False))
            context = int(flags["--context"]) if flags.get("--context", "").isdecimal() else None
        return JSONResponse(await asyncio.to_thread(ollama_models.show, entry, context))

    async def _pull(self, request: Request, body: bytes) -> Response:
        self._check_trusted(request)
        name, streams = await run_parser(lambda: _name_and_stream(body), len(body))
        return self.downloads.response(name, streams)

    async def _delete(self, request: Request, body: bytes) -> Response:
        self._check_trusted(request)
        check_removable(entry := await self._named_in(body))
        await self.router.pool.unload(entry.name)
        await asyncio.to_thread(remove_model, entry)
        return Response()

    async def _named_in(self, body: bytes) -> Entry:
        name, _ = await run_parser(lambda: _name_and_stream(body), len(body))
        return await self.router.registry.find(name, 404)

    def _check_trusted(self, request: Request) -> None:
        if not (self.has_key or (request.client and is_loopback(request.client.host))):
            raise HttpError(403, "Only this machine may pull and delete models, unless --api-key is set.")


def _name_and_stream(body: bytes) -> tuple[object, bool]:
    fields = parse_body(body)
    return fields.get("model") or fields.get("name"), fields.get("stream") is not False


async def _running(instance: Instance | None) -> Json | None:
    """Ask a loaded model for its entry of /api/ps. This does not count as using it."""
    if instance and instance.loaded and instance.process:
        with suppress(HttpError, TimeoutError):
            async with asyncio.timeout(_ASK_SECONDS), call(instance.process, "GET", "/api/ps") as answer:
                model: Json = json.loads(await answer.read())["models"][0]
                return model | {"expires_at": ollama_models.expiry(instance.seconds_left)}
    return None
