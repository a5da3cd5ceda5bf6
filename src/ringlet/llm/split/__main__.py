"""The entry point of a follower rank that `launch.py` starts."""

import os
import sys
import threading

from ringlet.errors import RingletError
from ringlet.llm.split.follower import follow


def _end_with_parent() -> None:
    """Exit when the parent, which holds our stdin open, dies. It may die before the ranks connect."""
    os.read(0, 1)
    os._exit(1)


threading.Thread(target=_end_with_parent, daemon=True).start()
rank, size, rendezvous = sys.argv[1:]
try:
    follow(int(rank), int(size), rendezvous)
except RingletError:
    sys.exit(1)  # Rank 0 reports the error.
