"""The functions of `ringlet.ops` on a CPU: the one module here that imports PyTorch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.arguments import SIGNS, DeltaProblem, DenseBatch, FwhtProblem, PackedWeight
from ringlet.backends.common.context import TensorList, as_array, as_tensor
from ringlet.backends.common.kv_pools import KVPool
from ringlet.backends.common.scoring import Scoring
from ringlet.backends.common.store import AnyContext, BaseContext
from ringlet.backends.cpu import delta, elementwise, norm, solve
from ringlet.backends.cpu.attention.flash import ScoringArgs
from ringlet.backends.cpu.attention.lower import bind_dense
from ringlet.backends.cpu.core.arithmetic import Rows
from ringlet.backends.cpu.core.context import Device, Store
from ringlet.backends.cpu.core.epilogue import EpilogueArgs
from ringlet.backends.cpu.matmul.layout import restore_rows
from ringlet.backends.cpu.matmul.loading import make_resident
from ringlet.backends.reference.delta import unit_length
from ringlet.backends.reference.library import KernelLibrary
from ringlet.graph.ops.base import Op
from ringlet.quant import Packed, WeightType
from ringlet.weights import Matrix


def _arrays(*tensors: Any) -> list[Any]:
    return [x if x is None else as_array(x) for x in tensors]


def _bind_fwht(device: Device, p: FwhtProblem, out: Tensor) -> list[Launch]:
    epilogue = EpilogueArgs(Rows.of(as_array(out)), 0, p.block, p.factor)
    if p.signs is not None:
        signs, last = as_array(p.signs.float()), p.signs_last
        epilogue = epilogue._replace(signs=signs, signs_first=not last, signs_last=last)
    return elementwise.bind_blocks(device, p.fn, _arrays(*p.inputs), epilogue)


def _bind_add_rms_norm(
    device: Device, inputs: TensorList, weight: Tensor, eps: float, normed: Tensor, summed: Tensor
) -> list[Launch]:
    return norm.bind_tensors(
        device, _arrays(*inputs), as_array(weight.float()), eps, *_arrays(normed, summed)
    )


def _bind_solve_tri(device: Device, a: Tensor, b: Tensor, x: Tensor, unit_diagonal: bool) -> list[Launch]:
    return solve.bind(device, as_array(a), as_array(b), as_array(x), unit_diagonal)


def _additive(mask: Tensor) -> Tensor:
    """Convert a mask to additive fp32, without materializing its broadcast axes."""
    distinct = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
    return (distinct.float().log() if mask.dtype == torch.bool else distinct.float()).expand(mask.shape)


class CpuLibrary(KernelLibrary):
    bind_fwht = staticmethod(_bind_fwht)
    bind_add_rms_norm = staticmethod(_bind_add_rms_norm)
    bind_solve_tri = staticmethod(_bind_solve_tri)

    def make_resident(self, packed: Packed) -> tuple[Tensor | None, ...]:
        matrix = Matrix((Packed(packed.type, as_array(as_tensor(packed.blocks).cpu())),))
        return tuple(map(as_tensor, make_resident(Store(self.device), matrix)))

    def restore_rows(self, planes: Sequence[Any], kind: WeightType, width: int, rows: slice) -> Packed:
        return Packed(kind, as_tensor(restore_rows(_arrays(*planes), kind, width, rows).blocks))

    def context(self, weight: PackedWeight, rows: int) -> AnyContext:
        store, batch = Store(self.device), DenseBatch(rows, self.device)
        store.keep(SIGNS, lambda: _arrays(weight.signs)[0])
        store.keep(weight.matrix, lambda: _arrays(*weight.planes))
        batch.live = np.array([rows], np.int32)
        return BaseContext(self.device, store, batch)

    def lower(
        self, op: Op, context: AnyContext, inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> list[Launch]:
        return super().lower(op, context, _arrays(*inputs), _arrays(*outputs))

    def matmul(self, x: Tensor, weight: PackedWeight) -> Tensor:
        """Widen `x` to fp32 first, so that there is only one variant of the kernel to compile."""
        return super().matmul(x.float(), weight).to(x.dtype)

    def attention(self, q: Tensor, keys: KVPool, values: KVPool, scoring: Scoring) -> Tensor:
        by_token = q.transpose(1, 2).float().contiguous()
        out = torch.empty_like(by_token)
        keys, values = (pool._replace(planes=_arrays(*pool.planes)) for pool in (keys, values))
        mask = None if scoring.mask is None else _additive(scoring.mask)
        sinks, slopes, added = _arrays(scoring.sinks, scoring.alibi_slopes, mask)
        rules = ScoringArgs.of(scoring.causal, scoring.window, sinks, scoring.softcap, slopes, added)
        self.run(
            bind_dense(self.device, as_array(by_token), keys, values, as_array(out), scoring.scale, rules)
        )
        return q.new_empty(q.shape).copy_(out.transpose(1, 2))

    def gated_delta_rule(self, problem: DeltaProblem) -> tuple[Tensor, Tensor]:
        p = problem.padded()
        q, k, v, g, beta = (x.flatten(0, 1).float().contiguous() for x in p[:5])
        if p.eps is not None:
            q, k = unit_length(q, p.eps), unit_length(k, p.eps)
        out, states = torch.zeros_like(v), p.starting_state()
        arrays = _arrays(q, k, v, g, beta, out, states, p.row_bounds())
        self.run(delta.bind_sequences(self.device, arrays[:6], arrays[6], arrays[7], p.scale))
        return problem.unpadded(out, states)
