"""The threads that prepare requests. Large bodies have their own, so small ones never wait behind them."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
LARGE_BODY_BYTES = 256 << 10

PARSER_SHARE, PARSER_BURST_SECONDS = 0.1, 0.1  # of one core; and the work that may precede a rest


class PacedThread:
    """One thread that rests between jobs. Parsing holds the GIL, which the engine's thread needs too."""

    def __init__(self) -> None:
        self._thread, self._rested_at = ThreadPoolExecutor(1, "parser"), 0.0

    async def run(self, work: Callable[[], T]) -> T:
        return await _run(self._thread, lambda: self._paced(work))

    def _paced(self, work: Callable[[], T]) -> T:
        time.sleep(max(self._rested_at - PARSER_BURST_SECONDS / PARSER_SHARE - time.monotonic(), 0))
        start, cpu_start = max(self._rested_at, time.monotonic()), time.thread_time()
        try:
            return work()
        finally:
            self._rested_at = start + (time.thread_time() - cpu_start) / PARSER_SHARE


_LARGE_BODIES = PacedThread()
_LARGE_PROMPTS = ThreadPoolExecutor(4, "prompt")


async def run_parser(parse: Callable[[], T], body_size: int) -> T:
    return await (_LARGE_BODIES.run(parse) if body_size > LARGE_BODY_BYTES else _run(None, parse))


async def run_prompter(build: Callable[[], T], body_size: int) -> T:
    return await _run(_LARGE_PROMPTS if body_size > LARGE_BODY_BYTES else None, build)


async def _run(threads: Executor | None, work: Callable[[], T]) -> T:
    """Run `work`, unless its client leaves while it is queued. None stands for asyncio's own threads."""
    return await asyncio.get_running_loop().run_in_executor(threads, work)
