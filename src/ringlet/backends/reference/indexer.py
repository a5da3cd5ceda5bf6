"""The indexer of sparse attention."""

import torch
from torch import Tensor

from ringlet.backends.common.context import Context
from ringlet.backends.reference.attention import apply_rope
from ringlet.backends.reference.lowering import computes
from ringlet.backends.reference.norm import apply_norm
from ringlet.graph.ops.indexer import Indexer
from ringlet.graph.ops.state import PAGE


@computes(Indexer)
def _(op: Indexer, context: Context, q: Tensor, k: Tensor) -> list[Tensor]:
    cached, pooled = (cache.flatten(0, 1) for cache in context.caches[op.cache])
    out = q.new_full((len(q), op.width), -1)
    for rows, seq in context.batch.seqs:
        past = seq.num_computed_tokens
        at = torch.arange(past + len(seq.tokens))
        slots = torch.tensor(seq.pages)[at // PAGE] * PAGE + at % PAGE
        cached[slots[past:]] = k[rows]
        blocks = slots[: len(at) // op.block * op.block].view(-1, op.block)
        if len(blocks):
            means = apply_norm(op.norm, cached[blocks].mean(1))
            starts = torch.arange(len(blocks)) * op.block
            pooled[blocks[:, 0] // op.block] = apply_rope(op.rope, means, starts)[:, 0]
        for row, length in enumerate(range(past + 1, len(at) + 1), rows.start):
            whole = chosen = blocks[: length // op.block]
            if len(whole) > op.count:
                keys = pooled[whole[:, 0] // op.block]
                scores = (keys @ q[row].view(op.heads, -1).T).relu().sum(1).cpu()
                chosen = whole[scores.argsort(descending=True, stable=True)[: op.count].sort().values]
            listed = torch.cat([chosen.flatten(), slots[whole.numel() : length]])
            out[row, : len(listed)] = listed
    return [out]
