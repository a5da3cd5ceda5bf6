"""The functions of `ringlet.ops` in plain PyTorch. The other back ends override them with their kernels."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.arguments import DeltaProblem, DenseBatch, FwhtProblem, PackedWeight
from ringlet.backends.common.backend import TorchBackend
from ringlet.backends.common.context import as_tensor
from ringlet.backends.common.kernel_backend import KernelBackend, run_each
from ringlet.backends.common.kv_cache import decode
from ringlet.backends.common.kv_pools import KVPool
from ringlet.backends.common.rows import as_rows, writing_rows
from ringlet.backends.common.scoring import Scoring
from ringlet.backends.common.store import AnyContext
from ringlet.backends.reference.attention import attend
from ringlet.backends.reference.delta import delta_rule, unit_length
from ringlet.backends.reference.elementwise import BINARY_OPS
from ringlet.backends.reference.norm import rms_norm
from ringlet.graph.ops.base import Layout, Op
from ringlet.graph.ops.elementwise import Elementwise
from ringlet.graph.ops.epilogue import Epilogue
from ringlet.graph.ops.matmul import Matmul
from ringlet.quant import Packed, WeightType
from ringlet.weights import Matrix, Rotation, hadamard

SLICE_WEIGHTS = 1 << 24  # weights dequantized at a time
MAX_TOKENS = 8192  # tokens in one pass of a matmul, which bounds its fp32 buffers


class Library:
    """The plain implementations. Their arguments are already checked, and no tensor is empty."""

    def __init__(self, backend: KernelBackend) -> None:
        self.backend, self.device = backend, backend.device
        self._repacker = backend.repacker if isinstance(backend, TorchBackend) else None

    def make_resident(self, packed: Packed) -> tuple[Tensor | None, ...]:
        """Return a matrix in the layout that the kernels read. With no kernels, that is its blocks."""
        if not self._repacker:
            return (packed.blocks.to(self.device.place),)
        return tuple(self._repacker.make_resident(self.backend.new_store(), Matrix((packed,))))

    def restore_rows(self, planes: Sequence[Any], kind: WeightType, width: int, rows: slice) -> Packed:
        """Invert `make_resident` for some rows."""
        if not self._repacker:
            return Packed(kind, planes[0][rows])
        return self._repacker.restore_rows(planes, kind, width, rows)

    def fwht(self, p: FwhtProblem, out: Tensor) -> None:
        """Write the transform to `out`."""
        x, factors = BINARY_OPS[p.fn](*(x.float() for x in p.inputs)), 1 if p.signs is None else p.signs
        x = hadamard(x, p.block) * factors if p.signs_last else hadamard(x * factors, p.block)
        out.copy_(x * (p.factor * math.sqrt(p.block)))

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, out: Tensor, sum_out: Tensor
    ) -> None:
        summed = x.float() + residual
        out.copy_(rms_norm(summed, weight, eps))
        sum_out.copy_(summed)

    def solve_tri(self, a: Tensor, b: Tensor, out: Tensor, unit_diagonal: bool) -> None:
        x = torch.linalg.solve_triangular(a.float(), b.float(), upper=False, unitriangular=unit_diagonal)
        out.copy_(x)

    def attention(self, q: Tensor, keys: KVPool, values: KVPool, scoring: Scoring) -> Tensor:
        k, v = (decode(pool.kind, pool.planes).float() for pool in (keys, values))
        return attend(q.float(), k, v, scoring=scoring).to(q.dtype)

    def gated_delta_rule(self, problem: DeltaProblem) -> tuple[Tensor, Tensor]:
        p = problem
        out, states = p.v.new_zeros(p.v.shape), p.starting_state()
        q, k, v, g, beta = (x.flatten(0, 1).float() for x in p[:5])
        if p.eps is not None:
            q, k = unit_length(q, p.eps), unit_length(k, p.eps)
        q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q * p.scale, k))
        for state, (start, stop) in zip(states.mT, pairwise(p.row_bounds().tolist()), strict=True):
            at = slice(start, stop)
            with torch.autocast(q.device.type, enabled=False):
                out.flatten(0, 1)[at], state[:] = delta_rule(q[at], k[at], v[at], g[at], beta[at], state)
        return p.unpadded(out, states)

    def matmul(self, x: Tensor, weight: PackedWeight) -> Tensor:
        """Compute `x @ weight.T` for `[rows, width]`."""
        out, x = x.new_empty(len(x), weight.rows), x.float()
        if weight.is_rotated:
            regrouped, x = Rotation(1, regroup=weight.regroup).forward(x), x.new_empty(x.shape)
            self.fwht(FwhtProblem([regrouped], weight.signs, weight.block), x)
        for rows, values in self.weight_slices(weight, torch.float32):
            with torch.autocast(x.device.type, enabled=False):
                out[:, rows] = x @ values.T
        return out

    def weight_slices(self, weight: PackedWeight, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """Yield the weight's rows dequantized, a few at a time, and still rotated."""
        step = max(SLICE_WEIGHTS // weight.width, 1)
        for first in range(0, weight.rows, step):
            rows = slice(first, min(first + step, weight.rows))
            yield rows, self.dequantize(weight, rows, dtype)

    def dequantize(self, weight: PackedWeight, rows: slice, dtype: torch.dtype) -> Tensor:
        packed = self.restore_rows(weight.planes, weight.type, weight.width, rows)
        return as_tensor(packed.dequantize()).to(dtype)


class KernelLibrary(Library):
    """The base of the libraries with kernels. A subclass binds them, and this class shapes their tensors."""

    bind_fwht: Callable[..., list[Launch]]
    bind_add_rms_norm: Callable[..., list[Launch]]
    bind_solve_tri: Callable[..., list[Launch]]

    def run(self, launches: Iterable[Launch]) -> None:
        """Launch on the current stream of the tensors' GPU, which need not be the current GPU."""
        with torch.cuda.device(self.device.place if self.backend.is_cuda else -1):
            run_each(launches)

    def fwht(self, p: FwhtProblem, out: Tensor) -> None:
        inputs, signs = [*map(as_rows, p.inputs)], None if p.signs is None else p.signs.contiguous()
        with writing_rows(out) as rows:
            self.run(self.bind_fwht(self.device, p._replace(inputs=inputs, signs=signs), rows))

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, out: Tensor, sum_out: Tensor
    ) -> None:
        with writing_rows(out) as normed, writing_rows(sum_out) as summed:
            inputs = as_rows(x), as_rows(residual)
            self.run(self.bind_add_rms_norm(self.device, inputs, weight.contiguous(), eps, normed, summed))

    def solve_tri(self, a: Tensor, b: Tensor, out: Tensor, unit_diagonal: bool) -> None:
        batch = out.shape[:-2]
        flat = (t.expand(*batch, -1, -1).reshape(math.prod(batch), *t.shape[-2:]) for t in (a, b, out))
        self.run(self.bind_solve_tri(self.device, *flat, unit_diagonal))

    def matmul(self, x: Tensor, weight: PackedWeight) -> Tensor:
        """Lower the two ops that the engine would run, so that one policy serves both."""
        layout, parts = Layout.for_matrix(weight.matrix), []
        for some in x.split(MAX_TOKENS):
            context = self.context(weight, len(some))
            place, y = (x.new_empty((len(some), n), dtype=torch.float32) for n in (weight.width, weight.rows))
            operand = self.backend.typed_view(place, layout)
            rounding = Elementwise(epilogue=Epilogue(weight.rotation, layout=layout))
            launches = self.lower(rounding, context, [some], [operand])
            self.run(launches + self.lower(Matmul(weight.matrix), context, [operand], [y]))
            parts.append(y.to(x.dtype))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def context(self, weight: PackedWeight, rows: int) -> AnyContext:
        return weight.context(self.device, DenseBatch(rows, self.device))

    def lower(
        self, op: Op, context: AnyContext, inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> list[Launch]:
        return self.backend.lowerings.of(op, self.device).lower(op, context, inputs, outputs)
