"""Sparse attention: the indexer, and attention over the keys that it has listed."""

import math

import numpy as np

from ringlet.backends.base import Launch
from ringlet.backends.base.batch import SPAN_FIELDS
from ringlet.backends.cpu.attention.append import HeadNorm, RopeArgs, fill_angles, norm_and_rope
from ringlet.backends.cpu.attention.flash import Problem
from ringlet.backends.cpu.attention.vectors import decode_one, index_of, rotate
from ringlet.backends.cpu.core import lowers
from ringlet.backends.cpu.core.arithmetic import Rows, copy, dot, exp, fill, padded, whole_vectors
from ringlet.backends.cpu.core.batch import read_span
from ringlet.backends.cpu.core.context import Arrays, Context
from ringlet.backends.cpu.core.isa import LANES
from ringlet.backends.cpu.core.kernel import inline, jit
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.backends.cpu.core.values import Pointer
from ringlet.backends.cpu.core.vector import load, store, total, view, zeros
from ringlet.graph.ops.indexer import Indexer
from ringlet.graph.ops.state import PAGE


@jit
def append_index_keys(
    task: int, x: Pointer, k: Rows, keys: Pointer, pooled: Pointer, spans: Pointer, slot_mapping: Pointer,
    dim: int, block: int, norm: HeadNorm, rope: RopeArgs,
) -> None:  # fmt: skip
    """Cache one sequence's keys, and make the key of each block that they finish."""
    span, angles = read_span(spans, task), x + whole_vectors(dim)
    for token in range(span.tokens):
        slot = np.int64(slot_mapping[span.row + token])
        copy(k.start + (span.row + token) * k.stride, keys + slot * dim, dim)
        if slot % block == block - 1:
            fill(x, dim, 0.0)
            for earlier in range(slot + 1 - block, slot + 1):
                for i in range(dim):
                    x[i] += keys[earlier * dim + i] / block
            fill_angles(angles, rope, span.row + token, span.past + token + 1 - block)
            norm_and_rope(x, dim, norm, rope, angles)
            copy(x, pooled + slot // block * dim, dim)


@inline
def _slot_of(pages: Pointer, position: int) -> int:
    return int(pages[position // PAGE] * PAGE + position % PAGE)


@jit
def _count_above(bits: Pointer, count: int, bound: int) -> int:
    above = 0
    for i in range(count):
        above += bits[i] > bound
    return above


@jit
def choose_blocks(
    row: int, scores: Pointer, q: Rows, pooled: Pointer, spans: Pointer, sequences: int, pages: Pointer,
    out: Rows, heads: int, dim: int, block: int, count: int,
) -> None:  # fmt: skip
    """List one row's slots. The cut is found by bisection on the scores' bits, which sort as they do."""
    for sequence in range(sequences):
        span = read_span(spans, sequence)
        if not span.row <= row < span.row + span.tokens:
            continue
        length, own, bits = span.past + row - span.row + 1, pages + span.first_page, view(scores, "int32")
        whole, cut, listed = length // block, 0, out.start + row * out.stride
        for each in range(whole):
            key, scores[each] = pooled + _slot_of(own, each * block) // block * dim, 0.0
            for head in range(heads if whole > count else 0):
                scores[each] += max(dot(q.start + row * q.stride + head * dim, key, dim), 0.0)
            bits[each] &= 0x7FFFFFFF
        for bit in range(30 if whole > count else -1, -1, -1):
            cut |= (_count_above(bits, whole, (cut | 1 << bit) - 1) >= count) << bit
        ties, place = count - _count_above(bits, whole, cut), 0
        for each in range(whole + 1):
            ties -= each < whole and bits[each] == cut
            if each == whole or bits[each] > cut or (bits[each] == cut and ties >= 0):
                for position in range(each * block, min((each + 1) * block, length)):
                    listed[place] = _slot_of(own, position)
                    place += 1
        for spare in range(place, out.stride):
            listed[spare] = -1.0


@lowers(Indexer)
def lower(op: Indexer, context: Context, inputs: Arrays, outputs: Arrays) -> list[Launch]:
    (q, k), (out,), (keys, pooled) = map(Rows.of, inputs), outputs, context.caches[op.cache]
    device, batch, dim = context.device, context.batch, op.rope.dim
    sequences, prologue = (
        len(batch.spans) // SPAN_FIELDS,
        (HeadNorm.of(context, op.norm), RopeArgs.of(context, op.rope)),
    )
    appending = k, keys, pooled, batch.spans, batch.slot_mapping, dim, op.block, *prologue
    choosing = (
        q,
        pooled,
        batch.spans,
        sequences,
        batch.page_table,
        Rows.of(out),
        op.heads,
        dim,
        op.block,
        op.count,
    )
    return [
        CpuLaunch(append_index_keys, sequences, device, *appending, scratch=2 * padded(dim)),
        CpuLaunch(choose_blocks, len(out), device, *choosing, scratch=batch.max_pages * PAGE // op.block),
    ]


def listed_scratch(group: int, dim: int, listed: int) -> int:
    return (group + 1) * padded(dim) + group * padded(listed)


@jit
def attend_listed(task: int, x: Pointer, p: Problem, listed: Rows, most: int, slot_mapping: Pointer) -> None:
    """Attend with one row's heads that share a KV head: first all the scores, then the values."""
    row, kv_head = divmod(task, p.kv_heads)
    if slot_mapping[row] < 0:
        return
    dim, width, room, group = (
        p.keys.dim,
        whole_vectors(p.keys.dim),
        whole_vectors(most),
        p.heads // p.kv_heads,
    )
    slots, sums, scores, count = listed.start + row * listed.stride, x + width, x + (group + 1) * width, 0
    at = (row * p.heads + kv_head * group) * dim
    fill(sums, group * width, 0.0)
    fill(scores, group * room, -math.inf)
    while count < most and slots[count] >= 0:
        decode_one(p.keys, index_of(p.keys, int(slots[count]) // PAGE, kv_head, int(slots[count]) % PAGE), x)
        for head in range(group):
            scores[head * room + count] = dot(p.queries + at + head * dim, x, dim) * p.scale
        count += 1
    for head in range(group):
        own, top, weights = scores + head * room, scores[head * room], zeros(1)
        for key in range(count):
            top = max(top, own[key])
        for i in range(0, count, LANES):
            store(own + i, exp(load(own + i) - top))
            weights += load(own + i)
        for i in range(0, count, LANES):
            store(own + i, load(own + i) / total(weights))
    for key in range(count):
        decode_one(p.values, index_of(p.values, int(slots[key]) // PAGE, kv_head, int(slots[key]) % PAGE), x)
        for head in range(group):
            for i in range(0, width, LANES):
                store(
                    sums + head * width + i,
                    load(sums + head * width + i) + load(x + i) * scores[head * room + key],
                )
    for head in range(group):
        rotate(sums + head * width, p.values)
        copy(sums + head * width, p.out + at + head * dim, dim)
