"""Device memory, and what the engine may do to it between programs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from ringlet.quant import DType
from ringlet.quant.arrays import dtype_name


class Buffer(Protocol):
    """A handle to device memory, with an offset and strides. The engine may only slice its first axis."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int | slice, /) -> "Buffer": ...


class BufferOps(ABC):
    """Buffer operations, queued in order with the programs. Only the result of `download` waits."""

    @property
    def is_cuda(self) -> bool:
        """Whether the buffers are PyTorch's tensors on a GPU."""
        return False

    @abstractmethod
    def alloc(self, shape: Sequence[int], dtype: DType, *, host: bool = False) -> Buffer:
        """Allocate memory without clearing it. `host` memory is only ever a source or target of `copy`."""

    def staging(self, nbytes: int) -> np.ndarray:
        """Allocate bytes that `upload` may read in place. Synchronize before changing or freeing them."""
        return np.empty(nbytes, np.uint8)

    @abstractmethod
    def upload(self, source: np.ndarray, target: Buffer) -> None: ...

    @abstractmethod
    def download(self, source: Buffer) -> Callable[[], np.ndarray]:
        """Queue a copy to the host. Calling the result waits for that copy, but not for later work."""

    @abstractmethod
    def copy(self, source: Buffer, target: Buffer) -> None: ...

    @abstractmethod
    def gather(self, source: Buffer, rows: Sequence[int], target: Buffer | None = None) -> Buffer:
        """Copy these rows of `source` into `target`, or into a new buffer, and return that."""

    @abstractmethod
    def add_logit_bias(self, row: Buffer, bias: Buffer) -> None:
        """Add `bias` to one row of logits, in place. Both are `[vocabulary]`."""

    @abstractmethod
    def mask_logits(self, row: Buffer, banned: np.ndarray) -> None:
        """Set the logits where `banned` is true to minus infinity."""

    @abstractmethod
    def logprobs(self, logits: Buffer, tokens: Buffer, top: int) -> tuple[Buffer, Buffer, Buffer]:
        """Return for each row the logprob of its token, its `top` likeliest tokens, and their logprobs."""

    def constant(self, values: np.ndarray) -> Buffer:
        """Allocate a buffer, and upload `values` into it."""
        self.upload(values, buffer := self.alloc(values.shape, DType(dtype_name(values.dtype))))
        return buffer
