"""Causal attention over a paged cache, with the norm and RoPE of its queries and keys."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ringlet.device import Device
from ringlet.ops.batch import PAGE
from ringlet.ops.flash_attention import reference
from ringlet.ops.flash_attention.reference import Rope
from ringlet.ops.norm import Gain
from ringlet.ops.op import Cache, Context, Launch, Op

__all__ = ["Attention", "Rope"]


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Takes q, k and v. Head `h` reads KV head `h // (heads / kv_heads)`."""

    heads: int
    kv_heads: int
    dim: int
    rope: Rope
    q_norm: Gain | None = None
    k_norm: Gain | None = None

    def cache(self, device: Device) -> Cache:
        page = self.kv_heads, PAGE, self.dim
        return Cache(True, (page, page), torch.float32 if device.kernels == "reference" else torch.float16)

    def reference(self, context: Context, *inputs: Tensor) -> Sequence[Tensor]:
        (q, k, v), (keys, values) = inputs, context.caches[self]

        def turn(x: Tensor, norm: Gain | None, past: int) -> Tensor:
            x = norm.reference(x) if norm else x
            return self.rope.apply(x.reshape(len(x), -1, self.dim), past)

        out = torch.zeros_like(q)
        for rows, chunk in context.batch.chunks:
            attended = reference.attend(
                turn(q[rows], self.q_norm, chunk.past),
                reference.append(keys, chunk, turn(k[rows], self.k_norm, chunk.past)),
                reference.append(values, chunk, v[rows].reshape(-1, self.kv_heads, self.dim)),
            )
            out[rows] = attended.flatten(1)
        return [out]

    def gpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        from ringlet.ops.flash_attention import gpu

        return gpu.bind(context, self, inputs, outputs[0])
