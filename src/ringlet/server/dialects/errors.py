"""`HttpError`, and its JSON body in each API."""

from ringlet.errors import ContextError
from ringlet.server.dialects.request import Json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    501: "not_supported_error",
    503: "api_error",
}


class HttpError(Exception):
    def __init__(self, status: int, message: str, overflow: ContextError | None = None) -> None:
        super().__init__(message if len(message) <= 2000 else f"{message[:1000]} ... {message[-1000:]}")
        self.status, self.overflow = status, overflow
        self.type = _TYPES.get(status, "invalid_request_error")


def openai_error(error: HttpError) -> Json:
    """Return OpenAI's error body. Agents compact their history on this exact code or wording."""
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


def ollama_error(error: HttpError) -> Json:
    return {"error": str(error)}


def anthropic_error(error: HttpError) -> Json:
    message = str(error)
    if overflow := error.overflow:
        message = f"prompt is too long: {overflow.tokens} tokens > {overflow.context - 1} maximum"
    return {"type": "error", "error": {"type": error.type, "message": message}}
