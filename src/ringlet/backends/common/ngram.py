"""The launch of `NgramEmbed`, which is the host's work on every back end."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context, TensorList, as_tensor
from ringlet.backends.common.host_call import HostLaunch
from ringlet.graph.ops.ngram import NgramEmbed


@dataclass(frozen=True, eq=False)
class NgramLookup(HostLaunch):
    op: NgramEmbed
    context: Context
    out: Tensor

    def __call__(self) -> None:
        op, batch, (states,) = self.op, self.context.batch, self.context.caches[self.op.cache]
        latest, kept = batch.latest.cpu().numpy(), states[[seq.read_slot for _, seq in batch.seqs]].cpu()
        for (rows, seq), earlier in zip(batch.seqs, kept, strict=True):
            before = earlier.long().tolist() if seq.num_computed_tokens else [op.eos] * len(earlier)
            ids = np.array(before + [latest[-1 - token] if token < 0 else token for token in seq.tokens])
            self.out[rows] = as_tensor(op.table[op.rows(ids).ravel()].dequantize()).view(len(seq.tokens), -1)
            states[seq.write_slot] = torch.from_numpy(ids[-len(earlier) :])


def lower_ngram(op: NgramEmbed, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    return [NgramLookup(op, context, outputs[0])]
