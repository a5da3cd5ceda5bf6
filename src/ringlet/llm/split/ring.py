"""Passes messages round a ring of ranks, on `torch.distributed`.

Threads do the sending and the receiving, so a rank only ever waits on its inbox, where a failure arrives too.
An idle link carries a heartbeat, so silence means that a machine is gone.
"""

import json
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ringlet.errors import DeviceError

BEAT_SECONDS = 1.0
HEARTBEAT_TIMEOUT = timedelta(seconds=10)
STARTUP_TIMEOUT = timedelta(minutes=5)  # the time allowed for all ranks to start


class Message(NamedTuple):
    body: dict[str, Any]
    hidden: Tensor | None = None  # the residual stream, in fp32


class Ring:
    def __init__(self, rank: int, size: int, rendezvous: str) -> None:
        self.rank, self.size = rank, size
        self.on_break: Callable[[], object] = lambda: None  # Any thread may call this.
        self.error: DeviceError | None = None
        self._before, self._after = (rank - 1) % size, (rank + 1) % size
        self._inbox, self._outbox = queue.SimpleQueue[Message | None](), queue.SimpleQueue[Message | None]()
        self._links: dict[int, dist.ProcessGroup] = {}  # NCCL groups, by the rank that sends
        self._place, self._closing = torch.device("cpu"), False
        self._sender = threading.Thread(target=self._send_all, name="ring out", daemon=True)
        receive = partial(self._receive_all, rendezvous)
        self._receiver = threading.Thread(target=receive, name="ring in", daemon=True)
        self._receiver.start()

    def send(self, body: dict[str, Any], hidden: Tensor | None = None) -> None:
        self._outbox.put(Message(body, None if hidden is None else hidden.clone()))

    def receive(self) -> Message:
        if self.error is None and (message := self._inbox.get()):
            return message
        raise DeviceError(str(self.error))

    def link_gpus(self, place: torch.device) -> None:
        """Send hidden states by NCCL from now on. All ranks must call this, each with its own GPU."""
        self._place = place
        self._links = self._links or {
            rank: dist.new_group([rank, (rank + 1) % self.size], 3 * HEARTBEAT_TIMEOUT, "nccl")
            for rank in range(1, self.size)
        }

    def fail(self, why: str) -> None:
        if not (self.error or self._closing):
            self.error = DeviceError(why)
            self._inbox.put(None)
            self.on_break()

    def lose(self, rank: int) -> None:
        self.fail(f"Rank {rank} of the split has stopped or cannot be reached; start all ranks again.")

    def close(self) -> None:
        """Shut the ring down, telling the next rank to do the same and passing on any failure."""
        self._closing = True
        self.send({"kind": "quit", "why": self.error and str(self.error)})
        self._outbox.put(None)
        for thread in self._sender, self._receiver:
            if thread.is_alive():
                thread.join(HEARTBEAT_TIMEOUT.total_seconds() + BEAT_SECONDS if dist.is_initialized() else 0)
        if dist.is_initialized():
            dist.destroy_process_group()

    def _receive_all(self, rendezvous: str) -> None:
        with self._failing(self._before):
            dist.init_process_group("gloo", rendezvous, STARTUP_TIMEOUT, self.size, self.rank)
            self._sender.start()
            while not self._closing:
                if length := int(self._take(torch.empty(1, dtype=torch.int64))):
                    body = json.loads(self._take(torch.empty(length, dtype=torch.uint8)).numpy().tobytes())
                    shape = body.pop("shape")
                    hidden = shape and self._take(torch.empty(shape, dtype=torch.float32, device=self._place))
                    if body["kind"] == "quit":
                        if body["why"]:
                            self.fail(body["why"])
                        self._closing = True
                    self._inbox.put(Message(body, hidden))

    def _send_all(self) -> None:
        with self._failing(self._after):
            while True:
                try:
                    message = self._outbox.get(timeout=BEAT_SECONDS)
                except queue.Empty:
                    self._give(torch.zeros(1, dtype=torch.int64))
                    continue
                if message is None:
                    return
                body, hidden = message
                if hidden is not None:
                    hidden = hidden.to(self._place)
                    if hidden.is_cuda:  # Finish first, or the next GPU may wait on a rank that then dies.
                        torch.cuda.current_stream(self._place).synchronize()
                text = json.dumps(body | {"shape": None if hidden is None else hidden.shape}).encode()
                self._give(torch.tensor([len(text)]))
                self._give(torch.frombuffer(bytearray(text), dtype=torch.uint8))
                if hidden is not None:
                    self._give(hidden)

    def _take(self, out: Tensor) -> Tensor:
        work = dist.irecv(out, self._before, self._links[self._before] if out.is_cuda else None)
        assert work
        work.wait(HEARTBEAT_TIMEOUT)
        return out

    def _give(self, x: Tensor) -> None:
        work = dist.isend(x, self._after, self._links[self.rank] if x.is_cuda else None)
        assert work
        work.wait(HEARTBEAT_TIMEOUT)

    @contextmanager
    def _failing(self, neighbour: int) -> Iterator[None]:
        try:
            yield
        except Exception:  # Gloo and NCCL raise different types, and none says more than this.
            self.lose(neighbour)
