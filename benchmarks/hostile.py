"""Requests that once let one client harm the others. Each returns its outcome, which may start with FAULT."""

import json
import socket
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import httpx

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Say hi."}]
PATIENCE = 0.5  # seconds, after which a client that leaves has left


def _ask(client: httpx.Client, statuses: Collection[int], **fields: Any) -> str:
    status = client.post(CHAT, json={"messages": HELLO, "max_tokens": 16} | fields).status_code
    return "survived" if status in statuses else f"FAULT: status {status} for {', '.join(fields)}"


def chained_schema(client: httpx.Client, number: int) -> str:
    """Thousands of definitions, each of which refers to the next, overflow a recursive compiler's stack."""
    definitions: dict[str, Any] = {
        f"d{at}": {"type": "object", "properties": {"x": {"$ref": f"#/$defs/d{at + 1}"}}, "required": ["x"]}
        for at in range(5000)
    }
    schema = {"$ref": "#/$defs/d0", "$defs": definitions | {"d5000": {"const": number}}}
    return _ask(client, (400, 429), json_schema=schema)


def wrong_messages(client: httpx.Client, number: int) -> str:
    status = client.post(CHAT, content=b'{"messages": [' + b"1," * 999_999 + b"1]}").status_code
    return "survived" if status in (400, 429) else f"FAULT: status {status} for wrong messages"


def abandoned_schema(client: httpx.Client, number: int) -> str:
    properties = {f"p{number}_{at}": {"type": "string"} for at in range(5000)}
    with suppress(httpx.TimeoutException):
        body = {"messages": HELLO, "max_tokens": 16, "json_schema": {"properties": properties}}
        client.post(CHAT, json=body, timeout=PATIENCE)
    return "survived"


def slow_grammar(client: httpx.Client, number: int) -> str:
    """The grammar is ambiguous, so each mask has many parses to extend."""
    return _ask(client, (200, 400), grammar='root ::= s "\\u0001"\ns ::= s s | s s s | [a-z ]')


def long_bias(client: httpx.Client, number: int) -> str:
    return _ask(client, (200,), logit_bias=dict.fromkeys(map(str, range(_vocabulary(client))), 0.5))


def stalled_upload(client: httpx.Client, number: int) -> str:
    return _stall(client, b" " * (4 << 20), missing=1)


def unread_stream(client: httpx.Client, number: int) -> str:
    body = {"messages": HELLO, "stream": True, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    return _stall(client, json.dumps(body).encode(), missing=0)


def _stall(client: httpx.Client, body: bytes, missing: int) -> str:
    url = client.base_url
    head = f"POST {CHAT} HTTP/1.1\r\nhost: {url.host}\r\ncontent-length: {len(body) + missing}\r\n\r\n"
    with socket.create_connection((url.host, url.port or 80), timeout=300) as connection:
        with suppress(ConnectionError):  # The server may refuse it first.
            connection.sendall(head.encode() + body)
        time.sleep(PATIENCE)
    return "survived"


def _vocabulary(client: httpx.Client) -> int:
    size: int = client.get("/v1/models").json()["data"][0]["meta"]["n_vocab"]
    return size


KINDS: list[Callable[[httpx.Client, int], str]] = [
    chained_schema,
    wrong_messages,
    abandoned_schema,
    slow_grammar,
    long_bias,
    stalled_upload,
    unread_stream,
]
