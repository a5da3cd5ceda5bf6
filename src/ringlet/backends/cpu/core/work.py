"""The native loops in which threads share a table of launches.

Thread `t` owns task `t` of every launch, so a short launch costs each thread only one contended write.
Further tasks go to whoever is free, and so does the task of an owner that is late.
"""

from typing import Any, NamedTuple

from ringlet.backends.cpu.core.kernel import inline, jit
from ringlet.backends.cpu.core.values import Pointer
from ringlet.backends.cpu.core.vector import (
    atomic_add,
    atomic_load,
    atomic_max,
    atomic_store,
    call_entry,
    prefetch_far,
)

LINE = 128  # bytes between counters; some processors fetch cache lines in pairs
POSTED, BUSY = 0, LINE  # On the board are the last job's address, and the count of helpers inside a job.
PATIENCE = 1 << 11  # looks at a counter before a thread takes the tasks of late owners
MAX_SPINS = 1 << 14  # looks before it also yields its core between two
MAX_IDLE_LOOKS = MAX_SPINS + 2048  # After about a millisecond without a job, a helper goes to sleep.
MAX_PREFETCH = 256 << 10  # bytes; the L2 cache holds them


class Row(NamedTuple):
    """A launch, as int64s. The last four describe the next weights that any launch streams."""

    entry: int
    packed: int
    tasks: int
    tasks_so_far: int  # this launch's included
    weights: int
    tiles: int
    tile_bytes: int
    shares: int  # the tasks among which the tiles are divided


ROW_BYTES = 8 * len(Row._fields)


class Job(NamedTuple):
    threads: int  # This comes first, since `assist` reads it.
    table: Any
    launches: int
    counters: Any  # Lines of zeros: for the finished tasks, for each thread, and for each launch.
    scratch: Any
    scratch_stride: int
    yield_core: int  # the address of the system's function


@inline
def _row_at(at: int) -> Row:
    entry, packed, tasks = atomic_load(at), atomic_load(at + 8), atomic_load(at + 16)
    stream = atomic_load(at + 32), atomic_load(at + 40), atomic_load(at + 48), atomic_load(at + 56)
    return Row(entry, packed, tasks, atomic_load(at + 24), stream[0], stream[1], stream[2], stream[3])


@inline
def _run_own(row: Row, job: Job, launch: int, owner: int, scratch: Pointer) -> int:
    """Run the owner's task unless it is taken. The owner's counter says in how many launches it was."""
    if atomic_max(job.counters + LINE * (1 + owner), launch + 1) > launch:
        return 0
    call_entry(row.entry, owner, scratch, row.packed)
    return 1


@jit
def work(thread: int, _: Pointer, job: Job) -> None:
    scratch, finished = job.scratch + thread * job.scratch_stride, job.counters
    weights, ahead, end = 0, 0, 0
    for launch in range(job.launches):
        row = _row_at(job.table + ROW_BYTES * launch)
        done = _run_own(row, job, launch, thread, scratch) if thread < row.tasks else 0
        while row.tasks > job.threads:
            task = job.threads + atomic_add(job.counters + LINE * (1 + job.threads + launch), 1)
            if task >= row.tasks:
                break
            call_entry(row.entry, task, scratch, row.packed)
            done += 1
        if done:
            atomic_add(finished, done)
        if row.weights != weights:
            weights, stop = row.weights, min(thread + 1, row.shares) * row.tiles // row.shares
            ahead = weights + thread * row.tiles // row.shares * row.tile_bytes
            end = min(weights + stop * row.tile_bytes, ahead + MAX_PREFETCH)
        looks = 0
        while atomic_load(finished) < row.tasks_so_far:
            looks += 1
            if ahead < end:  # A thread that waits fetches the weights of its next task.
                prefetch_far(ahead)
                ahead += 64
            if looks == PATIENCE:
                for owner in range(min(row.tasks, job.threads)):
                    is_late = atomic_load(job.counters + LINE * (1 + owner)) <= launch
                    if is_late and _run_own(row, job, launch, owner, scratch):
                        atomic_add(finished, 1)
            if looks > MAX_SPINS:
                call_entry(job.yield_core, 0, scratch, 0)


@jit
def post(job: int, _: Pointer, board: int) -> None:
    atomic_store(board + POSTED, job)


@jit
def assist(thread: int, _: Pointer, board: int, work_entry: int, yield_core: int) -> None:
    """Work on each job that is posted, until none has needed this thread for a while."""
    job, looks = 0, 0
    while looks < MAX_IDLE_LOOKS:
        looks += 1
        if atomic_load(board + POSTED) != job:
            atomic_add(board + BUSY, 1)
            job = atomic_load(board + POSTED)  # Only a job that is read while busy is sure to be kept.
            if thread < atomic_load(job):
                call_entry(work_entry, thread, _, job)
                looks = 0
            atomic_add(board + BUSY, -1)
        elif looks > MAX_SPINS:
            call_entry(yield_core, 0, _, 0)
