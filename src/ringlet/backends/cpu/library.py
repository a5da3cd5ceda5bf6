"""The functions of `ringlet.ops` on a CPU."""

import torch
from torch import Tensor

from ringlet.backends.common.arguments import DeltaProblem, PackedWeight
from ringlet.backends.common.kv_cache import KVPool
from ringlet.backends.common.scoring import Scoring
from ringlet.backends.cpu import delta, elementwise, norm, solve
from ringlet.backends.cpu.attention.lower import bind_dense
from ringlet.backends.reference.delta import unit_length
from ringlet.backends.reference.library import KernelLibrary


class CpuLibrary(KernelLibrary):
    bind_fwht = staticmethod(elementwise.bind_blocks)
    bind_add_rms_norm = staticmethod(norm.bind_tensors)
    bind_solve_tri = staticmethod(solve.bind)

    def matmul(self, x: Tensor, weight: PackedWeight) -> Tensor:
        """Widen `x` to fp32 first, so that there is only one variant of the kernel to compile."""
        return super().matmul(x.float(), weight).to(x.dtype)

    def attention(self, q: Tensor, keys: KVPool, values: KVPool, scoring: Scoring) -> Tensor:
        by_token = q.transpose(1, 2).float().contiguous()
        out = torch.empty_like(by_token)
        self.run(bind_dense(self.device, by_token, keys, values, out, scoring))
        return q.new_empty(q.shape).copy_(out.transpose(1, 2))

    def gated_delta_rule(self, problem: DeltaProblem) -> tuple[Tensor, Tensor]:
        p = problem.padded()
        q, k, v, g, beta = (x.flatten(0, 1).float().contiguous() for x in p[:5])
        if p.eps is not None:
            q, k = unit_length(q, p.eps), unit_length(k, p.eps)
        out, states = torch.zeros_like(v), p.starting_state()
        self.run(delta.bind_sequences(self.device, q, k, v, g, beta, out, states, p.row_bounds(), p.scale))
        return problem.unpadded(out, states)
