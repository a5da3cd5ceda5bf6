"""The `EngineClient` for replicas: parses each request, and relays a replica's response."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from prometheus_client import Metric
from prometheus_client.registry import Collector
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ringlet.server.dialects import Dialect
from ringlet.server.dialects.errors import HttpError
from ringlet.server.errors import as_http_error, error_response
from ringlet.server.queries import GETS
from ringlet.server.replicas.fingerprint import fingerprint
from ringlet.server.replicas.replica import ParsedRequest
from ringlet.server.threads import run_parser

_TIMEOUT_SECONDS = 10  # for routes that a replica answers at once, such as /health


class Ingress:
    def __init__(self, replicas: DeploymentHandle[Any]) -> None:
        self._replicas = replicas
        self._generate = replicas.options(method_name="generate", stream=True)
        self.name: str = replicas.name.remote().result()

    async def query(self, route: str, body: bytes) -> Response:
        with _as_http_errors():
            async with asyncio.timeout(_TIMEOUT_SECONDS if route in GETS else None):
                response: Response = await self._replicas.query.remote(route=route, body=body)
        return response

    def generate(self, parse: Callable[[], Dialect], body_size: int) -> Response:
        return RelayResponse(self._generate, parse, body_size)

    async def metrics(self) -> Collector:
        with _as_http_errors():
            asked = self._replicas.broadcast("metrics")
            reports = await asked.results_async(timeout_s=_TIMEOUT_SECONDS, return_exceptions=True)
        return MergedMetrics(family for report in reports if isinstance(report, list) for family in report)


class RelayResponse(Response):
    def __init__(self, generate: DeploymentHandle[Any], parse: Callable[[], Dialect], body_size: int) -> None:
        super().__init__()
        self._generate, self._parse, self._body_size = generate, parse, body_size

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = False
        try:
            request = await run_parser(lambda: self._read(scope["path"]), self._body_size)
            async with self._calling(request) as answer:
                async for messages in answer:
                    begun = True
                    for message in messages:
                        # Count events, so that an error event would get the next sequence number.
                        request.dialect.numbered_events += message.get("body", b"").count(b"\ndata: ")
                        await send(message)
                    if message["type"] == "http.response.body" and not message.get("more_body"):
                        return
        except Exception as error:
            if begun:
                last = request.dialect.encode([request.dialect.error_event(as_http_error(error))])
                await send({"type": "http.response.body", "body": last.encode()})
            else:
                await error_response(as_http_error(error), scope["path"])(scope, receive, send)

    @asynccontextmanager
    async def _calling(self, request: ParsedRequest) -> AsyncIterator[AsyncIterator[list[Message]]]:
        """Call a replica. Cancelling waits until the call has started, or Ray could lose it."""

        def cancel(started: asyncio.Future[object]) -> None:
            if not started.cancelled() and not started.exception():
                answer.cancel()

        with _as_http_errors():
            answer: Any = self._generate.remote(request)
            started = asyncio.ensure_future(anext(answer))
            try:
                await asyncio.shield(started)
                yield answer
            except asyncio.CancelledError:
                started.add_done_callback(cancel)
                raise

    def _read(self, path: str) -> ParsedRequest:
        dialect = self._parse()
        return ParsedRequest(path, dialect, self._body_size, fingerprint(dialect.to_request()))


class MergedMetrics(Collector):
    """Merges the replicas' metrics, since Prometheus needs all samples of one name together."""

    def __init__(self, families: Iterable[Metric]) -> None:
        self._families: dict[str, Metric] = {}
        for family in families:
            if (first := self._families.setdefault(family.name, family)) is not family:
                first.samples += family.samples

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


@contextmanager
def _as_http_errors() -> Iterator[None]:
    try:
        yield
    except BackPressureError:
        raise HttpError(429, "The queue for the replicas is full; try again shortly.") from None
    except (DeploymentUnavailableError, TimeoutError):
        raise HttpError(503, "No replica is ready; try again shortly.") from None
    except RayActorError:
        raise HttpError(503, "The replica that had this request was lost; send it again.") from None
