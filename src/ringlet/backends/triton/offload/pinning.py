"""Pins host memory where it lies. PyTorch's own pinning would make a second copy."""

import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from ringlet.progress import note


class Pinned:
    """Keeps tensors pinned for as long as it lives. `stream` is the one that copies from them."""

    def __init__(self, tensors: Sequence[Tensor], stream: torch.cuda.Stream) -> None:
        starts: list[int] = []
        weakref.finalize(self, _unpin, starts, stream, tensors).atexit = False
        for span in spans_of(tensors):
            if int(torch.cuda.cudart().cudaHostRegister(span.start, len(span), 0)):
                with suppress(RuntimeError):  # CUDA reports the error once more, after the next launch.
                    torch.zeros(1, device=stream.device)
                note("The system would not pin all experts in host memory, so prompts will be slower.")
                return
            starts.append(span.start)


def spans_of(tensors: Sequence[Tensor]) -> list[range]:
    """Return the tensors' addresses. Those that may share a page are joined, so that none is pinned twice."""
    spans: list[range] = []
    for start, nbytes in sorted((x.data_ptr(), x.nbytes) for x in tensors if x.numel()):
        is_near = spans and start - spans[-1].stop < mmap.PAGESIZE
        spans.append(range(spans.pop().start if is_near else start, start + nbytes))
    return spans


def _unpin(starts: Sequence[int], stream: torch.cuda.Stream, tensors: Sequence[Tensor]) -> None:
    """Unpin after the last copy. The `tensors` are an argument so that they outlive it."""
    stream.synchronize()
    for start in starts:
        torch.cuda.cudart().cudaHostUnregister(start)
