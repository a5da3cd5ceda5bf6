"""Binds attention and latent attention: the prologue, FlashAttention, and the merge of its slices."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ringlet.backends.base import Launch
from ringlet.backends.base.batch import MAX_PREFILLS
from ringlet.backends.common.kv_pools import KVPool, kv_pools
from ringlet.backends.webgpu.attention.append import Source, bind_append, bind_pool
from ringlet.backends.webgpu.attention.rounding import RoundedAttention
from ringlet.backends.webgpu.core import lowers
from ringlet.backends.webgpu.core.buffer import Array, GpuBuffer, Param, Scalars
from ringlet.backends.webgpu.core.context import BufferList, Context, ceil_div, power_of_two
from ringlet.backends.webgpu.epilogue import bind_epilogues
from ringlet.graph.ops.attention import Attention, LatentAttention
from ringlet.graph.ops.base import Layout
from ringlet.graph.ops.epilogue import Epilogue

MAX_SLICES = 32
WORKGROUPS = 256  # Keys are split until a launch has about this many.
MAX_STAGED = 4096  # elements of the queries in workgroup memory


class Part(NamedTuple):
    """Rows that one launch serves: the decodes, or the prefills."""

    rows: range
    is_decoding: bool
    queries: int  # in a tile
    tiles: int
    slices: int


class Flash:
    """Plans an op's launches. The prologue must write the queries to `prepared`."""

    def __init__(
        self, op: Attention | LatentAttention, context: Context, kv_heads: int, listed: int = 0
    ) -> None:
        self._op, self._context, self._kv_heads = op, context, kv_heads
        (key_dim, value_dim), self._group = op.dims, op.heads // kv_heads
        self._dim = key_dim + value_dim * isinstance(op, LatentAttention)
        context.require(self._dim <= MAX_STAGED // 4, f"heads of {self._dim}")
        self._listed = listed
        self._parts = list(self._plan())
        results = max(len(part.rows) * op.heads * part.slices for part in self._parts)
        shapes = (context.batch.bucket.rows, op.heads * self._dim), (results, 4 + value_dim)
        self.prepared, self._partial = context.store.scratch(*shapes)

    def _plan(self) -> Iterator[Part]:
        batch = self._context.batch
        decodes = batch.bucket.rows if self._listed else batch.bucket.decodes
        for rows, is_decoding in (range(decodes), True), (range(decodes, batch.bucket.rows), False):
            if not rows:
                continue
            most = min(power_of_two(MAX_STAGED // self._dim + 1) // 2, 16)
            queries = min(max(power_of_two(self._group), 4), most) if is_decoding else most
            tiles = (
                len(rows) * ceil_div(self._group, queries)
                if is_decoding
                else ceil_div(len(rows) * self._group, queries)
            )
            slices = min(max(WORKGROUPS // (tiles * self._kv_heads), 1), MAX_SLICES, batch.max_pages)
            yield Part(rows, is_decoding, queries, tiles if is_decoding else tiles + MAX_PREFILLS - 1, slices)

    def bind(
        self, keys: KVPool, values: KVPool, out: GpuBuffer, sinks: Any = None, **options: Any
    ) -> list[Launch]:
        return [
            launch
            for part in self._parts
            for launch in (self._attend(part, keys, values, options), self._merge(part, values, out, sinks))
        ]

    def _attend(self, part: Part, keys: KVPool, values: KVPool, options: dict[str, Any]) -> Launch:
        grid = part.tiles, self._kv_heads, part.slices
        return self._context.launch(
            "attention/flash", grid, 0 if part.is_decoding else self._operations, THREADS=256,
            QUERIES=part.queries, LOADS=32 // part.queries, GROUP=self._group, KV_HEADS=self._kv_heads,
            KEY_DIM=self._op.dims[0], KEY_TYPE=keys.kind, VALUE_TYPE=values.kind, DECODING=part.is_decoding,
            LATENT=isinstance(self._op, LatentAttention), LISTED=self._listed, MAX_PREFILLS=MAX_PREFILLS,
            prepared=Array(self.prepared, "vec4f"), **bind_pool("keys", keys), **bind_pool("values", values),
            **self._slices(part), **options,
        )  # fmt: skip

    def _merge(self, part: Part, values: KVPool, out: GpuBuffer, sinks: Any) -> Launch:
        heads, threads = self._op.heads, max(power_of_two(self._op.dims[1]) // 4, MAX_SLICES)
        layout = self._op.layout if isinstance(self._op, RoundedAttention) else Layout.DENSE
        _, ending = bind_epilogues(self._context, [Epilogue(layout=layout)], [out], SINKS=sinks)
        arguments = ending | self._slices(part) | {"THREADS": threads, "HEADS": heads, "BLOCK": values.block}
        return self._context.launch("attention/merge", [heads, len(part.rows)], **arguments)

    def _slices(self, part: Part) -> dict[str, Any]:
        return self._context.batch_arguments() | {
            "partial": Array(self._partial, "vec4f"),
            "first_row": Param(part.rows.start),
            "slices": Param(part.slices),
            "VALUE_DIM": self._op.dims[1],
        }

    def _operations(self) -> float:
        """Estimate the work of the step that is loaded. It grows with the context, without a bound."""
        window = getattr(self._op, "window", None) or math.inf
        lengths = ((len(seq.tokens), seq.num_computed_tokens) for _, seq in self._context.batch.seqs)
        return 4.0 * self._op.heads * self._dim * sum(new * min(past + new, window) for new, past in lengths)


@lowers(Attention)
@lowers(RoundedAttention)
def lower(op: Attention, context: Context, inputs: BufferList, outputs: BufferList) -> list[Launch]:
    context = context.for_window(op.window)
    (keys, values), flash = (
        kv_pools(op, context, GpuBuffer.viewed),
        Flash(op, context, op.kv_heads, op.listed),
    )
    sources = [
        Source(x, op.dim, block, pool, bias, norm, turned=pool is not values)
        for x, block, pool, bias, norm in zip(
            inputs,
            (keys.block, keys.block, values.block),
            (None, keys, values),
            op.biases,
            op.norms,
            strict=False,
        )
    ]
    sources[0] = sources[0]._replace(query_scale=op.query_scale)
    options: dict[str, Any] = {"CAUSAL": op.causal, "WINDOW": op.window or 0, "RANGED": op.ranged}
    options |= {"listed": Scalars(inputs[3])} if op.listed else {}
    return [
        *bind_append(context, sources, op.rope, flash.prepared),
        *flash.bind(keys, values, outputs[0], op.sinks, SCALE=float(op.scale or op.dim**-0.5), **options),
    ]


@lowers(LatentAttention)
def lower_latent(
    op: LatentAttention, context: Context, inputs: BufferList, outputs: BufferList
) -> list[Launch]:
    (keys, latents), (key_dim, rank), (q, q_latent, k, latent) = (
        kv_pools(op, context, GpuBuffer.viewed),
        op.dims,
        inputs,
    )
    flash = Flash(op, context, 1)
    sources = [
        Source(q, key_dim, keys.block, turned=True),
        Source(q_latent, rank, latents.block, start=key_dim),
        Source(k, key_dim, keys.block, keys, turned=True),
        Source(latent, rank, latents.block, latents, norm=op.norm),
    ]
    return [
        *bind_append(context, sources, op.rope, flash.prepared),
        *flash.bind(keys, latents, outputs[0], SCALE=float(op.scale), CAUSAL=True, WINDOW=0, RANGED=False),
    ]
