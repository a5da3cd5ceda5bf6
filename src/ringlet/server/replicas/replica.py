"""One replica: a Ray actor that loads the model and answers as the single-process server does."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from prometheus_client import Metric
from ray import serve
from starlette.responses import Response
from starlette.types import Message

from ringlet.llm.loaded_model import LoadedModel
from ringlet.server.dialects import Dialect
from ringlet.server.engine_client import load_in_process
from ringlet.server.errors import as_http_error, error_response
from ringlet.server.replicas.runtime import keep_replica_on_loopback
from ringlet.server.service import ServerConfig


@dataclass(frozen=True)
class ParsedRequest:
    path: str
    dialect: Dialect
    body_size: int
    prompt: str  # the fingerprint, under the name that Ray's router looks for


class Replica:
    def __init__(self, load: partial[LoadedModel], config: ServerConfig) -> None:
        keep_replica_on_loopback()
        engine = load.keywords["config"].updated()  # This machine's variables fill in what the user left out.
        self._client = load_in_process(partial(load, config=engine), config)
        self._client.service.is_replica = True

    async def name(self) -> str:
        return self._client.name

    async def query(self, *, route: str, body: bytes) -> Response:
        """Answer a query. Its arguments are keyword-only, so the router picks by load, not by prefix."""
        try:
            return await self._client.query(route, body)
        except Exception as error:
            return error_response(as_http_error(error), route)

    async def generate(self, request: ParsedRequest) -> AsyncIterator[list[Message]]:
        """Yield [] once the call has started and can be cancelled, then batches of ASGI messages."""
        outbox, silence = asyncio.Queue[Message | None](), asyncio.Queue[Message]()
        response = self._client.generate(lambda: request.dialect, request.body_size)
        scope = {"type": "http", "path": request.path}
        answering = asyncio.create_task(response(scope, silence.get, outbox.put))
        answering.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            yield []
            while first := await outbox.get():
                # Send all ready messages together, so that a status never arrives without its body.
                others = [outbox.get_nowait() for _ in range(outbox.qsize())]
                yield [first, *filter(None, others)]
                if None in others:
                    break
            await answering
        finally:
            answering.cancel()

    async def metrics(self) -> list[Metric]:
        labels = {"replica": serve.get_replica_context().replica_id.unique_id}
        families = list((await self._client.metrics()).collect())
        for family in families:
            family.samples = [sample._replace(labels=sample.labels | labels) for sample in family.samples]
        return families

    async def check_health(self) -> None:
        if not self._client.service.worker.alive:
            raise RuntimeError("The engine's thread has ended.")
