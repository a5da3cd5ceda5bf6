"""The functions of `ringlet.ops` on a GPU. Past a kernel's limit they run plain PyTorch, and say so once."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ringlet.backends.common.arguments import DeltaProblem, DenseBatch, FwhtProblem, PackedWeight
from ringlet.backends.common.backend import TorchBackend
from ringlet.backends.common.kv_pools import KVPool
from ringlet.backends.common.rows import as_rows, by_vectors
from ringlet.backends.common.scoring import Scoring
from ringlet.backends.reference.library import KernelLibrary, Library
from ringlet.backends.triton import fwht, norm, solve
from ringlet.backends.triton.attention.lower import bind_dense
from ringlet.backends.triton.core import MAX_SYSTEM
from ringlet.backends.triton.core.operands import INT8_SETTINGS
from ringlet.backends.triton.delta import sequences
from ringlet.graph.ops.matmul import Embed
from ringlet.progress import note

MAX_BLOCK = 8192  # A program holds a whole Hadamard block in its registers.
MAX_NORM_WIDTH = 1 << 17  # The kernel unrolls a row.
MAX_HEAD_DIM = 256
MIN_MATMUL_WIDTH = 8  # A narrower operand leaves no room for its scales.


@cache
def _note_fallback(limit: str) -> None:
    note(f"ringlet.ops: {limit}; falling back to slower PyTorch code.")


class TritonLibrary(KernelLibrary):
    bind_fwht = staticmethod(fwht.bind)
    bind_add_rms_norm = staticmethod(norm.bind_tensors)
    bind_solve_tri = staticmethod(solve.bind)

    def __init__(self, backend: TorchBackend) -> None:
        """Turn PDL off: kernels prefetch weights, which a caller's previous launch may still be writing."""
        if backend.config.matmul in INT8_SETTINGS:  # The library promises fp16 for many tokens.
            backend = backend.configured(replace(backend.config, matmul="fp16"))
        super().__init__(backend.with_device(overlaps_launches=False))

    def _within(self, within_limit: bool, limit: str) -> type[Library]:
        """Return the class that takes a call: `KernelLibrary` within the limit, or else plain PyTorch."""
        if not within_limit:
            _note_fallback(limit)
        return KernelLibrary if within_limit else Library

    def fwht(self, p: FwhtProblem, out: Tensor) -> None:
        limit = f"fwht's kernel takes blocks of up to {MAX_BLOCK}"
        self._within(p.block <= MAX_BLOCK, limit).fwht(self, p, out)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, out: Tensor, sum_out: Tensor
    ) -> None:
        limit = f"add_rms_norm's kernel takes rows up to {MAX_NORM_WIDTH}"
        chosen = self._within(len(weight) <= MAX_NORM_WIDTH, limit)
        chosen.add_rms_norm(self, x, residual, weight, eps, out, sum_out)

    def solve_tri(self, a: Tensor, b: Tensor, out: Tensor, unit_diagonal: bool) -> None:
        chosen = self._within(a.shape[-1] <= MAX_SYSTEM, f"solve_tri's kernel takes n up to {MAX_SYSTEM}")
        chosen.solve_tri(self, a, b, out, unit_diagonal)

    def matmul(self, x: Tensor, weight: PackedWeight) -> Tensor:
        limit = f"matmul's kernels take widths from {MIN_MATMUL_WIDTH}"
        return self._within(weight.width >= MIN_MATMUL_WIDTH, limit).matmul(self, x, weight)

    def dequantize(self, weight: PackedWeight, rows: slice, dtype: torch.dtype) -> Tensor:
        """Dequantize with the embedding kernel, which looks the rows up as if they were tokens."""
        numbers = torch.arange(rows.start, rows.stop, dtype=torch.int32, device=self.device.place)
        out = torch.empty(len(numbers), weight.width, dtype=dtype, device=self.device.place)
        context = weight.context(self.device, DenseBatch(len(numbers), self.device, numbers))
        self.run(self.lower(Embed(weight.matrix), context, [], [out]))
        return out

    def attention(self, q: Tensor, keys: KVPool, values: KVPool, scoring: Scoring) -> Tensor:
        if q.shape[3] > MAX_HEAD_DIM:
            _note_fallback(f"attention's kernel takes heads of up to {MAX_HEAD_DIM}")
            return super().attention(q, keys, values, scoring)
        out = q.new_empty(q.shape)
        self.run(bind_dense(self.device, by_vectors(q), keys, values, out, scoring))
        return out

    def gated_delta_rule(self, problem: DeltaProblem) -> tuple[Tensor, Tensor]:
        # Without matrix cores a chunk's q and k wait in shared memory as fp32, and heads of 128 fill it.
        largest = MAX_HEAD_DIM if self.device.target.matrix_instruction else MAX_HEAD_DIM // 2
        if max(problem.q.shape[3], problem.v.shape[3]) > largest:
            _note_fallback(f"gated_delta_rule's kernel takes heads of up to {largest}")
            return super().gated_delta_rule(problem)
        p = problem.padded()
        # With `cu_seqlens`, a token may be in no sequence.
        out = p.v.new_empty(p.v.shape) if p.cu_seqlens is None else p.v.new_zeros(p.v.shape)
        after = p.v.new_empty(p.state_shape() if p.keep_state else (0,), dtype=torch.float32)
        q, k, v = (as_rows(x.flatten(2)).unflatten(1, x.shape[2:]) for x in p[:3])
        launches = sequences.bind(
            self.device, q, k, v, p.g.contiguous(), p.beta.contiguous(), out,
            before=None if p.initial_state is None else p.initial_state.contiguous(),
            after=after if p.keep_state else None, bounds=p.row_bounds(), scale=p.scale, eps=p.eps,
        )  # fmt: skip
        self.run(launches)
        return problem.unpadded(out, after)
