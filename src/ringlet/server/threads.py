"""The threads that prepare requests. Large bodies have their own, so small ones never wait behind them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
LARGE_BODY_BYTES = 256 << 10

_PARSERS = ThreadPoolExecutor(1, "parser")  # Parsing holds the GIL, which the engine's thread needs too.
_LARGE_PROMPTS = ThreadPoolExecutor(4, "prompt")


async def run_parser(parse: Callable[[], T], body_size: int) -> T:
    return await _run(_PARSERS if body_size > LARGE_BODY_BYTES else None, parse)


async def run_prompter(build: Callable[[], T], body_size: int) -> T:
    return await _run(_LARGE_PROMPTS if body_size > LARGE_BODY_BYTES else None, build)


async def _run(threads: Executor | None, work: Callable[[], T]) -> T:
    """Run `work`, unless its client leaves while it is queued. None stands for asyncio's own threads."""
    return await asyncio.get_running_loop().run_in_executor(threads, work)
