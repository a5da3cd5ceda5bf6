"""Checks who may call the server: API keys, origins and host names."""

import ipaddress
import re
import secrets
import socket
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ringlet.server.dialects.errors import HttpError
from ringlet.server.errors import error_response

_ORIGIN_PATTERNS = {
    "*": ".*",
    "localhost": r"https?://(localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?",  # any local port
    "apps": "(app|file|tauri|vscode-webview|vscode-file)://.*",  # desktop apps; no web page has these
}


@dataclass(frozen=True)
class AccessPolicy:
    keys: Collection[str] = ()
    origins: Collection[str] = ()  # the origins that CORS allows, or keys of `_ORIGIN_PATTERNS`
    host: str = "127.0.0.1"
    cors_methods: Collection[str] = ("*",)
    cors_headers: Collection[str] = ("*",)

    @property
    def origin_pattern(self) -> str:
        return "|".join(_ORIGIN_PATTERNS.get(origin) or re.escape(origin) for origin in self.origins)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class AccessMiddleware:
    """Rejects foreign origins and host names, and requests without a valid key except on `open_paths`."""

    def __init__(self, app: ASGIApp, access: AccessPolicy, open_paths: Collection[str]) -> None:
        self._app, self._access, self._open_paths = app, access, open_paths
        self._named_hosts = {socket.gethostname().lower(), *map(_hostname, access.origins)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] == "http" and (refusal := self._refusal(Headers(scope=scope), scope["path"])):
            answer = error_response(refusal, scope["path"])
        await answer(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> HttpError | None:
        """Check the origin here, since omitting CORS headers would hide the answer but still do the work."""
        origin, host = headers.get("origin"), headers.get("host", "localhost")
        if not (origin and re.fullmatch(self._access.origin_pattern, origin)):
            if origin is not None and origin.partition("://")[2] != host:
                return HttpError(403, "This origin is not allowed; add it to --cors-origins.")
            if self._may_be_rebound(_hostname(f"//{host}")):
                message = "This host name is not allowed; set --api-key, or add its URL to --cors-origins."
                return HttpError(403, message)
        if path not in self._open_paths and not self._has_key(headers):
            return HttpError(401, "The API key is missing or wrong; send it as `Authorization: Bearer KEY`.")
        return None

    def _may_be_rebound(self, name: str) -> bool:
        """Detect DNS rebinding: any site can point its own name at 127.0.0.1, but not a reserved name."""
        if self._access.keys or not is_loopback(self._access.host) or "*" in self._access.origins:
            return False
        with suppress(ValueError):
            ipaddress.ip_address(name)
            return False
        return not (name and name in self._named_hosts) and name.split(".")[-1] not in (
            "localhost",
            "internal",
        )

    def _has_key(self, headers: Headers) -> bool:
        offered = headers.get("authorization", "").partition(" ")[2], headers.get("x-api-key", "")
        return not self._access.keys or any(
            secrets.compare_digest(given.encode("latin-1"), key.encode())
            for given in offered
            for key in self._access.keys
        )


def _hostname(url: str) -> str:
    with suppress(ValueError):
        return (urlsplit(url).hostname or "").removesuffix(".")
    return ""
