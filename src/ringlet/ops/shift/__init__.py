"""Each token's row becomes that of the token before it. A sequence's first token gets zeros."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ringlet.device import Device
from ringlet.ops.op import Cache, Context, Launch, Op


@dataclass(frozen=True, eq=False)
class Shift(Op):
    width: int

    def cache(self, device: Device) -> Cache:
        """The last token's row."""
        return Cache(False, ((self.width,),), torch.float32)

    def reference(self, context: Context, *inputs: Tensor) -> Sequence[Tensor]:
        (x,), (last,) = inputs, context.caches[self]
        out = x.roll(1, 0)
        for rows, chunk in context.batch.chunks:
            out[rows.start] = last[chunk.read_slot] if chunk.past else 0
            last[chunk.write_slot] = x[rows.stop - 1]
        return [out]

    def gpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        from ringlet.ops.shift import gpu

        return gpu.bind(context, inputs[0], context.caches[self][0], outputs[0])

    def cpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        from ringlet.ops.shift import cpu

        return cpu.bind(context, inputs[0], context.caches[self][0], outputs[0])
