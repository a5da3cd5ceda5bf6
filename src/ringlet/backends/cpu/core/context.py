"""What a CPU's lowering is given besides its inputs and outputs, which are NumPy arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from ringlet.backends.common.store import BaseContext, BaseStore
from ringlet.backends.cpu.core.memory import WeightPool, allocate
from ringlet.config import KernelConfig
from ringlet.weights import Rotation

Arrays = Sequence[np.ndarray]


@dataclass(frozen=True)
class Device:
    processors: int  # threads
    config: KernelConfig = field(default_factory=KernelConfig)
    name: str = "CPU"
    place: str = "cpu"  # PyTorch's name for it


class Store(BaseStore):
    """One model's weights and constants, each made once, and the scratch that its ops share."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device, self.pool = device, WeightPool()
        self._scratch = np.empty(0, np.float32)

    def constant(self, array: np.ndarray) -> np.ndarray:
        """Return the array as kernels read it. Arrays have no hash, so each is kept alive under its id."""
        return self.keep(id(array), lambda: (array, np.ascontiguousarray(array)))[1]

    def signs(self, rotation: Rotation | None) -> np.ndarray | None:
        """Return a rotation's signs as int8, if it has any."""
        if not rotation or not (raw := rotation.signs):
            return None
        return self.keep(raw, lambda: np.frombuffer(raw, np.int8))

    def scratch(self, *shapes: Sequence[int]) -> list[np.ndarray]:
        """Return fp32 arrays of these shapes, which last through one op's launches."""
        sizes = [math.prod(shape) for shape in shapes]
        *starts, end = accumulate((-(-size // 64) * 64 for size in sizes), initial=0)
        if end > len(self._scratch):
            self._scratch = allocate((end,), np.float32)
        parts = zip(starts, sizes, shapes, strict=True)
        return [self._scratch[start : start + size].reshape(shape) for start, size, shape in parts]


Context = BaseContext[Device, Store]
