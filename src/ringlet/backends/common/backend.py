"""The base of the back ends whose buffers are PyTorch tensors."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor

from ringlet.backends.base import Backend
from ringlet.backends.common import limits
from ringlet.backends.common.buffers import TorchBuffers
from ringlet.backends.common.context import Store
from ringlet.backends.common.device import HOST
from ringlet.backends.common.kernel_backend import KernelBackend, out_of_memory
from ringlet.graph.memory import Place
from ringlet.quant import Packed, WeightType
from ringlet.weights import Matrix

META = torch.device("meta")


class Repacker(Hashable, Protocol):
    """A back end's `matmul/loading.py`, which repacks weights into their resident layout and back."""

    def repack(self, packed: Packed) -> Sequence[Any]: ...

    def make_resident(
        self, store: Store, matrix: Matrix, advance: Callable[[int], None] = ...
    ) -> Sequence[Any]: ...

    def restore_rows(self, planes: Sequence[Any], kind: WeightType, width: int, rows: slice) -> Packed: ...


class TorchBackend(TorchBuffers, KernelBackend):
    """A back end on tensors."""

    repacker: ClassVar[Repacker | None] = None  # If None, kernels read weights from the file's mmap.

    def new_store(self, scratch_bytes: int = 0) -> Store:
        store = Store(self.device)
        store.scratch(((scratch_bytes,), torch.uint8))
        return store

    def load_matrix(self, store: Store, matrix: Matrix, advance: Callable[[int], None]) -> None:
        if self.repacker:
            self.repacker.make_resident(store, matrix, advance)

    def view(self, arena: Any, place: Place) -> Tensor:
        values: Tensor = arena[place.start : place.stop]
        return values.as_strided((place.rows, place.width), (place.stride, 1))

    def without_memory(self, matrices: Iterable[Matrix]) -> tuple[Self, Store]:
        meta = self.with_device(place=META)
        store = meta.new_store()
        for matrix in matrices:
            if self.repacker:
                make = partial(_meta_weights, self.repacker, matrix.type, matrix.rows, matrix.width)
                store.keep(matrix, make)
        return meta, store

    @contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            with torch.cuda.device(self.device.place) if self.is_cuda else nullcontext():
                yield
        except (RuntimeError, MemoryError) as error:
            on_host = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
            if not (on_host or isinstance(error, torch.OutOfMemoryError)):
                raise
            raise out_of_memory(HOST.name if on_host else self.device.name) from error

    def copy_bandwidth(self) -> float:
        return limits.copy_bandwidth(self.device.place)

    def matrix_rate(self) -> float:
        return limits.matrix_rate(self.device.place)


def place_of(backend: Backend) -> torch.device:
    """Return the device of the tensors that a back end takes and gives."""
    return backend.device.place if isinstance(backend, TorchBackend) else HOST.place


@cache
def _meta_weights(repacker: Repacker, kind: WeightType, rows: int, width: int) -> Sequence[Any]:
    blocks = torch.empty(rows, kind.nbytes(width), dtype=torch.uint8, device=META)
    return repacker.repack(Packed(kind, blocks))
