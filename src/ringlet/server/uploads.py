"""Receives request bodies, within limits on their size, their time and their sum."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from starlette.requests import Request

from ringlet.server.dialects.errors import HttpError

MAX_BODY_BYTES = 32 << 20
MAX_HELD_BYTES = 256 << 20  # in the bodies of all requests that are not yet answered
SMALL_BODY_BYTES = 64 << 10  # A body up to this size is never refused for the sake of others.
STALL_SECONDS, BODY_SECONDS = 30, 300  # for each piece of a body, and for all of it


@dataclass(eq=False)
class _Upload:
    timeout: asyncio.Timeout
    size: int = 0
    evicted: bool = False


class Uploads:
    """When the bodies together are too large, the largest that is still arriving gives way."""

    def __init__(self) -> None:
        self.held_bytes = 0
        self._arriving: set[_Upload] = set()

    @asynccontextmanager
    async def holding(self, request: Request) -> AsyncIterator[bytes]:
        """Yield the request's body, which counts as held until the block ends."""
        upload = _Upload(asyncio.timeout(STALL_SECONDS))
        try:
            yield await self._receive(request, upload)
        finally:
            self.held_bytes -= upload.size

    async def _receive(self, request: Request, upload: _Upload) -> bytes:
        _check_size(int(request.headers.get("content-length", 0)))
        clock, body = asyncio.get_running_loop().time, bytearray()
        deadline = clock() + BODY_SECONDS
        self._arriving.add(upload)
        try:
            async with upload.timeout:
                async for piece in request.stream():
                    body += piece
                    _check_size(len(body))
                    self._count(upload, len(piece))
                    if upload.evicted:
                        raise TimeoutError
                    upload.timeout.reschedule(min(clock() + STALL_SECONDS, deadline))
            return bytes(body)
        except TimeoutError:
            if upload.evicted:
                raise HttpError(429, "The server holds too many large bodies; try again shortly.") from None
            raise HttpError(408, "The body arrived too slowly; send it again.") from None
        finally:
            self._arriving.discard(upload)
            body.clear()  # An exception's traceback would keep the bytes.

    def _count(self, upload: _Upload, size: int) -> None:
        if upload.evicted:
            return
        upload.size += size
        self.held_bytes += size
        if self.held_bytes > MAX_HELD_BYTES:
            largest = max(self._arriving, key=lambda each: each.size)
            if largest.size > SMALL_BODY_BYTES:
                self.held_bytes -= largest.size
                largest.size, largest.evicted = 0, True
                if not largest.timeout.expired():
                    largest.timeout.reschedule(0)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HttpError(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB; send less.")
