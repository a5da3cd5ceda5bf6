"""Builds the FastAPI app: the routes, the access checks and CORS."""

from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from ringlet.server.dialects import DIALECTS, Dialect
from ringlet.server.dialects.errors import HttpError
from ringlet.server.engine_client import EngineClient
from ringlet.server.errors import as_http_error, error_response
from ringlet.server.guards import AccessMiddleware, AccessPolicy, parse_body, read_body
from ringlet.server.queries import GETS, HEALTH_ROUTES, POSTS
from ringlet.server.static import FILES, page_file

Endpoint = Callable[[Request], Awaitable[Response]]


def make_app(client: EngineClient, access: AccessPolicy) -> FastAPI:
    async def get(route: str, request: Request) -> Response:
        return await client.query(route, b"")

    async def post(route: str, request: Request) -> Response:
        return await client.query(route, await read_body(request))

    async def generate(dialect: type[Dialect], request: Request) -> Response:
        body = await read_body(request)
        return client.generate(lambda: dialect(parse_body(body), client.name))

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(await client.metrics()), media_type=CONTENT_TYPE_LATEST)

    async def page(path: str, request: Request) -> Response:
        return page_file(path)

    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _no_route})
    routes: list[tuple[str, str, Endpoint]] = [
        *(("GET", path, partial(get, path)) for path in GETS),
        *(("POST", path, partial(post, path)) for path in POSTS),
        *(("POST", path, partial(generate, dialect)) for path, dialect in DIALECTS.items()),
        *(("GET", path, partial(page, path)) for path in FILES),
        ("GET", "/metrics", metrics),
    ]
    for method, path, endpoint in routes:
        app.add_route(path, partial(_catch_errors, endpoint), [method], name=path)
    app.add_middleware(AccessMiddleware, access, {*HEALTH_ROUTES, *FILES})
    if access.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=list(access.origins), allow_methods=["*"], allow_headers=["*"]
        )
    return app


async def _catch_errors(endpoint: Endpoint, request: Request) -> Response:
    try:
        return await endpoint(request)
    except ClientDisconnect:
        return Response(status_code=400)
    except Exception as error:
        return error_response(as_http_error(error), request.scope["path"])


async def _no_route(request: Request, error: HTTPException) -> Response:
    path = request.scope["path"]
    return error_response(HttpError(error.status_code, f"There is no route {request.method} {path}."), path)
