"""Shares the compiling of many kernels with other processes, since Numba and LLVM each use one core.

The workers only fill the cache on disk. Whatever one fails at, the caller compiles itself, and so meets the
error in its own process.
"""

import gc
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from ringlet.backends.cpu.core.kernel import Variant
from ringlet.host import count_cores, start_module

MAX_ALONE = 5  # So few kernels are compiled before a worker would have started and helped.
MAX_WORKERS = 7  # Each needs 200 MB.


def own_share(variants: Sequence[Variant], compile: Callable[[Variant], object]) -> Iterator[Variant]:
    """Yield all the variants: first those that no worker has taken, then the others once they are done."""
    count = min(count_cores() - 1, len(variants) - MAX_ALONE, MAX_WORKERS)
    if count < 1 or not all(variant.kernel.__module__.startswith("ringlet.") for variant in variants):
        yield from variants
        return
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        Path(folder, "job").write_bytes(pickle.dumps((variants, compile)))
        workers = [stack.enter_context(start_module(__name__, folder)) for _ in range(count)]
        for worker in workers:
            stack.callback(worker.kill)
        own = []
        for variant in _claimed(variants, folder):
            own.append(variant)
            yield variant
        for worker in workers if len(own) < len(variants) else ():
            worker.wait()
    yield from (variant for variant in variants if variant not in own)


def _claimed(variants: Sequence[Variant], folder: str) -> Iterator[Variant]:
    for index, variant in enumerate(variants):
        try:
            Path(folder, str(index)).touch(exist_ok=False)
        except FileExistsError:
            continue
        yield variant


if __name__ == "__main__":
    gc.set_threshold(100_000)
    all_variants, compile_one = pickle.loads(Path(sys.argv[1], "job").read_bytes())
    for each in _claimed(all_variants, sys.argv[1]):
        compile_one(each)
    os._exit(0)  # Tearing Numba down would keep the caller waiting.
