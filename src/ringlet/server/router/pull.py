"""Answers /api/pull with a `ringlet pull` process, which is stopped if its client leaves."""

import asyncio
import json
import subprocess
import sys
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ringlet.hub.locate import hub_name
from ringlet.server.router.registry import checked_name

MAX_DOWNLOADS = 4


class Downloads:
    def __init__(self) -> None:
        self._running = 0

    def response(self, name: object, streams: bool) -> Response:
        return _PullResponse(self._lines(hub_name(checked_name(name))), streams)

    async def _lines(self, name: str) -> AsyncGenerator[bytes]:
        """Yield Ollama's lines of progress. The last has the status `success`, or an `error`."""
        if self._running >= MAX_DOWNLOADS:
            yield _error(f"{MAX_DOWNLOADS} downloads are running; try again when one has ended.")
            return
        self._running += 1
        try:
            command = sys.executable, "-P", "-m", "ringlet", "pull", "--json", name
            process = await asyncio.create_subprocess_exec(
                *command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
            try:
                assert process.stdout
                cause = "The download failed."
                async for line in process.stdout:
                    if line.startswith(b'{"status"'):
                        yield line
                    elif line.startswith(b"error: "):
                        cause = line.removeprefix(b"error: ").decode(errors="replace").strip()
                if await process.wait():
                    yield _error(cause)
            finally:
                with suppress(ProcessLookupError):
                    process.terminate()
        finally:
            self._running -= 1


class _PullResponse(Response):
    def __init__(self, lines: AsyncGenerator[bytes], streams: bool) -> None:
        super().__init__()
        self._lines, self._streams = lines, streams

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._lines) as lines:
            if not self._streams:
                last = json.loads([line async for line in lines][-1])
                return await JSONResponse(last, 500 if "error" in last else 200)(scope, receive, send)
            headers = [(b"content-type", b"application/x-ndjson")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            async for line in lines:
                await send({"type": "http.response.body", "body": line, "more_body": True})
            await send({"type": "http.response.body"})


def _error(message: str) -> bytes:
    return json.dumps({"error": message}).encode() + b"\n"
