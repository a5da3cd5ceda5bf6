"""Streams the host's experts to the GPU for a prompt: a layer's are copied while the layer before runs."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from ringlet.backends.base import HostLaunch, Launch
from ringlet.backends.common.context import Store, as_tensor
from ringlet.backends.common.device import Device
from ringlet.backends.common.kernel_backend import run_each
from ringlet.backends.cpu.core.context import Store as HostStore
from ringlet.backends.triton.matmul.layout import Resident
from ringlet.backends.triton.offload.pinning import Pinned
from ringlet.backends.triton.offload.relayout import bind_moves, planes_of
from ringlet.graph.ir import Node
from ringlet.weights import Matrix

ALIGNMENT = 256
Layers = Sequence[Sequence[Matrix]]


class Slot:
    """The GPU's room for one matrix of each layer in turn: as it arrives, and in the GPU's own layout."""

    def __init__(self, matrices: Sequence[Matrix], stream: Any, device: Device) -> None:
        memory = torch.empty(2, _slot_bytes(matrices), dtype=torch.uint8, device=device.place)
        if stream:  # The allocator must not reuse it while a copy for the next step is under way.
            memory.record_stream(stream)
        self.arriving, self.resident = memory
        self.stream = stream  # for the copies; None in the interpreter
        self.expected: Fetch | None = None  # whose matrix was last sent
        self.arrival: Any = None


class Fetch(HostLaunch):
    """Makes a matrix of the host resident until its slot's next fetch, and starts that one's copy."""

    name = "fetch"

    def __init__(
        self, matrix: Matrix, slot: Slot, store: Store, host_store: HostStore, device: Device
    ) -> None:
        from ringlet.backends.cpu.matmul.loading import make_resident  # It imports LLVM, which is slow.

        self.slot, self.next = slot, self
        self.held = [as_tensor(plane) for plane in make_resident(host_store, matrix)]
        self._arriving = list(_carve(slot.arriving, self.held))
        planes = planes_of(matrix.type, matrix.width)
        likes = (x and x.like.expand(matrix.rows, *x.like.shape[1:]) for x in planes)
        resident = store.keep(matrix, lambda: Resident(*_carve(slot.resident, likes)))
        self._moves = list(bind_moves(store, device, planes, self._arriving, resident))

    def __call__(self) -> None:
        if self.slot.expected is not self:
            self._start_copy()
        if self.slot.arrival:
            self.slot.arrival.wait()
        run_each(self._moves)
        self.next._start_copy()

    def _start_copy(self) -> None:
        slot = self.slot
        slot.expected = None
        if slot.stream:  # The matrix before must have been converted.
            slot.stream.wait_stream(torch.cuda.current_stream(slot.stream.device))
        with torch.cuda.stream(slot.stream):
            for source, target in zip(self.held, self._arriving, strict=True):
                target.copy_(source, non_blocking=True)
        slot.arrival, slot.expected = slot.stream and slot.stream.record_event(), self


def staging_bytes(layers: Layers) -> int:
    return sum(2 * _slot_bytes(matrices) for matrices in _by_slot(layers))


def stream_from_host(store: Store, layers: Layers, host_store: HostStore, device: Device) -> None:
    stream = torch.cuda.Stream(device.place) if device.place.type == "cuda" else None
    for matrices in _by_slot(layers):
        slot = Slot(matrices, stream, device)
        own = [Fetch(matrix, slot, store, host_store, device) for matrix in matrices]
        for i, fetch in enumerate(own):  # The last layer starts the copy for the next step's first.
            own[i - 1].next = fetch
        fetches_of(store).update(zip(matrices, own, strict=True))


def pin_for(launches: Sequence[Launch], store: Store) -> None:
    """Pin the host's experts when a step first streams them, so that a short prompt never waits for it."""
    if any(isinstance(launch, Fetch) for launch in launches):
        fetches = [*fetches_of(store).values()]
        planes = [plane for fetch in fetches for plane in fetch.held]
        store.keep("pinned", partial(Pinned, planes, fetches[0].slot.stream))


def with_fetches(store: Store, launches: Sequence[tuple[Node, Launch]]) -> Iterator[tuple[Node, Launch]]:
    """Put each streamed matrix's fetch before the first launch that reads it."""
    left = dict(fetches_of(store))
    for node, launch in launches:
        yield from ((node, left.pop(matrix)) for matrix in node.op.matrices() if matrix in left)
        yield node, launch


def fetches_of(store: Store) -> dict[Matrix, Fetch]:
    return store.keep("fetches", dict)


def _by_slot(layers: Layers) -> list[list[Matrix]]:
    return [[matrix for matrix in each if matrix] for each in zip_longest(*layers)]


def _slot_bytes(matrices: Sequence[Matrix]) -> int:
    """Return the bytes that hold any of the matrices, in either layout. The GPU's is never the smaller."""

    def nbytes(matrix: Matrix) -> int:
        planes = planes_of(matrix.type, matrix.width)
        return sum(_aligned(matrix.rows * plane.like.nbytes) for plane in planes if plane)

    return max(map(nbytes, matrices))


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def _carve(memory: Tensor, likes: Any) -> Iterator[Any]:
    """Cut from `memory` a tensor of the shape and type of each of `likes`, or None for None."""
    for like in likes:
        nbytes = 0 if like is None else like.numel() * like.itemsize
        yield None if like is None else memory[:nbytes].view(like.dtype).view(like.shape)
        memory = memory[_aligned(nbytes) :]
