"""The engine's operations on buffers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ringlet.backends.base import BufferOps
from ringlet.backends.webgpu.core.buffer import Array, GpuBuffer, Scalars
from ringlet.backends.webgpu.core.device import Device
from ringlet.backends.webgpu.core.launch import Dispatch
from ringlet.quant import DType
from ringlet.quant.arrays import numpy_dtype

if TYPE_CHECKING:
    from ringlet.backends.webgpu.core.queue import Queue


@dataclass(frozen=True)
class GpuMemory(BufferOps):
    queue: "Queue"
    device: Device
    is_dry: bool = False  # If true, buffers have no memory, so launches can only be named.

    def launch(
        self,
        template: str,
        grid: Sequence[int],
        operations: float | Callable[[], float] = 0,
        /,
        **arguments: Any,
    ) -> Dispatch:
        return Dispatch(template, grid, self.queue, self.device, arguments, operations)

    def alloc(self, shape: Sequence[int], dtype: DType, *, host: bool = False) -> GpuBuffer:
        nbytes = math.prod(shape) * dtype.itemsize
        return GpuBuffer.over(
            None if self.is_dry else self.queue.allocate(nbytes, host=host), tuple(shape), dtype
        )

    def constant(self, values: np.ndarray) -> GpuBuffer:
        return cast(GpuBuffer, super().constant(values))

    def upload(self, source: np.ndarray, target: Any) -> None:
        if self.is_dry:
            return
        if not target.is_contiguous:
            return self.copy(self.constant(source.astype(numpy_dtype(target.dtype))), target)
        data = np.ascontiguousarray(source, numpy_dtype(target.dtype)).reshape(-1).view(np.uint8)
        if len(data) % 4:  # Only a whole buffer of bytes ends inside a word, and its allocation is padded.
            data = np.pad(data, (0, -len(data) % 4))
        self.queue.write(data, target.memory, target.offset)

    def download(self, source: Any) -> Callable[[], np.ndarray]:
        if not source.is_contiguous:
            self.copy(source, source := self.alloc(source.shape, source.dtype))
        arrive = self.queue.read(source.memory, source.offset, -(-source.extent // 4) * 4)
        return cache(lambda: arrive()[: source.extent].view(numpy_dtype(source.dtype)).reshape(source.shape))

    def copy(self, source: Any, target: Any) -> None:
        if not isinstance(source, GpuBuffer):  # Another rank of a split has sent it, through the host.
            return self.upload(np.asarray(source), target)
        if source.is_contiguous and target.is_contiguous:
            return self.queue.copy(source.memory, source.offset, target.memory, target.offset, source.extent)
        for row in range(len(source)):
            self.copy(source[row], target[row])

    def gather(self, source: Any, rows: Sequence[int], target: Any = None) -> GpuBuffer:
        out: GpuBuffer = (
            self.alloc((len(rows), *source.shape[1:]), source.dtype) if target is None else target
        )
        for shift, run in groupby(range(len(rows)), lambda i: rows[i] - i):
            first, *others = run
            count = 1 + len(others)
            self.copy(source[first + shift :][:count], out[first:][:count])
        return out

    def add_logit_bias(self, row: Any, bias: Any) -> None:
        logits, biases = (
            Scalars(GpuBuffer.over(x.memory, (1, len(x)), x.dtype, x.start)) for x in (row, bias)
        )
        self.launch(
            "core/add_bias", [-(-len(row) // 256)], THREADS=256, WIDTH=len(row), logits=logits, bias=biases
        )()

    def mask_logits(self, row: Any, banned: np.ndarray) -> None:
        self.add_logit_bias(row, self.constant(np.where(banned, np.float32(-np.inf), np.float32(0))))

    def logprobs(self, logits: Any, tokens: Any, top: int) -> tuple[GpuBuffer, GpuBuffer, GpuBuffer]:
        rows, top = len(logits), min(top, logits.width)
        own, ids = self.alloc((rows,), DType.F32), self.alloc((rows, top), DType.I32)
        best = self.alloc((rows, top), DType.F32)
        self.launch(
            "core/logprobs", [rows], THREADS=256, WIDTH=logits.width, TOP=top, logits=Scalars(logits),
            tokens=Array(self._as_words(tokens), "u32"),
            own=Array(own), ids=Array(ids, "u32"), best=Array(best),
        )()  # fmt: skip
        return own, ids, best

    def _as_words(self, tokens: GpuBuffer) -> GpuBuffer:
        return (
            tokens if tokens.dtype == DType.I32 else self.constant(self.download(tokens)().astype(np.int32))
        )
