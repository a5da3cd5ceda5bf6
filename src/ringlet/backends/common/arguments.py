"""The compound arguments that `ringlet.ops` passes to a back end."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringlet.backends.base import Batch, Bucket
from ringlet.backends.common.context import Context, Store, TensorList
from ringlet.backends.common.device import Device
from ringlet.graph.ops.elementwise import BinaryOp
from ringlet.quant import Packed, WeightType
from ringlet.weights import Matrix, Rotation

SIGNS = b"on the device"  # a placeholder for a `Rotation`'s signs, and their key in the store
MIN_DELTA_DIM = 16


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A `PackedTensor` matrix, rebuilt from the plain tensors that `torch.library` passes."""

    type: WeightType
    rows: int
    width: int
    planes: tuple[Tensor | None, ...]  # the GGUF blocks alone, or the back end's resident layout
    block: int
    signs: Tensor | None
    regroup: tuple[int, int] | None

    @cached_property
    def matrix(self) -> Matrix:
        """The weight as a `Matrix`. Once it is resident, only its type and shape are real."""
        blocks = self.planes[0] if len(self.planes) == 1 else None
        if blocks is None:
            blocks = torch.empty(self.rows, self.type.nbytes(self.width), dtype=torch.uint8, device="meta")
        return Matrix((Packed(self.type, blocks),))

    @property
    def is_rotated(self) -> bool:
        return self.block > 1 or self.signs is not None or self.regroup is not None

    @property
    def rotation(self) -> Rotation:
        return Rotation(self.block, None if self.signs is None else SIGNS, self.regroup)

    def context(self, device: Device, batch: Batch) -> Context:
        store = Store(device)
        store.keep(SIGNS, lambda: self.signs)
        if len(self.planes) > 1:
            store.keep(self.matrix, lambda: self.planes)
        return Context(device, store, batch)


class DenseBatch(Batch):
    """Rows that are all live and in no sequence. It has no table, so nothing is uploaded."""

    def __init__(self, rows: int, device: Device, tokens: Tensor | None = None) -> None:
        self.bucket, self.live_rows = Bucket(0, rows), rows
        self.live = torch.full((1,), rows, dtype=torch.int32, device=device.place)
        self.tokens = self.latest = tokens


class FwhtProblem(NamedTuple):
    """The Hadamard transform of `fn(*inputs)` in blocks, with signs before or after it."""

    inputs: TensorList
    signs: Tensor | None
    block: int
    scale: float | None = None
    signs_last: bool = False
    fn: BinaryOp = BinaryOp.COPY

    @property
    def factor(self) -> float:
        return self.block**-0.5 if self.scale is None else float(self.scale)


class DeltaProblem(NamedTuple):
    """The arguments of `ringlet.ops.gated_delta_rule`."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    scale: float
    eps: float | None  # If this is set, q and k are scaled to unit length.
    keep_state: bool

    def state_shape(self) -> tuple[int, ...]:
        sequences = len(self.q) if self.cu_seqlens is None else len(self.cu_seqlens) - 1
        return sequences, self.v.shape[2], self.q.shape[3], self.v.shape[3]

    def starting_state(self) -> Tensor:
        state = self.q.new_zeros(self.state_shape(), dtype=torch.float32)
        return state if self.initial_state is None else state.copy_(self.initial_state)

    def row_bounds(self) -> Tensor:
        """Return the sequences' row bounds, clamped to the tensors: checking them would wait for the GPU."""
        batch, tokens = self.q.shape[:2]
        if self.cu_seqlens is None:
            return torch.arange(0, batch * tokens + 1, tokens, dtype=torch.int32, device=self.q.device)
        return self.cu_seqlens.clamp(0, tokens).int()

    def padded(self) -> Self:
        """Pad the heads with zeros, which change nothing, to the powers of two that the kernels take."""
        state = self.initial_state
        state = None if state is None else _pad_head(_pad_head(state.float()).mT).mT
        q, k, v = map(_pad_head, (self.q, self.k, self.v))
        return self._replace(q=q, k=k, v=v, initial_state=state)

    def unpadded(self, out: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Cut the results of the padded problem down to this one's."""
        key_dim, value_dim = self.q.shape[3], self.v.shape[3]
        state = state[..., :key_dim, :value_dim].contiguous() if self.keep_state else state.new_empty(0)
        return out[..., :value_dim].reshape(self.v.shape).to(self.v.dtype).contiguous(), state


def _pad_head(x: Tensor) -> Tensor:
    spare = max(1 << (x.shape[-1] - 1).bit_length(), MIN_DELTA_DIM) - x.shape[-1]
    return pad(x, (0, spare)) if spare else x
