"""A rank that `launch.py` has started."""

import os
import sys
import threading

from ringlet.errors import RingletError
from ringlet.llm.split.follower import follow


def _end_with_parent() -> None:
    """Which holds our stdin open, and may die before there is a link to break."""
    os.read(0, 1)
    os._exit(1)


threading.Thread(target=_end_with_parent, daemon=True).start()
rank, size, rendezvous = sys.argv[1:]
try:
    follow(int(rank), int(size), rendezvous)
except RingletError:
    sys.exit(1)  # rank 0 says why
