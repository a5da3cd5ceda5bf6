"""The tables of routes, put behind the guards."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from ringlet.server.dialects import DIALECTS, Dialect
from ringlet.server.exchange import Exchange
from ringlet.server.guards import Access, Guard, parse_body, read_body, refusal
from ringlet.server.problems import HttpError, Json, as_http_error
from ringlet.server.queries import GETS, POSTS
from ringlet.server.service import Service
from ringlet.server.static import FILES, page_file

Endpoint = Callable[[Request], Awaitable[Response]]


def make_app(service: Service, access: Access) -> FastAPI:
    async def get(query: Callable[[Service], Json], request: Request) -> Response:
        return JSONResponse(query(service))

    async def post(query: Callable[[Service, Json], Json], request: Request) -> Response:
        body = await read_body(request)
        return await asyncio.to_thread(lambda: JSONResponse(query(service, parse_body(body))))

    async def generate(dialect: type[Dialect], request: Request) -> Response:
        return Exchange(service, dialect, await read_body(request))

    async def metrics(request: Request) -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def page(path: str, request: Request) -> Response:
        return page_file(path)

    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _no_route})
    routes: list[tuple[str, str, Endpoint]] = [
        *(("GET", path, partial(get, query)) for path, query in GETS.items()),
        *(("POST", path, partial(post, query)) for path, query in POSTS.items()),
        *(("POST", path, partial(generate, dialect)) for path, dialect in DIALECTS.items()),
        *(("GET", path, partial(page, path)) for path in FILES),
        ("GET", "/metrics", metrics),
    ]
    for method, path, endpoint in routes:
        app.add_route(path, partial(_answered, endpoint), [method], name=path)
    app.add_middleware(Guard, access, {"/health", "/v1/health", *FILES})
    if access.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=list(access.origins), allow_methods=["*"], allow_headers=["*"]
        )
    return app


async def _answered(endpoint: Endpoint, request: Request) -> Response:
    try:
        return await endpoint(request)
    except ClientDisconnect:
        return Response(status_code=400)
    except Exception as error:
        return refusal(as_http_error(error), request.scope["path"])


async def _no_route(request: Request, error: HTTPException) -> Response:
    path = request.scope["path"]
    return refusal(HttpError(error.status_code, f"There is no route {request.method} {path}."), path)
