"""Serves the chat page's static files, which need no API key."""

from importlib.resources import files

from starlette.responses import Response

_FOLDER = files("ringlet.server") / "page"
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
FILES = {
    "/" + file.name.removesuffix("index.html"): (file, _TYPES[extension])
    for file in _FOLDER.iterdir()
    if (extension := file.name.rpartition(".")[2]) in _TYPES
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; base-uri 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def page_file(path: str) -> Response:
    file, kind = FILES[path]
    return Response(file.read_bytes(), headers=_HEADERS, media_type=kind)
