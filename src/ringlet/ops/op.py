"""What the graph asks of an operation, and what it lends one to bind its buffers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from ringlet.device import Device
from ringlet.ops.batch import Batch
from ringlet.ops.matrix import Matrix

Launch = Callable[[], object]
T = TypeVar("T")


class Cache(NamedTuple):
    """Memory that an op keeps between steps: tensors of shape `[pages or slots, *shape]`."""

    paged: bool
    shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype
    window: int = 0  # if only so many of the latest tokens are ever read

    @property
    def entry_bytes(self) -> int:
        return sum(map(math.prod, self.shapes)) * self.dtype.itemsize


class Store:
    """A device's constants, each made once, and the scratch that all its ops share."""

    def __init__(self, device: Device) -> None:
        self.place = device.place
        self._kept: dict[Hashable, Any] = {}
        self._scratch = torch.empty(0, dtype=torch.uint8, device=device.place)

    def keep(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._kept:
            self._kept[key] = make()
        return cast(T, self._kept[key])

    def constant(self, tensor: Tensor) -> Tensor:
        return self.keep(tensor, lambda: tensor.to(self.place))

    def scratch(self, *buffers: tuple[Sequence[int], torch.dtype]) -> list[Tensor]:
        """Buffers that last through one op's launches."""
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in buffers]
        padded = [-(-size // 256) * 256 for size in sizes]
        if sum(padded) > len(self._scratch):
            self._scratch = self._scratch.new_empty(sum(padded))
        places = self._scratch[: sum(padded)].split(padded)
        return [
            place[:size].view(dtype).view(shape)
            for place, size, (shape, dtype) in zip(places, sizes, buffers, strict=True)
        ]


@dataclass(frozen=True)
class Context:
    device: Device
    store: Store
    batch: Batch
    caches: Mapping["Op", Sequence[Tensor]]


class Op(ABC):
    """Inputs and outputs are fp32 `[rows, width]`; an input's rows may be strided.

    Ops are frozen dataclasses. Two that are equal compute the same, so the graph merges them.
    """

    def matrices(self) -> tuple[Matrix, ...]:
        return ()

    def cache(self, device: Device) -> Cache | None:
        return None

    def scratch_bytes(self, most_rows: int, device: Device) -> int:
        """Of a scratch that is too large to be left to the budget's reserve."""
        return 0

    def may_overwrite(self, output: int, rows: int, device: Device) -> tuple[int, ...]:
        """The inputs whose very elements `output` may take."""
        return ()

    @abstractmethod
    def reference(self, context: Context, *inputs: Tensor) -> Sequence[Tensor]:
        """The outputs, by plain PyTorch."""

    @abstractmethod
    def gpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        """Imports its kernels when called: a machine with no GPU may have no Triton."""

    @abstractmethod
    def cpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        """Likewise: a machine that runs on its GPU need not wait for Numba."""

    def bind(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        if context.device.kernels == "triton":
            return self.gpu(context, inputs, outputs)
        if context.device.kernels == "numba":
            return self.cpu(context, inputs, outputs)

        def run_reference() -> None:
            live = context.batch.live_rows
            results = self.reference(context, *(x[:live] for x in inputs))
            for out, result in zip(outputs, results, strict=True):
                out[:live] = result

        return [run_reference]
