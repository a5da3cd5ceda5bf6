"""Checks API keys and origins, and limits the size and depth of request bodies."""

import ipaddress
import json
import re
import secrets
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from ringlet.server.dialects.errors import HttpError
from ringlet.server.dialects.request import Json
from ringlet.server.errors import error_response

MAX_BODY_BYTES = 32 << 20
MAX_DEPTH = 64  # of the body's JSON, and so of any schema in it

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class AccessPolicy:
    keys: Collection[str] = ()
    origins: Collection[str] = ()  # the origins that CORS allows; "*" is all
    host: str = "127.0.0.1"


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class AccessMiddleware:
    """Rejects disallowed origins, and requests without a valid API key except on `open_paths`."""

    def __init__(self, app: ASGIApp, access: AccessPolicy, open_paths: Collection[str]) -> None:
        self._app, self._access, self._open_paths = app, access, open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] == "http":
            headers, path = Headers(scope=scope), scope["path"]
            if not self._allows_origin(headers):
                message = "This origin is not allowed; add it to --cors-origins."
                answer = error_response(HttpError(403, message), path)
            elif path not in self._open_paths and not self._has_key(headers):
                message = "The API key is missing or wrong; send it as `Authorization: Bearer KEY`."
                answer = error_response(HttpError(401, message), path)
        await answer(scope, receive, send)

    def _allows_origin(self, headers: Headers) -> bool:
        """Check the origin here, since omitting CORS headers would hide the answer but still do the work."""
        origin, access = headers.get("origin"), self._access
        if origin is None or origin in access.origins or "*" in access.origins:
            return True
        try:
            site = urlsplit(origin)
        except ValueError:
            return False
        # DNS rebinding: any site can point its own name at 127.0.0.1.
        rebound = is_loopback(access.host) and not access.keys and not is_loopback(site.hostname or "")
        return site.netloc == headers.get("host") and not rebound

    def _has_key(self, headers: Headers) -> bool:
        offered = headers.get("authorization", "").partition(" ")[2], headers.get("x-api-key", "")
        return not self._access.keys or any(
            secrets.compare_digest(given.encode("latin-1"), key.encode())
            for given in offered
            for key in self._access.keys
        )


async def read_body(request: Request) -> bytes:
    too_large = HttpError(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB; send less.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


def parse_body(body: bytes) -> Json:
    try:
        value = json.loads(body, parse_constant=_refuse_constant)
    except ValueError as error:
        raise HttpError(400, f"The body is not JSON: {error}.") from None
    except RecursionError:
        _refuse_depth()
    if not isinstance(value, dict):
        raise HttpError(400, "The body is not a JSON object.")
    sanitized: Json = _sanitized(value, MAX_DEPTH)
    return sanitized


def _sanitized(value: Any, depth: int) -> Any:
    """Limit the nesting depth, and replace lone surrogates (half an emoji, cut by JavaScript) by U+FFFD."""
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if not isinstance(value, dict | list):
        return value
    if not depth:
        _refuse_depth()
    if isinstance(value, list):
        return [_sanitized(item, depth - 1) for item in value]
    return {_sanitized(key, 0): _sanitized(item, depth - 1) for key, item in value.items()}


def _refuse_depth() -> NoReturn:
    raise HttpError(400, f"The body nests deeper than {MAX_DEPTH} levels; flatten its schemas.") from None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it holds {name}")
