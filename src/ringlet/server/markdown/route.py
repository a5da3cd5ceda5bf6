"""`POST /markdown`, which the chat page calls.

The parser has a process of its own. It thus takes no GIL from the engine's thread, and can be ended when a
text sends one of Pygments' regular expressions into a long search.
"""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

from starlette.responses import Response

from ringlet.server.body import parse_body
from ringlet.server.dialects.errors import HttpError
from ringlet.server.dialects.request import Items, StrictModel

MAX_BYTES, MAX_SECONDS = 1 << 20, 10.0  # of one request

_THREAD = ThreadPoolExecutor(1, "markdown")


class MarkdownBody(StrictModel):
    texts: Items[str]


async def markdown(body: bytes) -> Response:
    if len(body) > MAX_BYTES:
        raise HttpError(413, f"The Markdown is over {MAX_BYTES >> 20} MiB; send less.")
    trees = await asyncio.get_running_loop().run_in_executor(_THREAD, _render, body)
    return Response(trees, media_type="application/json")


def _render(body: bytes) -> bytes:
    texts = MarkdownBody.model_validate(parse_body(body)).texts
    parser, answer = _parser(), b""
    assert parser.stdin and parser.stdout
    with suppress(OSError):
        parser.stdin.write(json.dumps([MAX_SECONDS, texts]).encode() + b"\n")
        parser.stdin.flush()
        answer = parser.stdout.readline()
    if not answer.endswith(b"\n"):
        _parser.cache_clear()
        parser.kill()
        parser.communicate()
        raise HttpError(422, f"The Markdown could not be parsed in {MAX_SECONDS:g} seconds; send less.")
    return answer


@cache
def _parser() -> "subprocess.Popen[bytes]":
    """Start the process, out of reach of the terminal's Ctrl-C. It ends when its stdin closes."""
    command = [sys.executable, "-P", "-m", "ringlet.server.markdown.tree"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
