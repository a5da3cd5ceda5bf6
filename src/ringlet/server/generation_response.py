"""Runs one generation request, and sends its response whole or as a stream."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ringlet.server.dialects.base import Dialect, Event
from ringlet.server.dialects.request import GenerationRequest, Json
from ringlet.server.errors import as_http_error, error_response
from ringlet.server.pictures import left_out_warning
from ringlet.server.service import ModelService
from ringlet.server.threads import run_parser, run_prompter
from ringlet.server.worker import Job

T = TypeVar("T")
_STREAM_HEADERS = {
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx would hold the stream back
}


class GenerationResponse(Response):
    """Generates a reply while it is being sent, so cancelling the call aborts the reply.

    `parse` runs off the event loop, and only if the queue has capacity.
    """

    def __init__(self, service: ModelService, parse: Callable[[], Dialect], body_size: int) -> None:
        super().__init__()
        self._service, self._parse, self._body_size = service, parse, body_size
        self._warning: Json = {}  # a field of the response, or of a stream's first event

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, dialect = self._service, None
        response: Response
        try:
            service.check_capacity()
            dialect, request = await run_parser(self._read, self._body_size)
            if answer := dialect.immediate_response():
                return await JSONResponse(answer)(scope, receive, send)
            tasks = await run_prompter(lambda: service.tasks(request), self._body_size)
            self._warning = left_out_warning(request.messages or [], sees=service.model.sees_pictures)
            await service.compile_grammars(tasks)
            with service.running(tasks) as job:
                await _next_change(job)  # before any headers, so that a rejected prompt gets its status
                dialect.begin(job.generations, service.model.tokenizer, service.config.reasoning_format)
                if dialect.streams:
                    await self._stream(dialect, job, send)
                    return
                while not job.finished:
                    await _next_change(job)
                _check(job)
            whole = dialect.full_response
            response = await asyncio.to_thread(lambda: JSONResponse(self._warned(whole())))
        except Exception as error:
            refusal = as_http_error(error)
            if dialect and dialect.streams and (events := dialect.encode(dialect.refusal_events(refusal))):
                response = Response(events, headers=_STREAM_HEADERS, media_type=dialect.stream_type)
            else:
                response = error_response(refusal, scope["path"])
        await response(scope, receive, send)

    def _warned(self, message: T) -> T | Json:
        if not (self._warning and isinstance(message, dict)):
            return message
        warning, self._warning = self._warning, {}
        return message | warning

    def _read(self) -> tuple[Dialect, GenerationRequest]:
        dialect = self._parse()
        dialect.store = None if self._service.is_replica else self._service.responses
        return dialect, dialect.to_request()

    async def _stream(self, dialect: Dialect, job: Job, send: Send) -> None:
        clock, interval = job.loop.time, self._service.config.ping_seconds
        due = clock() + interval

        def encode(events: Iterable[Event]) -> str:
            return dialect.encode(map(self._warned, events))

        async def write(text: str, more: bool = True) -> None:
            nonlocal due
            if text or not more:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
                due = clock() + interval

        headers = Headers({"content-type": dialect.stream_type} | _STREAM_HEADERS)
        await send({"type": "http.response.start", "status": 200, "headers": headers.raw})
        try:
            await write(encode(dialect.stream_start()))
            while not job.finished:
                await write(encode(dialect.new_events()))
                if clock() >= due:
                    await write(dialect.encode(dialect.keep_alive()) or ": ping\n\n")
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(due):
                        await _next_change(job)
            _check(job)
            last = encode([*dialect.new_events(), *dialect.stream_end()])
        except Exception as error:
            last = dialect.encode([dialect.error_event(as_http_error(error))])
        await write(last, more=False)


async def _next_change(job: Job) -> None:
    await job.changed.wait()
    job.changed.clear()
    _check(job)


def _check(job: Job) -> None:
    for error in job.error, *(generation.error for generation in job.generations):
        if error:
            raise error
