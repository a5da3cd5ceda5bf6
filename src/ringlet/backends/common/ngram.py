"""The launch of `NgramEmbed`, which is the host's work on every back end."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ringlet.backends.base import Buffer, HostLaunch, Launch
from ringlet.backends.common.store import AnyContext
from ringlet.graph.ops.ngram import NgramEmbed


@dataclass(frozen=True, eq=False)
class NgramLookup(HostLaunch):
    op: NgramEmbed
    context: AnyContext
    out: Buffer

    def __call__(self) -> None:
        op, batch, (states,) = self.op, self.context.batch, self.context.caches[self.op.cache]
        device, slots = batch.backend, [seq.read_slot for _, seq in batch.seqs]
        latest, kept = device.download(batch.latest)(), device.download(device.gather(states, slots))()
        for (rows, seq), earlier in zip(batch.seqs, kept, strict=True):
            before = earlier.astype(int).tolist() if seq.num_computed_tokens else [op.eos] * len(earlier)
            ids = np.array(before + [latest[-1 - token] if token < 0 else token for token in seq.tokens])
            embedded = np.asarray(op.table[op.rows(ids).ravel()].dequantize())
            device.upload(embedded.reshape(len(seq.tokens), -1), self.out[rows])
            device.upload(ids[-len(earlier) :].astype(kept.dtype), states[seq.write_slot])


def lower_ngram(
    op: NgramEmbed, context: AnyContext, inputs: Sequence[Buffer], outputs: Sequence[Buffer]
) -> list[Launch]:
    return [NgramLookup(op, context, outputs[0])]
