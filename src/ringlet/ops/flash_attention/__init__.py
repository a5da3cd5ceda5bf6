"""Causal attention over a paged cache, with the bias, norm and RoPE of its queries and keys."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ringlet.device import Device
from ringlet.ops.batch import PAGE
from ringlet.ops.flash_attention import reference
from ringlet.ops.flash_attention.cache_types import CACHE_TYPES, CacheType
from ringlet.ops.flash_attention.reference import Pool, Rope
from ringlet.ops.flash_attention.scoring import Scoring
from ringlet.ops.norm import Gain
from ringlet.ops.op import Cache, Context, Launch, Op
from ringlet.weights.rotation import hadamard

__all__ = ["Attention", "Rope"]

VALUE_ROTATION = 64  # as in llama.cpp, which rotates only heads that this divides


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Takes q, k and v. Head `h` reads KV head `h // (heads / kv_heads)`."""

    heads: int
    kv_heads: int
    dim: int
    rope: Rope
    q_norm: Gain | None = None
    k_norm: Gain | None = None
    key_type: str | None = None  # None: the device's setting, else f16 for kernels and f32 for the reference
    value_type: str | None = None
    scale: float | None = None  # of the scores; None: one over the root of `dim`
    window: int | None = None  # a query sees this many keys, its own included
    sinks: Tensor | None = None  # [heads]: a score that has no value
    biases: tuple[Tensor | None, ...] = (None, None, None)  # of q, k and v; a fusion puts them here

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.scale or self.dim**-0.5, window=self.window, sinks=self.sinks)

    def cache(self, device: Device) -> Cache:
        """The planes of the keys, then of the values, each measured in fp16."""
        planes = [plane for kind in self._types(device) for plane in kind.planes(self.dim)]
        shapes = tuple((self.kv_heads, PAGE, width * dtype.itemsize // 2) for width, dtype in planes)
        return Cache(True, shapes, torch.float16, self.window or 0)

    def pools(self, context: Context) -> tuple[Pool, Pool]:
        memory = iter(context.caches[self])

        def pool(kind: CacheType, block: int) -> Pool:
            planes = [next(memory).view(dtype) for _, dtype in kind.planes(self.dim)]
            return Pool(kind, planes, block if kind.bits and self.dim % VALUE_ROTATION == 0 else 1)

        keys, values = self._types(context.device)
        return pool(keys, self.dim & -self.dim), pool(values, VALUE_ROTATION)

    def reference(self, context: Context, *inputs: Tensor) -> Sequence[Tensor]:
        q, k, v = (x if bias is None else x + bias for x, bias in zip(inputs, self.biases, strict=True))
        keys, values = self.pools(context)

        def turn(x: Tensor, norm: Gain | None, past: int) -> Tensor:
            x = norm.reference(x) if norm else x
            return self.rope.apply(x.reshape(len(x), -1, self.dim), past)

        out = q.new_zeros(len(q), self.heads, self.dim)
        for rows, chunk in context.batch.chunks:
            queries = hadamard(turn(q[rows], self.q_norm, chunk.past), keys.block)
            all_keys = keys.append(chunk, turn(k[rows], self.k_norm, chunk.past))
            all_values = values.append(chunk, v[rows].reshape(-1, self.kv_heads, self.dim))
            oldest = max(chunk.past + 1 - self.window, 0) if self.window else 0  # before it may lie anything
            heads_first = (x.transpose(0, 1)[None] for x in (queries, all_keys[oldest:], all_values[oldest:]))
            out[rows] = reference.attend(*heads_first, scoring=self.scoring)[0].transpose(0, 1)
        return [hadamard(out, values.block).flatten(1)]

    def bind(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        if self.window and context.batch.sliding:
            context = replace(context, batch=context.batch.sliding)
        return super().bind(context, inputs, outputs)

    def gpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        from ringlet.ops.flash_attention import gpu

        return gpu.bind(context, self, inputs, outputs[0])

    def cpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        from ringlet.ops.flash_attention import cpu

        return cpu.bind(context, self, inputs, outputs[0])

    def _types(self, device: Device) -> tuple[CacheType, CacheType]:
        default, settings = "f32" if device.kernels == "reference" else "f16", device.settings
        keys, values = self.key_type or settings.cache_type_k, self.value_type or settings.cache_type_v
        return CACHE_TYPES[keys or default], CACHE_TYPES[values or default]
