"""Binds attention's prologue, and RoPE alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ringlet.backends.base import Launch
from ringlet.backends.common.kv_pools import KVPool
from ringlet.backends.webgpu.core import lowers
from ringlet.backends.webgpu.core.buffer import Array, GpuBuffer, Vectors
from ringlet.backends.webgpu.core.context import BufferList, Context, power_of_two
from ringlet.graph.ops.attention import QueryScale, Rope
from ringlet.graph.ops.norm import RMSNormWeight
from ringlet.quant.cache_types import CacheType

FLOAT_RUNS = {"f32": "vec4f", "f16": "vec2u", "bf16": "vec2u"}


class Source(NamedTuple):
    """An input of attention. It goes to `pool` or, with none, to column `start` of each head of `out`."""

    x: GpuBuffer
    dim: int
    block: int = 1
    pool: KVPool | None = None
    bias: np.ndarray | None = None
    norm: RMSNormWeight | None = None
    turned: bool = False
    query_scale: QueryScale | None = None
    start: int = 0


class Steps(NamedTuple):
    """What `append.wgsl` needs to know of a `Source`."""

    heads: int
    dim: int
    block: int
    kind: CacheType | None
    biased: bool
    eps: float | None
    turned: bool
    query_scale: QueryScale | None
    start: int


def bind_pool(name: str, pool: KVPool, *, scales: str = "u32") -> dict[str, Array]:
    elements = FLOAT_RUNS.get(pool.kind.name, "u32"), scales, "u32"
    return {f"{name}{i}": Array(plane, elements[i]) for i, plane in enumerate(pool.planes)}


def rope_arguments(context: Context, rope: Rope | None, **constants: np.ndarray | None) -> dict[str, Any]:
    """Return the arguments of `rotary.wgsl`, with further arrays among the constants."""
    if not rope:
        return context.constants(FREQUENCIES=None, AXES=None, **constants)
    shape = {"PAIRS": len(rope.frequencies), "ADJACENT": rope.adjacent, "MAGNITUDE": float(rope.magnitude)}
    return shape | context.constants(FREQUENCIES=rope.frequencies, AXES=rope.axes, **constants)


def bind_append(
    context: Context, sources: Sequence[Source], rope: Rope | None, out: GpuBuffer
) -> list[Launch]:
    """Bind one launch for all sources or, if the adapter allows too few bindings for that, one for each."""
    context.require(all(s.dim % 4 == 0 for s in sources), "heads that 4 does not divide")
    buffers, arrays, steps, shape = dict[str, Any](), dict[str, Any](), [], dict[str, int]()
    for i, s in enumerate(sources):
        heads, eps = s.x.width // s.dim, float(s.norm.eps) if s.norm else None
        kind, turned = s.pool.kind if s.pool else None, s.turned and rope is not None
        steps.append(
            Steps(heads, s.dim, s.block, kind, s.bias is not None, eps, turned, s.query_scale, s.start)
        )
        arrays |= {f"BIAS{i}": s.bias, f"GAIN{i}": s.norm.weight if s.norm else None}
        buffers[f"source{i}"] = Vectors(s.x)
        buffers |= bind_pool(f"pool{i}_", s.pool, scales="atomic<u32>") if s.pool else {"out": Vectors(out)}
        shape |= {"KV_HEADS": heads} if s.pool else {"OUT_DIM": out.width // heads}
    if len(sources) > 1 and len(buffers) + 2 > context.device.max_bindings:
        return [launch for source in sources for launch in bind_append(context, [source], rope, out)]
    grid, threads = (sum(s.heads for s in steps), len(out)), max(power_of_two(s.dim) // 4 for s in sources)
    arguments = buffers | shape | rope_arguments(context, rope, **arrays) | context.batch_arguments()
    return [
        context.launch("attention/append", grid, THREADS=max(threads, 32), SOURCES=tuple(steps), **arguments)
    ]


@lowers(Rope)
def lower_rope(op: Rope, context: Context, inputs: BufferList, outputs: BufferList) -> list[Launch]:
    return bind_append(context, [Source(inputs[0], op.dim, turned=True)], op, outputs[0])
