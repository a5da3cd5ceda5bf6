"""A rank that `launch.py` has started."""

import sys

from ringlet.errors import RingletError
from ringlet.llm.split.follower import follow

rank, size, rendezvous = sys.argv[1:]
try:
    follow(int(rank), int(size), rendezvous)
except RingletError as error:
    sys.exit(f"Rank {rank}: {error}")
