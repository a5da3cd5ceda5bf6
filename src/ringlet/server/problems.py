"""Failures as HTTP sees them, and the shape that each API gives them."""

import logging
from typing import Any

from pydantic import ValidationError

from ringlet.errors import ContextError, DeviceError, RingletError

Json = dict[str, Any]

log = logging.getLogger("ringlet.server")

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}


class HttpError(Exception):
    def __init__(self, status: int, message: str, overflow: ContextError | None = None) -> None:
        super().__init__(message)
        self.status, self.overflow = status, overflow
        self.type = _TYPES.get(status, "invalid_request_error")


def as_http_error(error: Exception) -> HttpError:
    match error:
        case HttpError():
            return error
        case ValidationError():
            deepest = max(error.errors(), key=lambda each: len(each["loc"]))
            path = ".".join(str(key) for key in deepest["loc"] if "[" not in str(key))  # not a union's arms
            return HttpError(400, f"{path or 'The body'}: {deepest['msg']}.")
        case ContextError():
            return HttpError(400, str(error), error)
        case RingletError():
            return HttpError(503 if isinstance(error, DeviceError) else 400, str(error))
    log.error("A request failed.", exc_info=error)
    return HttpError(500, "The server failed on this request. Its log has the cause.")


def openai_shape(error: HttpError) -> Json:
    """Agents compact their history when they meet this code, or these very words."""
    body: Json = {"message": str(error), "type": error.type, "param": None, "code": None}
    if overflow := error.overflow:
        body |= {
            "message": f"This model's maximum context length is {overflow.context} tokens, with the reply. "
            f"However, your messages resulted in {overflow.tokens} tokens. Reduce their length.",
            "code": "context_length_exceeded",
            "n_prompt_tokens": overflow.tokens,
            "n_ctx": overflow.context,
        }
    return {"error": body}


def anthropic_shape(error: HttpError) -> Json:
    message = str(error)
    if overflow := error.overflow:
        message = f"prompt is too long: {overflow.tokens} tokens > {overflow.context - 1} maximum"
    return {"type": "error", "error": {"type": error.type, "message": message}}


def shaped(error: HttpError, path: str) -> Json:
    return anthropic_shape(error) if path.startswith("/v1/messages") else openai_shape(error)
