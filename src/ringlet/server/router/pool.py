"""`ModelPool` decides which models are loaded.

Loads take turns, in the order of their first requests. To make room, the idle model that was longest unused
leaves. If all are busy, that one drains: it finishes its replies, and its new requests wait for a later turn.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from ringlet.hub.catalog import Entry
from ringlet.server.dialects.errors import HttpError
from ringlet.server.errors import log
from ringlet.server.router.process import MEMORY_ERROR_STATUS, ModelProcess
from ringlet.server.service import MAX_REPLIES

LOAD_SECONDS = 1800  # A load may download and convert, but one that hangs must not block the others for ever.

# Gives a model's command line. The second argument says whether other models are loaded.
Command = Callable[[Entry, bool], Sequence[str]]


@dataclass(eq=False)
class Instance:
    """One stay of a model in memory, from its wait for a turn to the end of its process."""

    entry: Entry
    process: ModelProcess | None = None
    users: int = 0  # requests that it is answering, or that wait for its load
    used_at: float = field(default_factory=time.monotonic)
    keep_alive: float = math.inf  # idle seconds before it leaves
    preloaded: bool = False  # whether it loads even if no request waits
    loaded: bool = False
    leaving: bool = False  # It takes no new request, and stops once it is idle.
    error: HttpError | None = None

    @property
    def seconds_left(self) -> float:
        return self.keep_alive - (0 if self.users else time.monotonic() - self.used_at)


class ModelPool:
    def __init__(self, command: Command, max_models: int) -> None:
        """A `max_models` of 0 sets no limit."""
        self.instances: dict[str, Instance] = {}
        self.exit_statuses: dict[str, int] = {}  # of the models whose last process failed
        self.max_models, self.requests = max_models, 0
        self.command, self._turn, self._change = command, asyncio.Lock(), asyncio.Event()
        self._draining: Instance | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def using(self, entry: Entry, keep_alive: float | None = None) -> AsyncIterator[ModelProcess]:
        """Yield the model's process, loading it if need be. It stays until the block ends."""
        if self.requests >= MAX_REPLIES:
            raise HttpError(429, f"The queue of {MAX_REPLIES} requests is full; try again shortly.")
        self.requests += 1
        instance = None
        try:
            while (old := self.instances.get(entry.name)) and (old.leaving or old is self._draining):
                await self._changed()
            instance = self._instance(entry)
            instance.users, instance.used_at = instance.users + 1, time.monotonic()
            if keep_alive is not None:
                instance.keep_alive = keep_alive
            while not instance.loaded:
                if instance.error:
                    raise instance.error
                await self._changed()
            assert instance.process
            yield instance.process
        finally:
            self.requests -= 1
            if instance:
                instance.users, instance.used_at = instance.users - 1, time.monotonic()
                if not instance.users:
                    self._notify()

    def preload(self, entry: Entry) -> None:
        self._instance(entry).preloaded = True

    async def unload(self, name: str) -> None:
        """Let a model finish its replies and leave. If it has none, wait until it is gone."""
        if instance := self.instances.get(name):
            instance.leaving = True
            self._notify()
            while self.instances.get(name) is instance and instance.process and not instance.users:
                await self._changed()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _instance(self, entry: Entry) -> Instance:
        if entry.name not in self.instances:
            self.instances[entry.name] = instance = Instance(entry)
            self._tasks.add(task := asyncio.create_task(self._run(instance)))
            task.add_done_callback(self._tasks.discard)
        return self.instances[entry.name]

    async def _run(self, instance: Instance) -> None:
        name = instance.entry.name
        try:
            async with self._turn:
                await self._load(instance)
            while instance.loaded and instance.process and instance.process.status is None:
                if not instance.users and (instance.leaving or instance.seconds_left <= 0):
                    log.info("Unloading %s.", name)
                    break
                await self._changed(math.inf if instance.users else instance.seconds_left)
        except (HttpError, OSError, ValueError) as cause:
            instance.error = HttpError(503, f"{name} failed to load. {cause}")
        finally:
            instance.leaving = True
            try:
                if instance.process:
                    if status := instance.process.status:
                        self.exit_statuses[name] = status
                        log.error("The process of %s ended with status %d.", name, status)
                    await instance.process.stop()
            finally:
                del self.instances[name]
                self._notify()

    async def _load(self, instance: Instance) -> None:
        """Load a model, and evict others for as long as it finds too little memory."""
        name, most = instance.entry.name, self.max_models or math.inf
        while True:
            await self._evict_until(most - 1, instance)
            if not _is_wanted(instance):
                return
            log.info("Loading %s.", name)
            self.exit_statuses.pop(name, None)
            others, deadline = len(self._resident()), time.monotonic() + LOAD_SECONDS
            command = self.command(instance.entry, others > 0)
            instance.process = process = await ModelProcess.start(name, command, self._notify)
            while process.status is None and process.port is None:
                if instance.leaving and not instance.users:
                    return
                if time.monotonic() >= deadline:
                    raise HttpError(503, f"It was not ready in {LOAD_SECONDS} seconds.")
                await self._changed(deadline - time.monotonic())
            if process.status is None:
                instance.loaded, instance.used_at = True, time.monotonic()
                return self._notify()
            if process.status != MEMORY_ERROR_STATUS or not others:
                raise HttpError(503, process.last_error or f"Its process ended with status {process.status}.")
            most, instance.process = others, None

    async def _evict_until(self, count: float, newcomer: Instance) -> None:
        try:
            while len(resident := self._resident()) > count and _is_wanted(newcomer):
                if not (idle := [each for each in resident if not each.users]):
                    if self._draining not in resident:
                        self._draining = min(resident, key=_eviction_order)
                elif not (evicted := min(idle, key=_eviction_order)).leaving:
                    evicted.leaving = True
                    self._notify()
                await self._changed()
        finally:
            self._draining = None
            self._notify()

    def _resident(self) -> list[Instance]:
        return [instance for instance in self.instances.values() if instance.loaded]

    def _notify(self) -> None:
        self._change.set()
        self._change = asyncio.Event()

    async def _changed(self, seconds: float = math.inf) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(None if math.isinf(seconds) else seconds):
                await self._change.wait()


def _is_wanted(instance: Instance) -> bool:
    return instance.users > 0 or (instance.preloaded and not instance.leaving)


def _eviction_order(instance: Instance) -> tuple[bool, float]:
    return not instance.leaving, instance.used_at
