"""Runs a fuzzer's cases under caps on memory and time."""

import faulthandler
import random
import resource
import sys
import time

import psutil

MAX_EXTRA_BYTES, MAX_CASE_SECONDS = 1 << 30, 20


def fuzz(check):
    """Call `check` with one seed after another. The arguments are [SECONDS [FIRST SEED]]."""
    seconds, first = [*map(int, sys.argv[1:]), *[60, random.getrandbits(32)][len(sys.argv) - 1 :]]
    print(f"Seeds from {first}.", flush=True)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MAX_EXTRA_BYTES,) * 2)
    seed, deadline = first, time.monotonic() + seconds
    while time.monotonic() < deadline:
        faulthandler.dump_traceback_later(MAX_CASE_SECONDS, exit=True)
        try:
            check(seed)
        except BaseException as error:
            error.add_note(f"The seed was {seed}.")
            raise
        seed += 1
    faulthandler.cancel_dump_traceback_later()
    print(f"{seed - first:,} cases passed.")
