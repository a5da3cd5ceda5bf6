"""Serves the chat page's static files, which need no API key."""

from importlib.resources import files

from starlette.responses import Response

FILES = {
    "/": ("index.html", "text/html"),
    "/style.css": ("style.css", "text/css"),
    "/chat.js": ("chat.js", "text/javascript"),
    "/markdown.js": ("markdown.js", "text/javascript"),
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; base-uri 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def page_file(path: str) -> Response:
    name, kind = FILES[path]
    return Response((files("ringlet.server") / "page" / name).read_bytes(), headers=_HEADERS, media_type=kind)
