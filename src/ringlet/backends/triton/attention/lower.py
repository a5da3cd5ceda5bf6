"""Binds attention's launches: over the paged KV cache for the engine, or a dense batch for `ringlet.ops`."""

from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.language import constexpr

from ringlet.backends.base import Batch, Launch
from ringlet.backends.common.context import Context, TensorList, torch_dtype
from ringlet.backends.common.device import Device
from ringlet.backends.common.kv_pools import KVPool, kv_pools
from ringlet.backends.common.scoring import Scoring
from ringlet.backends.triton.attention import tiles
from ringlet.backends.triton.attention.append import Heads, rope, rope_and_append
from ringlet.backends.triton.attention.flash import attend_prefill
from ringlet.backends.triton.attention.softmax import ScoringArgs, bind_rule
from ringlet.backends.triton.attention.sparse import attend_listed
from ringlet.backends.triton.attention.split_kv import KVSplits, attend_decode, attend_short, merge_splits
from ringlet.backends.triton.attention.vectors import Vectors, bind_vectors
from ringlet.backends.triton.core import lowers
from ringlet.backends.triton.core.batch import SHORT_PREFILL, max_tiles
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.strided import Strided
from ringlet.graph.memory import Needs
from ringlet.graph.ops.attention import Attention, Rope
from ringlet.graph.ops.elementwise import Elementwise
from ringlet.graph.ops.epilogue import Epilogue
from ringlet.graph.ops.norm import RMSNormWeight
from ringlet.quant import DType
from ringlet.weights import Rotation


class Problem(NamedTuple):
    device: Device
    q: Vectors
    k: Vectors
    v: Vectors
    out: Vectors
    rule: ScoringArgs
    pages: Tensor | None = None
    tokens: int = 0  # queries per sequence in a dense batch
    keys: int = 0
    block: int = 1  # the block size of the values' Hadamard transform, if `merge_splits` is to undo it


def bind_heads(
    context: Context, dim: int, x: Tensor, bias: Any = None, norm: RMSNormWeight | None = None, block: int = 1
) -> Heads:
    gain, eps = (context.constant(norm.weight), norm.eps) if norm else (None, None)
    return Heads(Strided.of(x), context.constant(bias), gain, eps, constexpr(block), constexpr(dim))


def bind_rope(context: Context, op: Rope) -> tuple[Tensor, float | None, Tensor, Tensor | None]:
    frequencies, batch = context.store.constant(op.frequencies), context.batch
    positions = batch.positions if op.axes is None else batch.coordinates
    return (
        frequencies,
        None if op.magnitude == 1 else op.magnitude,
        positions,
        context.constant(op.column_axes),
    )


def of_rows(x: Tensor, heads: int) -> Vectors:
    """View `[rows, heads * dim]` as `Vectors`, in which a span's first row serves as the page."""
    return bind_vectors([x.view(len(x), heads, 1, -1)])._replace(token_stride=heads)


def unrotate(context: Context, block: int, x: Tensor, out: Tensor) -> list[Launch]:
    """Bind the Hadamard transform that undoes that of quantized values."""
    op = Elementwise(epilogue=Epilogue(Rotation(block)))
    return lowers.of(op, context.device).lower(op, context, [x], [out])


