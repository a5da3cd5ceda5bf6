"""The recurrent part of a Gated DeltaNet layer: short convolution, gates, and the delta rule."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ringlet.device import Device
from ringlet.ops.delta import reference
from ringlet.ops.op import Cache, Context, Launch, Op


@dataclass(frozen=True, eq=False)
class GatedDelta(Op):
    """Takes q, k and v side by side before their convolution, then alpha and beta before their gates.

    Value head `j` reads key head `j % key_heads`.
    """

    key_heads: int
    value_heads: int
    dim: int
    taps: Tensor  # [taps, channels]; the last meets the current token
    rate: Tensor  # log decay = rate * softplus(alpha + bias)
    bias: Tensor
    eps: float

    def cache(self, device: Device) -> Cache:
        """The convolution's last inputs, position `p` at `p % taps`; and states `[heads, value, key]`."""
        return Cache(False, (tuple(self.taps.shape), (self.value_heads, self.dim, self.dim)), torch.float32)

    def reference(self, context: Context, *inputs: Tensor) -> Sequence[Tensor]:
        (mixed, alpha, beta), (rings, states) = inputs, context.caches[self]
        decay = self.rate.to(alpha) * softplus(alpha + self.bias.to(alpha))
        repeat = self.value_heads // self.key_heads
        out = mixed.new_zeros(len(mixed), self.value_heads * self.dim)
        for rows, chunk in context.batch.chunks:
            x, rings[chunk.write_slot] = reference.convolve(
                mixed[rows], self.taps, rings[chunk.read_slot], chunk.past
            )
            q, k, v = x.view(len(x), -1, self.dim).tensor_split([self.key_heads, 2 * self.key_heads], 1)
            q, k = (reference.unit_length(y, self.eps).repeat(1, repeat, 1) for y in (q, k))
            state = states[chunk.read_slot] if chunk.past else torch.zeros_like(states[0])
            read, states[chunk.write_slot] = reference.delta_rule(
                q * self.dim**-0.5, k, v, decay[rows], beta[rows].sigmoid(), state
            )
            out[rows] = read.flatten(1)
        return [out]

    def gpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        from ringlet.ops.delta import gpu

        return gpu.bind(context, self, inputs, outputs[0])

    def cpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        from ringlet.ops.delta import cpu

        return cpu.bind(context, self, inputs, outputs[0])
