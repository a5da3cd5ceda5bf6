"""uvicorn's HTTP connection, with a limit on each wait for the client."""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 900  # It stays under the usual limit of 1,024 open files.
# This is longer than clients' own idle limits, or a request could race with its connection's closing.
IDLE_SECONDS = 120
SEND_SECONDS = 60
SHUTDOWN_SECONDS = 20


class BoundedConnection(H11Protocol):
    """Drops a client that sends no request, stops reading, or outlasts a shutdown.

    The application then sees a disconnect, and aborts the request.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self.idle_since = self.loop.time()

    @property
    def is_idle(self) -> bool:
        """Whether no request is being answered. Part of one's headers may have arrived."""
        return self.cycle is None or self.cycle.response_complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_request()
        if len(self.connections) > MAX_CONNECTIONS:
            everyone = cast(set[BoundedConnection], self.connections)
            awaited = (each for each in everyone if each.is_idle or each.cycle.more_body)
            oldest = min(awaited, key=lambda each: each.idle_since)
            self.connections.discard(oldest)
            oldest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        while self._timers:
            self._timers.popitem()[1].cancel()

    def on_response_complete(self) -> None:
        self._await_request()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._timers["send"] = self.loop.call_later(SEND_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._timers.pop("send").cancel()

    def shutdown(self) -> None:
        super().shutdown()
        self._timers["shutdown"] = self.loop.call_later(SHUTDOWN_SECONDS, self.transport.abort)

    def _await_request(self) -> None:
        """Start the idle timer. uvicorn's own starts only after a response, and any byte stops it."""
        if earlier := self._timers.get("idle"):
            earlier.cancel()
        self.idle_since = self.loop.time()
        self._timers["idle"] = self.loop.call_later(IDLE_SECONDS, self._drop_if_idle)

    def _drop_if_idle(self) -> None:
        if self.is_idle:
            self.transport.abort()
