"""What a lowering is given besides its inputs and outputs, whatever the library of its arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar, cast

import numpy as np

from ringlet.backends.base import Batch, Program, SamplingTable
from ringlet.graph.ops.base import Op
from ringlet.graph.ops.elementwise import Elementwise
from ringlet.quant.arrays import Array, namespace

T = TypeVar("T")


class BaseStore(ABC):
    """One model's weights and constants on a device, each made once."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Any] = {}

    def keep(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._kept:
            self._kept[key] = make()
        return cast(T, self._kept[key])

    @abstractmethod
    def constant(self, array: np.ndarray) -> Array: ...


DeviceT = TypeVar("DeviceT")
StoreT = TypeVar("StoreT", bound=BaseStore)


@dataclass(frozen=True)
class BaseContext(Generic[DeviceT, StoreT]):
    """A program's `Bindings`, with the device's facts."""

    device: DeviceT
    store: StoreT
    batch: Batch
    caches: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    sampling: SamplingTable | None = None
    offloads: Mapping[Op, Program] = field(default_factory=dict)

    def constant(self, array: np.ndarray | None) -> Array:
        return None if array is None else self.store.constant(array)

    def with_fixed_row(self, op: Elementwise, inputs: Sequence[Array]) -> Sequence[Array]:
        """Put the op's fixed row, if it has one, before its inputs."""
        if not op.fixed:
            return inputs
        row = self.store.constant(op.fixed.values)
        return namespace(row).broadcast_to(row, inputs[0].shape), *inputs

    def for_window(self, window: int | None) -> Self:
        """Return the context of a layer that may have a sliding window, and so a pool of its own."""
        return replace(self, batch=self.batch.sliding) if window and self.batch.sliding else self


AnyContext = BaseContext[Any, Any]
