"""What a lowering is given besides its inputs and outputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ringlet.backends.base.batch import MAX_PREFILLS, SPAN_FIELDS
from ringlet.backends.common.store import BaseContext, BaseStore
from ringlet.backends.webgpu.core.buffer import ALIGNMENT, Array, GpuBuffer, Param
from ringlet.backends.webgpu.core.device import Device
from ringlet.backends.webgpu.core.launch import Dispatch
from ringlet.backends.webgpu.core.memory import GpuMemory
from ringlet.errors import DeviceError
from ringlet.graph.ops.state import PAGE
from ringlet.quant import DType

BufferList = Sequence[GpuBuffer]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Store(BaseStore):
    """One model's weights and constants on the device, each made once, and the scratch that its ops share."""

    def __init__(self, memory: GpuMemory, scratch_bytes: int = 0) -> None:
        super().__init__()
        self.memory, self._scratch = memory, memory.alloc((ceil_div(scratch_bytes, 4),), DType.F32)

    def constant(self, array: np.ndarray) -> GpuBuffer:
        return self.keep(id(array), lambda: (array, self.memory.constant(array)))[1]

    def scratch(self, *shapes: tuple[int, ...]) -> list[GpuBuffer]:
        """Return buffers of words, which last through one op's launches."""
        sizes = [ceil_div(4 * math.prod(shape), ALIGNMENT) * ALIGNMENT // 4 for shape in shapes]
        if sum(sizes) > len(self._scratch):
            self._scratch = self.memory.alloc((power_of_two(sum(sizes)),), DType.F32)
        memory = self._scratch.memory
        return [GpuBuffer.over(memory, shape, DType.F32, sum(sizes[:i])) for i, shape in enumerate(shapes)]


class Context(BaseContext[Device, Store]):
    def launch(
        self,
        template: str,
        grid: Sequence[int],
        operations: float | Callable[[], float] = 0,
        /,
        **arguments: Any,
    ) -> Dispatch:
        return self.store.memory.launch(template, grid, operations, **arguments)

    def require(self, condition: object, what: str) -> None:
        """Refuse a shape that no kernel takes."""
        if not condition:
            raise DeviceError(f"The {self.device.name} has no kernel for {what}; try another --device.")

    def constants(self, **arrays: np.ndarray | bytes | None) -> dict[str, Any]:
        """Return the arguments that bind arrays, end to end, as the vec4f array `constants`.

        Each one's name becomes the index of its start, or None. Bytes are a rotation's signs.
        """
        present = {name: x for name, x in arrays.items() if x is not None}
        if not present:
            return dict.fromkeys(arrays)

        def upload() -> tuple[object, dict[str, Any]]:
            parts = [
                np.frombuffer(x, np.int8) if isinstance(x, bytes) else x.ravel() for x in present.values()
            ]
            parts = [np.pad(part.astype(np.float32), (0, -len(part) % 4)) for part in parts]
            starts = {name: sum(map(len, parts[:i])) // 4 for i, name in enumerate(present)}
            buffer = self.store.memory.constant(np.concatenate(parts))
            return present, starts | {"constants": Array(buffer, "vec4f", read_only=True)}

        # Arrays have no hash, so each is kept alive under its id.
        key = tuple((name, x if isinstance(x, bytes) else id(x)) for name, x in present.items())
        return dict.fromkeys(arrays) | self.store.keep(key, upload)[1]

    @property
    def table(self) -> Array:
        """The step's table. Its first word counts the rows before the padding."""
        pages = self.batch.page_table
        return Array(
            GpuBuffer.over(pages.memory, (pages.start + len(pages),), DType.I32), "u32", read_only=True
        )

    @property
    def sequences(self) -> int:
        """The number of sequences' entries in the step's table."""
        return self.batch.bucket.decodes + MAX_PREFILLS * bool(self.batch.bucket.prefill)

    def batch_arguments(self) -> dict[str, Any]:
        """Return the arguments of `batch.wgsl`."""
        b = self.batch
        parts = {"positions": b.positions, "slots": b.slot_mapping, "spans": b.spans, "pages": b.page_table}
        parts |= {"coordinates": b.coordinates, "key_ranges": b.key_ranges}
        starts = {name: Param(part.start) for name, part in parts.items()}
        return {
            "table": self.table,
            "decodes": Param(b.bucket.decodes),
            "PAGE": PAGE,
            "SPAN_FIELDS": SPAN_FIELDS,
        } | starts
