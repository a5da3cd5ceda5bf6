"""Which model loads and which leaves. Each process here only says that it is ready, or fails."""

import asyncio
import sys
from contextlib import AsyncExitStack

import pytest

from ringlet.hub.catalog import Entry
from ringlet.server.dialects.errors import HttpError
from ringlet.server.router import pool as pools
from ringlet.server.router.process import MEMORY_ERROR_STATUS

READY = "import sys; print('Serving it at http://127.0.0.1:0', file=sys.stderr); sys.stdin.read()"
A, B, C, LARGE, BAD, STUCK = (
    Entry(name, "preset", None) for name in ("a", "b", "c", "large", "bad", "stuck")
)


def command(entry, beside_others):
    code = {
        "large": f"raise SystemExit({MEMORY_ERROR_STATUS})" if beside_others else READY,
        "bad": "raise SystemExit('error: It is damaged.')",
        "stuck": "input()",
    }.get(entry.name, READY)
    return [sys.executable, "-S", "-c", code]


def with_pool(test):
    async def run():
        pool = pools.ModelPool(command, 2)
        try:
            await asyncio.wait_for(test(pool), 60)
        finally:
            await pool.close()

    return lambda: asyncio.run(run())


async def use(pool, *entries, keep_alive=None):
    for entry in entries:
        async with pool.using(entry, keep_alive):
            pass


@with_pool
async def test_the_longest_unused_idle_model_leaves(pool):
    await use(pool, A, B, A, C)
    assert pool.instances.keys() == {"a", "c"}
    async with pool.using(A):
        await use(pool, C, B)
        assert pool.instances.keys() == {"a", "b"}


@with_pool
async def test_a_busy_model_finishes_its_replies_but_starves_nobody(pool):
    async with AsyncExitStack() as on_a, AsyncExitStack() as on_b:
        first = await on_a.enter_async_context(pool.using(A))
        await on_b.enter_async_context(pool.using(B))
        for_c = asyncio.create_task(use(pool, C))
        await asyncio.sleep(0.1)
        for_a = asyncio.create_task(use(pool, A))
        await asyncio.sleep(0.1)
        assert not (for_c.done() or for_a.done()) and first.status is None
        await on_a.aclose()
        await asyncio.gather(for_c, for_a)
        assert pool.instances.keys() == {"a", "b"} and first.status is not None


@with_pool
async def test_a_request_that_leaves_the_queue_evicts_nothing(pool):
    async with pool.using(A), pool.using(B):
        waiting = asyncio.create_task(use(pool, C))
        await asyncio.sleep(0.1)
        waiting.cancel()
        await use(pool, A)
    assert pool.instances.keys() == {"a", "b"}


@with_pool
async def test_only_a_lack_of_memory_evicts_below_the_limit(pool):
    await use(pool, A)
    with pytest.raises(HttpError, match=r"bad failed to load\. It is damaged"):
        await use(pool, BAD)
    assert pool.instances.keys() == {"a"}
    await use(pool, LARGE)
    assert pool.instances.keys() == {"large"}


@with_pool
async def test_keep_alive_unloads_an_idle_model(pool):
    await use(pool, B)
    await use(pool, A, keep_alive=0.05)
    while "a" in pool.instances:
        await asyncio.sleep(0.01)
    assert "b" in pool.instances


@with_pool
async def test_the_queue_and_a_loads_time_are_limited(pool):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pools, "LOAD_SECONDS", 0.1)
        patch.setattr(pools, "MAX_REPLIES", 1)
        errors = await asyncio.gather(use(pool, STUCK), use(pool, A), return_exceptions=True)
    assert [error.status for error in errors] == [503, 429]
    await use(pool, A)
