"""`RelayResponse` passes a request to a model's process, and its answer back as it arrives."""

from contextlib import AbstractAsyncContextManager

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ringlet.server.body import parse_body
from ringlet.server.dialects import DIALECTS
from ringlet.server.dialects.errors import HttpError
from ringlet.server.errors import as_http_error, error_response
from ringlet.server.router.process import ModelProcess
from ringlet.server.router.upstream import Answer, call
from ringlet.server.threads import run_parser


class RelayResponse(Response):
    def __init__(
        self, using: AbstractAsyncContextManager[ModelProcess], method: str, target: str, body: bytes
    ) -> None:
        super().__init__()
        self._using, self._method, self._target, self._body = using, method, target, body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with (
                self._using as process,
                call(process, self._method, self._target, self._body) as answer,
            ):
                if answer.is_stream:
                    return await self._stream(answer, send)
                response = Response(await answer.read(), answer.status)
                response.raw_headers += answer.headers
        except Exception as error:
            response = error_response(as_http_error(error), scope["path"])
        await response(scope, receive, send)

    async def _stream(self, answer: Answer, send: Send) -> None:
        await send({"type": "http.response.start", "status": answer.status, "headers": answer.headers})
        events, last = 0, b""
        try:
            async for chunk in answer.chunks:
                events += chunk.count(b"\ndata: ")
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        except HttpError as error:
            lost = error
            last = await run_parser(lambda: self._error_event(lost, events), len(self._body))
        await send({"type": "http.response.body", "body": last})

    def _error_event(self, error: HttpError, events: int) -> bytes:
        dialect = DIALECTS[self._target](parse_body(self._body), "")
        dialect.numbered_events = events
        return dialect.encode([dialect.error_event(error)]).encode()
