"""The thread that steps the engine. The event loop submits jobs, and is woken when they have new tokens."""

import asyncio
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from ringlet.errors import RingletError
from ringlet.llm.generation import Generation, GenerationTask
from ringlet.llm.loaded_model import LoadedModel
from ringlet.llm.pooling import PoolingBatch
from ringlet.server.dialects.errors import HttpError
from ringlet.server.errors import log


@dataclass(eq=False)
class Job:
    """One request's tasks, created in the event loop. `changed` first fires on submission or on error."""

    tasks: Sequence[GenerationTask]
    generations: list[Generation] = field(default_factory=list)
    batch: PoolingBatch | None = None  # texts to embed or rerank, in place of tasks
    error: Exception | None = None
    aborted: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    progress: int = -1  # tokens read and written plus finished replies, at the last notification

    @property
    def finished(self) -> bool:
        if self.batch:
            return self.batch.finished
        return all(generation.finish_reason for generation in self.generations)


class EngineWorker:
    """Runs the engine loop. After `idle_seconds` without a job, it unloads the model until the next one."""

    def __init__(self, model: LoadedModel, idle_seconds: float | None, wake: Callable[[], None]) -> None:
        self.asleep = False
        self._driver, self._idle_seconds, self._wake = model.driver, idle_seconds, wake
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._jobs: list[Job] = []
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, job: Job) -> None:
        self._inbox.put(job)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()
        self._driver.close()

    def _work(self) -> None:
        while True:
            while not (self._jobs and self._inbox.empty()):
                self._save_until_a_job_comes()
                try:
                    job = self._inbox.get(timeout=None if self.asleep else self._idle_seconds)
                except queue.Empty:
                    self.asleep = True
                    self._driver.close()
                    log.info("Idle: the model's memory is free until the next request.")
                    continue
                if job is None:
                    return
                self._start(job)
            self._step()

    def _save_until_a_job_comes(self) -> None:
        try:
            while self._inbox.empty() and not self._jobs and self._driver.save_while_idle():
                pass
        except Exception:  # This thread must live on.
            log.exception("Saving the prefix cache failed.")

    def _start(self, job: Job) -> None:
        try:
            if self.asleep:
                self._wake_up()
                self.asleep = False
            if job.batch:
                self._driver.submit_pooling(job.batch)
            for task in job.tasks:
                job.generations.append(self._driver.submit(task))
        except Exception as error:
            job.error = error
        self._jobs.append(job)
        _notify([job])

    def _wake_up(self) -> None:
        try:
            self._wake()
        except RingletError as error:  # The request is not at fault, so this is no 400.
            self._driver.close()
            log.error("The model cannot wake: %s", error)
            raise HttpError(503, str(error)) from None

    def _step(self) -> None:
        self._drop_aborted()
        try:
            self._driver.advance()
        except Exception as error:
            # Fail only the newest started job; the others resume. A repeated failure takes the next newest.
            started = [
                j for j in self._jobs if any(g.request.num_cached_tokens is not None for g in j.generations)
            ]
            for job in (started or self._jobs)[-1:]:
                job.error = error
        changed = []
        for job in self._jobs:
            progress = sum(
                g.processed_tokens + len(g.tokens) + bool(g.finish_reason) for g in job.generations
            )
            if job.error or job.finished or progress != job.progress:
                job.progress = progress
                changed.append(job)
        _notify(changed)
        self._jobs = [job for job in self._jobs if not job.finished]

    def _drop_aborted(self) -> None:
        for job in [job for job in self._jobs if job.aborted or job.error]:
            self._jobs.remove(job)
            if job.batch:
                job.batch.aborted = True
            for generation in job.generations:
                generation.aborted = True


def _notify(jobs: list[Job]) -> None:
    """Wake the jobs' waiters, with one call into the event loop per step."""

    def set_all() -> None:
        for job in jobs:
            job.changed.set()

    if jobs:
        with suppress(RuntimeError):  # the loop has closed
            jobs[0].loop.call_soon_threadsafe(set_all)
