"""The engine's operations on buffers, in eager PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ringlet.backends.base import BufferOps
from ringlet.backends.common.context import torch_dtype
from ringlet.backends.common.device import HOST, Device
from ringlet.quant import DType


def queue_copy(source: Tensor, target: Tensor) -> None:
    """Copy in the order of the stream. Pinning a source on the host spares the host the wait."""
    target.copy_(source.pin_memory() if source.is_cpu and target.is_cuda else source, non_blocking=True)


@dataclass(frozen=True)
class TorchBuffers(BufferOps):
    device: Device

    @property
    def is_cuda(self) -> bool:
        return self.device.place.type == "cuda"

    def alloc(self, shape: Sequence[int], dtype: DType, *, host: bool = False) -> Tensor:
        place = HOST.place if host else self.device.place
        pinned = host and self.is_cuda
        return torch.empty(tuple(shape), dtype=torch_dtype(dtype), device=place, pin_memory=pinned)

    def staging(self, nbytes: int) -> np.ndarray:
        return torch.empty(nbytes, dtype=torch.uint8, pin_memory=self.is_cuda).numpy()

    def upload(self, source: np.ndarray, target: Any) -> None:
        queue_copy(torch.from_numpy(source), target)

    def download(self, source: Any) -> Callable[[], np.ndarray]:
        arriving: Tensor = source.to("cpu", non_blocking=True, copy=True)
        arrival = torch.cuda.current_stream(source.device).record_event() if source.is_cuda else None

        def read() -> np.ndarray:
            if arrival:
                arrival.synchronize()
            return arriving.numpy()

        return read

    def copy(self, source: Any, target: Any) -> None:
        queue_copy(source, target)

    def gather(self, source: Any, rows: Sequence[int], target: Any = None) -> Tensor:
        if len(rows) == 1 and target is not None:  # A lone stream then needs no indices on the device.
            return cast(Tensor, target.copy_(source[rows[0], None]))
        return torch.index_select(source, 0, self._tensor(rows, np.int64), out=target)

    def add_logit_bias(self, row: Any, bias: Any) -> None:
        row.add_(bias)

    def mask_logits(self, row: Any, banned: np.ndarray) -> None:
        row.masked_fill_(self._tensor(banned.view(np.int8), np.int8).view(torch.bool), -torch.inf)

    def logprobs(self, logits: Any, tokens: Any, top: int) -> tuple[Tensor, Tensor, Tensor]:
        logprobs = logits.log_softmax(1)
        best = logprobs.topk(min(top, logprobs.shape[1]))
        return logprobs.gather(1, tokens.long()[:, None])[:, 0], best.indices, best.values

    def _tensor(self, values: Any, dtype: type[np.generic]) -> Tensor:
        return cast(Tensor, self.constant(np.asarray(values, dtype)))
