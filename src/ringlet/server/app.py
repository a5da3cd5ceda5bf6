"""Builds the FastAPI app: the routes, the access checks and CORS."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from ringlet.server.access import AccessMiddleware, AccessPolicy
from ringlet.server.body import parse_body
from ringlet.server.dialects import DIALECTS, Dialect
from ringlet.server.dialects.errors import HttpError
from ringlet.server.engine_client import EngineClient
from ringlet.server.errors import as_http_error, error_response
from ringlet.server.lora_adapters import LORA_ROUTE, SET_SCALES
from ringlet.server.markdown.route import markdown
from ringlet.server.pooling import POOLING_ROUTES
from ringlet.server.queries import GETS, HEALTH_ROUTES, POSTS
from ringlet.server.refused_routes import REFUSED
from ringlet.server.static import FILES, page_file
from ringlet.server.uploads import Uploads

Handler = Callable[[Request, bytes], Awaitable[Response]]


class Route(NamedTuple):
    method: str
    path: str
    handler: Handler


def model_routes(client: EngineClient) -> list[Route]:
    """Return the routes of a server with one model."""

    async def query(path: str, request: Request, body: bytes) -> Response:
        return await client.query(path, body)

    async def generate(dialect: type[Dialect], request: Request, body: bytes) -> Response:
        return client.generate(lambda: dialect(parse_body(body), client.name), len(body))

    async def metrics(request: Request, body: bytes) -> Response:
        return Response(generate_latest(await client.metrics()), media_type=CONTENT_TYPE_LATEST)

    async def slots(request: Request, body: bytes) -> Response:
        answer = await client.query("/slots", body)
        if request.query_params.get("fail_on_no_slot") and b'"is_processing":false' not in answer.body:
            raise HttpError(503, "No slot is idle; try again shortly.")
        return answer

    return [
        Route("GET", "/slots", slots),
        Route("POST", LORA_ROUTE, partial(query, SET_SCALES)),
        *(Route("GET", path, partial(query, path)) for path in GETS),
        *(Route("POST", path, partial(query, path)) for path in (*POSTS, *POOLING_ROUTES)),
        *(Route("POST", path, partial(generate, dialect)) for path, dialect in DIALECTS.items()),
        Route("GET", "/metrics", metrics),
    ]


def make_app(
    routes: Sequence[Route], access: AccessPolicy, *, prefix: str = "", page: bool = True
) -> FastAPI:
    """Serve the routes under `prefix`, which is empty or like `/llm`. Of two for a path, the first wins."""

    async def refuse(reason: str, request: Request, body: bytes) -> Response:
        raise HttpError(501, f"{request.method} {request.scope['path']} is not supported: {reason}.")

    async def greet(request: Request, body: bytes) -> Response:
        return PlainTextResponse("Ollama is running")  # Ollama's clients ask for / to see that it is.

    async def file(path: str, request: Request, body: bytes) -> Response:
        return page_file(path)

    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _no_route})
    files, uploads = [*FILES] if page else [], Uploads()
    routes = [
        *routes,
        *(Route(*route, partial(refuse, reason)) for route, reason in REFUSED.items()),
        *(Route("GET", path, partial(file, path)) for path in files),
        *([Route("POST", "/markdown", lambda request, body: markdown(body))] if page else []),
        Route("GET", "/", greet),
    ]
    for method, path, handler in routes:
        app.add_route(prefix + path, _Endpoint(handler, uploads), [method], name=path)  # type: ignore[arg-type]
    app.add_middleware(AccessMiddleware, access, {prefix + path for path in (*HEALTH_ROUTES, *files)})
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=list(access.origins),
            allow_origin_regex=access.origin_pattern,
            allow_methods=list(access.cors_methods),
            allow_headers=list(access.cors_headers),
        )
    return app


@dataclass(frozen=True)
class _Endpoint:
    """An ASGI app that holds a request's body until it is answered, and stops work when its client leaves."""

    handler: Handler
    uploads: Uploads

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = partial(self._answer, scope, receive, send)
        if scope["method"] in ("GET", "HEAD"):  # Some routes need no key, so they must hold no body.
            return await answer(b"")
        try:
            async with self.uploads.holding(Request(scope, receive)) as body:
                await _until_disconnect(answer(body), receive)
        except HttpError as error:
            await error_response(error, scope["path"])(scope, receive, send)
        except ClientDisconnect:
            pass

    async def _answer(self, scope: Scope, receive: Receive, send: Send, body: bytes) -> None:
        try:
            response = await self.handler(Request(scope), body)
        except Exception as error:
            response = error_response(as_http_error(error), scope["path"])
        await response(scope, receive, send)


async def _until_disconnect(work: Coroutine[None, None, None], receive: Receive) -> None:
    async def client_leaves() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = asyncio.create_task(work), asyncio.create_task(client_leaves())
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()


async def _no_route(request: Request, error: HTTPException) -> Response:
    path = request.scope["path"]
    return error_response(HttpError(error.status_code, f"There is no route {request.method} {path}."), path)
