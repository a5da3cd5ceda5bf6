"""The engine's operations on buffers, in NumPy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ringlet.backends.base import BufferOps
from ringlet.backends.cpu.core.memory import allocate
from ringlet.quant import DType
from ringlet.quant.arrays import Array, numpy_dtype


class NumpyBuffers(BufferOps):
    def alloc(self, shape: Sequence[int], dtype: DType, *, host: bool = False) -> Array:
        return allocate(shape, numpy_dtype(dtype))

    def upload(self, source: np.ndarray, target: Any) -> None:
        target[...] = source

    def download(self, source: Any) -> Callable[[], np.ndarray]:
        copy: np.ndarray = source.copy()
        return lambda: copy

    def copy(self, source: Any, target: Any) -> None:
        target[...] = source

    def gather(self, source: Any, rows: Sequence[int], target: Any = None) -> Array:
        if target is None:
            return source[list(rows)]
        target[...] = source[list(rows)]
        return target

    def add_logit_bias(self, row: Any, bias: Any) -> None:
        with np.errstate(all="ignore"):
            row += bias

    def mask_logits(self, row: Any, banned: np.ndarray) -> None:
        np.putmask(row, banned, -np.inf)

    def logprobs(self, logits: Any, tokens: Any, top: int) -> tuple[Array, Array, Array]:
        with np.errstate(all="ignore"):
            logprobs = logits - logits.max(1, keepdims=True)
            logprobs -= np.log(np.exp(logprobs).sum(1, keepdims=True))
        top, rows = min(top, logprobs.shape[1]), np.arange(len(logprobs))[:, None]
        best = np.argpartition(-logprobs, top - 1, 1)[:, :top] if top else rows[:, :0]
        best = best[rows, np.argsort(-logprobs[rows, best], 1, kind="stable")]
        return logprobs[rows[:, 0], tokens], best, logprobs[rows, best]
