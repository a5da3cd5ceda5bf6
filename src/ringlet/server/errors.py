"""Maps exceptions to HTTP error responses."""

import logging
import re

from pydantic import ValidationError
from starlette.responses import JSONResponse

from ringlet.errors import ContextError, DeviceError, RingletError
from ringlet.server.dialects.errors import HttpError, anthropic_error, ollama_error, openai_error

log = logging.getLogger("ringlet.server")
# It lists the names, since `--api-prefix /api` puts the other routes under /api too.
_OLLAMA_PATH = re.compile(r"/api/(chat|generate|embed\w*|tags|show|ps|version|pull|push|create|copy|delete)$")
_HEADERS = {408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


def log_to_stderr() -> None:
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False  # Ray gives the root logger a handler too


def as_http_error(error: Exception) -> HttpError:
    match error:
        case HttpError():
            return error
        case ValidationError():
            deepest = max(error.errors(), key=lambda each: len(each["loc"]))
            path = ".".join(str(key) for key in deepest["loc"] if "[" not in str(key))  # skip union labels
            return HttpError(400, f"{path or 'The body'}: {deepest['msg']}.")
        case ContextError():
            return HttpError(400, str(error), error)
        case RingletError():
            return HttpError(503 if isinstance(error, DeviceError) else 400, str(error))
    log.error("A request failed.", exc_info=error)
    return HttpError(500, "The server failed on this request. Its log has the cause.")


def error_response(error: HttpError, path: str) -> JSONResponse:
    shape = anthropic_error if "/v1/messages" in path else openai_error
    body = ollama_error(error) if _OLLAMA_PATH.search(path) else shape(error)
    return JSONResponse(body, error.status, _HEADERS.get(error.status))
