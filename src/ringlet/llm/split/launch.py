"""Starts the ranks' processes on this machine, or joins those that `torchrun` started."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from ringlet.llm.split.leader import Leader
from ringlet.llm.split.ring import Ring

EXIT_SECONDS = 3


@contextmanager
def lead(size: int, *, started: bool = False) -> Iterator[Leader]:
    """Yield rank 0's `Leader`, starting the others unless `torchrun` has. A rank's failure raises on exit."""
    with ExitStack() as stack:
        children: list[subprocess.Popen[bytes]] = []
        rendezvous = "env://"
        if not started:
            rendezvous = Path(stack.enter_context(tempfile.TemporaryDirectory()), "ranks").as_uri()
            for backend in "GLOO", "NCCL":  # The first interface is the loopback.
                os.environ.setdefault(f"{backend}_SOCKET_IFNAME", socket.if_indextoname(1))
            children = [stack.enter_context(_started(rank, size, rendezvous)) for rank in range(1, size)]
        ring = stack.enter_context(closing(Ring(0, size, rendezvous)))
        for rank, child in enumerate(children, 1):
            threading.Thread(target=_watch, args=(child, rank, ring), daemon=True).start()
        yield Leader(ring)
        if ring.error:
            raise ring.error


@contextmanager
def _started(rank: int, size: int, rendezvous: str) -> Iterator[subprocess.Popen[bytes]]:
    """Start a rank in its own session, out of Ctrl-C's reach, and with its progress bars off."""
    command = [sys.executable, "-P", "-m", "ringlet.llm.split", str(rank), str(size), rendezvous]
    environment = os.environ | {"TTY_COMPATIBLE": "0"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True) as child:
        try:
            yield child
        finally:
            with suppress(subprocess.TimeoutExpired):
                child.wait(EXIT_SECONDS)
            child.kill()


def _watch(child: subprocess.Popen[bytes], rank: int, ring: Ring) -> None:
    """Report a child's exit as a lost rank, since it may die before the ranks connect."""
    child.wait()
    ring.lose(rank)