@lowers(Rope)
def lower_rope(op: Rope, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    (x,), (out,) = inputs, outputs
    launch = KernelLaunch(
        rope, (len(x), x.shape[1] // op.dim), context.device, bind_heads(context, op.dim, x),
        *bind_rope(context, op), Strided.of(out), len(op.frequencies), op.adjacent, next_power_of_2(op.dim),
        num_warps=1,
    )  # fmt: skip
    return [launch]


def _needs(op: Attention, rows: int, device: Device) -> Needs:
    """Count the rotated queries, which for a large picture outgrow any matmul's scratch."""
    return Needs((4 if op.key_type == "f32" else 2) * rows * op.heads * op.dim)


@lowers(Attention, needs=_needs)
def lower(op: Attention, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    context, (out,), fused_rope = context.for_window(op.window), outputs, op.fused_rope
    device, batch, store = context.device, context.batch, context.store
    (decodes, prefill), group = batch.bucket, op.heads // op.kv_heads
    keys, values = kv_pools(op, context)
    may_be_short = op.causal and tiles.takes_short_tiles(group, op.dim, device)
    short = prefill if prefill <= SHORT_PREFILL and may_be_short else 0
    only_splits = not op.listed and short == prefill
    unrotates = values.block > 1 and not only_splits
    queries, rotated, *buffers = store.scratch(
        (out.shape, torch_dtype(keys.kind.dtype or DType.F16)),
        (out.shape if unrotates else (0,), torch.float32),
        *_slice_buffers(device, decodes, decodes, op.heads, op.kv_heads, op.dim),
        *_slice_buffers(device, short, 1, op.heads, op.kv_heads, op.dim),
    )

    k, v = (bind_vectors(pool.planes, pool.kind) for pool in (keys, values))
    rule = bind_rule(Scoring.of(op, context), op.heads, op.kv_heads, tiles.head_parts(k, device))
    q, result = of_rows(queries, op.heads), of_rows(rotated if unrotates else out, op.heads)
    p = Problem(device, q, k, v, result, rule, batch.page_table, block=values.block if only_splits else 1)
    blocks = keys.block, keys.block, values.block
    heads = map(partial(bind_heads, context, op.dim), cycle(inputs), op.biases, op.norms, blocks)
    appends, apart = len(inputs) > 1, tiles.appends_apart(len(out) * op.heads, device)
    append = KernelLaunch(
        rope_and_append, (len(out), op.kv_heads, group + 2 * appends if apart else 1), device,
        *heads, *bind_rope(context, fused_rope), batch.slot_mapping, p.q, k, v,
        len(fused_rope.frequencies), fused_rope.adjacent, group, apart,
        *(op.query_scale or (0, 1)), appends, num_warps=tiles.append_warps(1 if apart else group, op.dim),
    )  # fmt: skip
    launches: list[Launch] = [append]
    if op.listed:
        launches.append(_bind_listed(p, inputs[3], batch))
        decodes = short = prefill = 0
    if decodes:
        launches += _bind_slices(p, batch.decodes, buffers[0], buffers[1])
    if short:
        tokens = tiles.short_tokens(short, group, device)
        launches += _bind_slices(p, batch.prefills, buffers[2], buffers[3], tokens)
    elif prefill:
        tile = tiles.prefill_tile(p.q, k, v, device)
        launches += _bind_prefill(p, batch.prefills, tile, max_tiles(prefill, tile.queries))
    if unrotates:
        launches += unrotate(context, values.block, rotated, out)
    return launches


def bind_dense(
    device: Device, q: Tensor, k: KVPool, v: KVPool, out: Tensor, scoring: Scoring
) -> list[Launch]:
    """Bind attention over `[batch, heads, tokens, dim]` tensors, whose strides are whole vectors."""
    (batch, heads, tokens, dim), (_, kv_heads, keys, _) = q.shape, k.planes[0].shape
    caches = bind_vectors(k.planes, k.kind), bind_vectors(v.planes, v.kind)
    operands = bind_vectors([q]), *caches, bind_vectors([out])
    rule = bind_rule(scoring, heads, kv_heads, tiles.head_parts(caches[0], device))
    p = Problem(device, *operands, rule, None, tokens, keys)
    if tokens == 1:
        buffers = _slice_buffers(device, batch, batch, heads, kv_heads, dim)
        results, weights = (q.new_empty(shape, dtype=dtype) for shape, dtype in buffers)
        return _bind_slices(p, None, results, weights)
    tile = tiles.prefill_tile(p.q, p.k, p.v, device)
    return _bind_prefill(p, None, tile, batch * cdiv(tokens, tile.queries))


def _slice_buffers(
    device: Device, rows: int, tiles_at_once: int, heads: int, kv_heads: int, dim: int
) -> list[tuple[tuple[int, ...], torch.dtype]]:
    slices = rows, heads, tiles.decode_splits(max(tiles_at_once, 1) * kv_heads, device)
    return [((*slices, dim), torch.float32), (slices, torch.float32)]


def _bind_slices(
    p: Problem, spans: Tensor | None, results: Tensor, weights: Tensor, tokens: int = 1
) -> list[Launch]:
    """Bind split-KV attention and its merge: for decodes or, if `tokens > 1`, for short prefill chunks."""
    (rows, heads, count, dim), group = results.shape, p.rule.GROUP.value
    tile = tiles.decode_tile(tokens * group, p.q, p.k, p.v, p.device)
    facts = count, tile.keys, tile.queries, tokens, tiles.takes_fragments(p.k, tile, p.device)
    slices = KVSplits(results, weights, *map(constexpr, facts))
    arguments = p.device, p.q, p.k, p.v, slices, p.rule, spans, p.pages
    options: dict[str, Any] = {"num_warps": tile.warps, "num_stages": tile.stages}
    if tokens == 1:
        attending = KernelLaunch(attend_decode, (rows * heads // group, count), *arguments, p.keys, **options)
    else:
        attending = KernelLaunch(attend_short, (heads // group, count), *arguments, **options)
    dims, warps = tiles.merge_tile(rows * heads, count, p.device)
    grid, merging = (rows * heads, cdiv(dim, dims)), (slices, p.out, p.rule, spans, p.keys, dims, p.block)
    return [attending, KernelLaunch(merge_splits, grid, p.device, *merging, num_warps=warps)]


def _bind_listed(p: Problem, listed: Tensor, batch: Batch) -> Launch:
    (rows, width), heads, group = listed.shape, p.rule.HEADS.value, p.rule.GROUP.value
    tile = tiles.decode_tile(group, p.q, p.k, p.v, p.device)
    return KernelLaunch(
        attend_listed, (rows, heads // group), p.device, p.q, p.k, p.v, p.out, p.rule, Strided.of(listed),
        batch.slot_mapping, batch.positions, width, tile.queries, tile.keys,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def _bind_prefill(p: Problem, spans: Tensor | None, tile: tiles.Tile, count: int) -> list[Launch]:
    launch = KernelLaunch(
        attend_prefill, (count * p.rule.HEADS.value,), p.device,
        p.q, p.k, p.v, p.out, p.rule, spans, p.pages, p.tokens, p.keys, tile.queries, tile.keys,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return [launch]
