"""Sends one request to a model's process, on a connection of its own. Closing that aborts the reply."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import h11

from ringlet.server.dialects.errors import HttpError
from ringlet.server.router.process import ModelProcess

_OWN_HEADERS = (b"connection", b"content-length", b"date", b"server", b"transfer-encoding")


@dataclass
class Answer:
    status: int
    headers: list[tuple[bytes, bytes]]
    is_stream: bool
    chunks: AsyncIterator[bytes]  # Each holds whole events of a stream.

    async def read(self) -> bytes:
        return b"".join([chunk async for chunk in self.chunks])


@asynccontextmanager
async def call(process: ModelProcess, method: str, target: str, body: bytes = b"") -> AsyncIterator[Answer]:
    lost = HttpError(503, f"The process of {process.name} ended; send the request again.")
    headers = {"host": "127.0.0.1", "x-api-key": process.key, "content-length": str(len(body))}
    connection = h11.Connection(h11.CLIENT)
    try:
        reader, writer = await asyncio.open_connection("127.0.0.1", process.port)
    except OSError:
        raise lost from None

    async def next_event() -> h11.Event:
        try:
            while not isinstance(event := connection.next_event(), h11.Event):
                connection.receive_data(await reader.read(1 << 16))
        except (OSError, h11.RemoteProtocolError):
            raise lost from None
        return event

    async def chunks() -> AsyncIterator[bytes]:
        chunk = bytearray()
        while isinstance(event := await next_event(), h11.Data):
            chunk += event.data
            if event.chunk_end:
                yield bytes(chunk)
                chunk.clear()
        yield bytes(chunk)

    try:
        request = h11.Request(method=method, target=target, headers=[*headers.items()])
        writer.write(connection.send(request) + connection.send(h11.Data(body)))
        if not isinstance(head := await next_event(), h11.Response):
            raise lost
        kept = [(name, value) for name, value in head.headers if name not in _OWN_HEADERS]
        yield Answer(head.status_code, kept, b"transfer-encoding" in dict(head.headers), chunks())
    finally:
        writer.transport.abort()
