"""Mamba-2's selective scan, token by token."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from ringlet.backends.common.context import Context, as_tensor
from ringlet.backends.reference.delta import convolve
from ringlet.backends.reference.lowering import computes
from ringlet.graph.ops.ssm import SelectiveScan


@computes(SelectiveScan)
def _(op: SelectiveScan, context: Context, mixed: Tensor, steps: Tensor, z: Tensor) -> list[Tensor]:
    *rings, states = context.caches[op.cache]
    mixed = convolve(op.conv, mixed, rings[0], context.batch) if op.conv else mixed
    rate, bias, skip = (as_tensor(each).to(z)[:, None, None] for each in (op.rate, op.bias, op.skip))
    x = mixed[:, : op.width].reshape(-1, op.heads, op.dim, 1)
    groups = mixed[:, op.width :].reshape(-1, 2, op.groups, 1, op.state_dim)
    b, c = groups.repeat_interleave(op.heads // op.groups, 2).unbind(1)
    steps, out = softplus(steps[:, :, None, None] + bias), skip * x
    for rows, seq in context.batch.seqs:
        state = states[seq.read_slot] if seq.num_computed_tokens else torch.zeros_like(states[0])
        for t in range(rows.start, rows.stop):
            state = (rate * steps[t]).exp() * state + steps[t] * x[t] * b[t]
            out[t] += state @ c[t].mT
        states[seq.write_slot] = state
    return [out.flatten(1) * silu(z)]
