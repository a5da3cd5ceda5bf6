"""Parses a request's JSON, within limits on its depth and its number of values."""

import json
import re
from typing import Any, NoReturn

from ringlet.server.dialects.errors import HttpError
from ringlet.server.dialects.request import Json

MAX_DEPTH = 64  # of the body's JSON, and so of any schema in it
# A parsed value takes up to 30 times its text's memory, so the body's size alone is too weak a limit.
MAX_CONTAINERS, MAX_VALUES = 1 << 19, 1 << 22

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")


def parse_body(body: bytes) -> Json:
    if not isinstance(value := parse_json(body), dict):
        raise HttpError(400, "The body is not a JSON object.")
    return value


def parse_json(body: bytes) -> object:
    if _has_too_many_values(body) and _has_too_many_values(_STRING.sub(b"", body)):
        raise HttpError(
            400,
            f"The body has over {MAX_VALUES:,} values or {MAX_CONTAINERS:,} objects and lists; send less.",
        )
    try:
        value = json.loads(body, parse_constant=_refuse_constant)
    except ValueError as error:
        raise HttpError(400, f"The body is not JSON: {error}.") from None
    except RecursionError:
        _refuse_depth()
    return _sanitized(value, MAX_DEPTH)


def _has_too_many_values(text: bytes) -> bool:
    return text.count(b"[") + text.count(b"{") > MAX_CONTAINERS or text.count(b",") > MAX_VALUES


def _sanitized(value: Any, depth: int) -> Any:
    """Limit the nesting depth, and replace lone surrogates (half an emoji, cut by JavaScript) by U+FFFD."""
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if not isinstance(value, dict | list):
        return value
    if not depth:
        _refuse_depth()
    if isinstance(value, dict):
        return {_sanitized(key, 0): _sanitized(item, depth - 1) for key, item in value.items()}
    if set(map(type, value)) <= {int, float}:  # Token ids need no visit each.
        return value
    return [_sanitized(item, depth - 1) for item in value]


def _refuse_depth() -> NoReturn:
    raise HttpError(400, f"The body nests deeper than {MAX_DEPTH} levels; flatten its schemas.") from None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it holds {name}")
