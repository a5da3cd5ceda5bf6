"""`EngineClient`, through which the routes reach a model, and its in-process implementation."""

import asyncio
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Protocol

from prometheus_client.registry import Collector
from starlette.responses import JSONResponse, Response

from ringlet.llm.loaded_model import LoadedModel
from ringlet.server.body import parse_body
from ringlet.server.dialects import Dialect
from ringlet.server.errors import log_to_stderr
from ringlet.server.generation_response import GenerationResponse
from ringlet.server.lora_adapters import SET_SCALES, set_scales
from ringlet.server.pooling import POOLING_ROUTES, prepare
from ringlet.server.queries import GETS, POSTS
from ringlet.server.service import ModelService, ServerConfig
from ringlet.server.threads import run_parser, run_prompter


class EngineClient(Protocol):
    name: str  # the model's name in responses

    async def query(self, route: str, body: bytes) -> Response:
        """Answer without generating: `SET_SCALES`, or one of `GETS`, `POSTS` or `POOLING_ROUTES`."""

    def generate(self, parse: Callable[[], Dialect], body_size: int) -> Response: ...

    async def metrics(self) -> Collector: ...


class InprocClient:
    def __init__(self, service: ModelService) -> None:
        self.service, self.name = service, service.name

    async def query(self, route: str, body: bytes) -> Response:
        if route in ("/api/tags", "/api/ps"):  # The first call reads the file's header.
            return JSONResponse(await asyncio.to_thread(GETS[route], self.service))
        if route in GETS:
            return JSONResponse(GETS[route](self.service))
        if route == SET_SCALES:
            return JSONResponse(await run_parser(lambda: set_scales(self.service, body), len(body)))
        fields = await run_parser(lambda: parse_body(body), len(body))
        if route in POOLING_ROUTES:
            call = await run_prompter(lambda: prepare(route, self.service, fields), len(body))
            await self.service.pool(call.batch)
            return await run_prompter(call.response, call.batch.outputs.nbytes)
        return await run_prompter(lambda: JSONResponse(POSTS[route](self.service, fields)), len(body))

    def generate(self, parse: Callable[[], Dialect], body_size: int) -> Response:
        return GenerationResponse(self.service, parse, body_size)

    async def metrics(self) -> Collector:
        return self.service.metrics.registry


def load_in_process(load: Callable[[], LoadedModel], config: ServerConfig) -> InprocClient:
    """Load the model, and set this process's logging and thread switch interval for serving."""
    gc.freeze()  # A large body sets off full collections, which would scan all of PyTorch with the GIL held.
    sys.setswitchinterval(0.001)  # the engine's thread must not wait 5 ms for the event loop's
    service = ModelService(load(), config)
    gc.collect()  # The command has put its first collection off, and no request should pay for that.
    log_to_stderr()
    return InprocClient(service)


@contextmanager
def in_process(load: Callable[[], LoadedModel], config: ServerConfig) -> Iterator[EngineClient]:
    local = load_in_process(load, config)
    with closing(local.service.worker):
        yield local
