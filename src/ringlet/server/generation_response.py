"""Runs one generation request, and sends its response whole or as server-sent events (SSE)."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ringlet.llm.generation import GenerationTask
from ringlet.server.dialects.base import Dialect, Event
from ringlet.server.errors import as_http_error, error_response
from ringlet.server.service import ModelService
from ringlet.server.worker import Job

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the stream back
]


class CancellableResponse(Response, ABC):
    """A response that does its work while being sent, and is cancelled when the client disconnects."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        tasks = asyncio.create_task(self._answer(scope, receive, send)), asyncio.create_task(client_leaves())
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()

    @abstractmethod
    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None: ...


class GenerationResponse(CancellableResponse):
    """Generates a reply. `parse` runs off the event loop, and only if the queue has capacity."""

    def __init__(self, service: ModelService, parse: Callable[[], Dialect]) -> None:
        super().__init__()
        self._service, self._parse = service, parse

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        try:
            service.check_capacity()
            dialect, tasks = await asyncio.to_thread(self._read)
            with service.running(tasks) as job:
                await _next_change(job)  # before any headers, so that a rejected prompt gets its status
                dialect.begin(job.generations, service.model.tokenizer, service.config.reasoning_format)
                if dialect.streams:
                    await self._stream(dialect, job, send)
                    return
                while not job.finished:
                    await _next_change(job)
                _check(job)
            response = await asyncio.to_thread(lambda: JSONResponse(dialect.full_response()))
        except Exception as error:
            response = error_response(as_http_error(error), scope["path"])
        await response(scope, receive, send)

    def _read(self) -> tuple[Dialect, list[GenerationTask]]:
        dialect = self._parse()
        return dialect, self._service.tasks(dialect.to_request())

    async def _stream(self, dialect: Dialect, job: Job, send: Send) -> None:
        clock, interval = job.loop.time, self._service.config.ping_seconds
        due = clock() + interval

        async def write(text: str, more: bool = True) -> None:
            nonlocal due
            if text or not more:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
                due = clock() + interval

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            await write(format_sse(dialect.stream_start()))
            while not job.finished:
                await write(format_sse(dialect.new_events()) or ": ping\n\n" * (clock() >= due))
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(due):
                        await _next_change(job)
            _check(job)
            last = format_sse([*dialect.new_events(), *dialect.stream_end()])
        except Exception as error:
            last = format_sse([dialect.error_event(as_http_error(error))])
        await write(last, more=False)


async def _next_change(job: Job) -> None:
    await job.changed.wait()
    job.changed.clear()
    _check(job)


def _check(job: Job) -> None:
    for error in job.error, *(generation.error for generation in job.generations):
        if error:
            raise error


def format_sse(events: Iterable[Event]) -> str:
    """Format events as SSE. An event's `type`, if any, becomes its SSE name."""
    return "".join(
        f"data: {event}\n\n"
        if isinstance(event, str)
        else f"event: {event.get('type')}\n" * ("type" in event) + f"data: {json.dumps(event)}\n\n"
        for event in events
    )
