"""Sampling without a sort. Each cut is a threshold, found by bisection.

The first kernel notes the peak of every 64 logits. The k largest logits lie in the k tiles with the largest
peaks, so the second kernel shortlists those and searches nothing else.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ringlet.backends.base import Launch, sampling
from ringlet.backends.common.context import Context, TensorList
from ringlet.backends.triton.core import lowers
from ringlet.backends.triton.core.batch import resolve_tokens
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.graph.ops.sample import Sample

SAMPLING_FIELDS = tl.constexpr(sampling.SAMPLING_FIELDS)
TILE = tl.constexpr(64)  # logits under one peak
SWEEP = tl.constexpr(64)  # shortlisted tiles that are read at a time
PENALIZED_TILES = 16


class Shortlist(NamedTuple):
    logits: tl.tensor
    vocabulary: tl.tensor
    tiles: tl.tensor
    length: tl.tensor


@triton.jit
def _setting(entry: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(entry + FIELD).to(tl.float32, bitcast=True)


@triton.jit
def penalize(
    Logits: tl.tensor, Allowed: tl.tensor, Table: tl.tensor, Latest: tl.tensor, Peaks: tl.tensor,
    vocabulary: tl.tensor, TILES: tl.constexpr,
) -> None:  # fmt: skip
    row, tiles = tl.program_id(1), tl.program_id(0) * TILES + tl.arange(0, TILES)
    ids = tiles[:, None] * TILE + tl.arange(0, TILE)[None, :]
    entry = Table + row * SAMPLING_FIELDS
    pdl_launch_dependents()
    pdl_wait()
    counts = tl.zeros(ids.shape, tl.int32)
    for i in range(tl.load(entry + 2)):
        counts += ids == resolve_tokens(tl.load(Table + tl.load(entry + 1) + i), Latest)
    at = Logits + row.to(tl.int64) * vocabulary + ids
    logits, repeat = tl.load(at, ids < vocabulary), _setting(entry, 8)
    scaled = tl.where(logits > 0, logits / repeat, logits * repeat)
    lowered = scaled - counts * _setting(entry, 10) - _setting(entry, 9)
    logits = tl.where(counts > 0, lowered, logits)
    logits = tl.where(tl.load(Allowed + ids, ids < vocabulary, 0) != 0, logits, -float("inf"))
    tl.store(at, logits, ids < vocabulary)
    count = tl.cdiv(vocabulary, TILE)
    tl.store(Peaks + row * count + tiles, tl.max(logits, 1), tiles < count)


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """Map a float's bits to an integer that sorts as the float does. The map is its own inverse."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _bisect(
    MEASURE: tl.constexpr, source: Shortlist, target: tl.tensor, floor: tl.tensor, top: tl.tensor,
    TOP_FIRST: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """Return the highest threshold, at least `floor`, above which `MEASURE` reaches `target`.

    The answer often lies at one end, so the first try is just above the floor, or at the top.
    """
    low, high = _flip(floor.to(tl.int32, bitcast=True)), _flip(top.to(tl.int32, bitcast=True))
    middle = high if TOP_FIRST else low + 1
    while low < high:
        measured = MEASURE(source, _flip(middle).to(tl.float32, bitcast=True), top)
        low = tl.where(measured >= target, middle, low)
        high = tl.where(measured > target, high, tl.where(measured == target, middle, middle - 1))
        middle = (low | high) - ((low ^ high) >> 1)  # This rounds up, and cannot overflow.
    return _flip(low).to(tl.float32, bitcast=True)


@triton.jit
def _shortlist(
    Logits: tl.tensor, vocabulary: tl.tensor, Tiles: tl.tensor, peaks: tl.tensor, floor: tl.tensor
) -> Shortlist:
    kept = ((peaks >= floor) & (peaks > -float("inf"))).to(tl.int32)
    tl.debug_barrier()  # Every warp must have read the previous shortlist first.
    tl.store(Tiles + tl.cumsum(kept, 0) - 1, tl.arange(0, peaks.shape[0]), kept != 0)
    tl.debug_barrier()
    return Shortlist(Logits, vocabulary, Tiles, tl.sum(kept, 0))


@triton.jit
def _sweep(source: Shortlist, first: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    places = first + tl.arange(0, SWEEP)[:, None]
    ids = tl.load(source.tiles + places, places < source.length, 0) * TILE + tl.arange(0, TILE)[None, :]
    inside = (places < source.length) & (ids < source.vocabulary)
    return ids, tl.load(source.logits + ids, inside, -float("inf"))


@triton.jit
def _count_peaks(peaks: tl.tensor, threshold: tl.tensor, top: tl.tensor) -> tl.tensor:
    return tl.sum((peaks >= threshold).to(tl.int32), 0)


@triton.jit
def _count(source: Shortlist, threshold: tl.tensor, top: tl.tensor) -> tl.tensor:
    counts = tl.zeros([SWEEP, TILE], tl.int32)
    for first in range(0, source.length, SWEEP):
        counts += _sweep(source, first)[1] >= threshold
    return tl.sum(counts)


@triton.jit
def _weigh(logits: tl.tensor, threshold: tl.tensor, top: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.where(logits >= threshold, tl.exp((logits - top) / temperature), 0.0)


@triton.jit
def _mass(source: Shortlist, threshold: tl.tensor, top: tl.tensor, temperature: tl.tensor = 1.0) -> tl.tensor:
    masses = tl.zeros([SWEEP, TILE], tl.float32)
    for first in range(0, source.length, SWEEP):
        masses += _weigh(_sweep(source, first)[1], threshold, top, temperature)
    return tl.sum(masses)


@triton.jit
def _pick(
    source: Shortlist, threshold: tl.tensor, top: tl.tensor, temperature: tl.tensor, uniform: tl.tensor
) -> tl.tensor:
    """Return the last candidate that has at most `uniform` of the probability mass before it."""
    left, token = uniform * _mass(source, threshold, top, temperature), 0
    for first in range(0, source.length, SWEEP):
        ids, logits = _sweep(source, first)
        weights = _weigh(logits, threshold, top, temperature)
        tiles = tl.sum(weights, 1)
        before = (tl.cumsum(tiles, 0) - tiles)[:, None] + (tl.cumsum(weights, 1) - weights)
        token = tl.maximum(token, tl.max(tl.where((weights > 0) & (before <= left), ids, 0)))
        left -= tl.sum(tiles, 0)
    return token


@triton.jit
def choose(
    Logits: tl.tensor, Table: tl.tensor, Peaks: tl.tensor, Tiles: tl.tensor, Latest: tl.tensor,
    vocabulary: tl.tensor, PADDED_TILES: tl.constexpr,
) -> None:  # fmt: skip
    row, count, tiles = tl.program_id(0), tl.cdiv(vocabulary, TILE), tl.arange(0, PADDED_TILES)
    entry = Table + row * SAMPLING_FIELDS
    Logits += row.to(tl.int64) * vocabulary
    Tiles += row * count
    pdl_launch_dependents()
    slot, top_k = tl.load(entry), tl.load(entry + 3)
    uniform, temperature = _setting(entry, 4), _setting(entry, 5)
    top_p, min_p = _setting(entry, 6), _setting(entry, 7)
    pdl_wait()
    peaks = tl.load(Peaks + row * count + tiles, tiles < count, -float("inf"))
    top = tl.max(peaks, 0)
    threshold = top
    if temperature > 0:
        threshold = tl.full([], -float("inf"), tl.float32)
        if top_k > 0:
            threshold = _bisect(_count_peaks, peaks, top_k, threshold, top)
        source = _shortlist(Logits, vocabulary, Tiles, peaks, threshold)
        if top_k > 0:
            threshold = _bisect(_count, source, top_k, threshold, top)
        nucleus = top_p * _mass(source, threshold, top)
        threshold = tl.maximum(threshold, top + tl.log(min_p))
        if top_p < 1:
            # Together the logits under this bound weigh less than what top-p cuts away.
            threshold = tl.maximum(threshold, top + tl.log((1 - top_p) / vocabulary))
            source = _shortlist(Logits, vocabulary, Tiles, peaks, threshold)
            threshold = _bisect(_mass, source, nucleus, threshold, top, TOP_FIRST=True)
    else:
        uniform, temperature = 0.0, 1.0
    source = _shortlist(Logits, vocabulary, Tiles, peaks, threshold)
    tl.store(Latest + slot, _pick(source, threshold, top, temperature, uniform), slot >= 0)


@lowers(Sample)
def lower(op: Sample, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    assert context.sampling
    (logits,), allowed, table = inputs, context.sampling.allowed, context.sampling.table
    (rows, vocabulary), device, latest = logits.shape, context.device, context.batch.latest
    count = triton.cdiv(vocabulary, TILE.value)
    peaks, tiles = context.store.scratch(((rows, count), torch.float32), ((rows, count), torch.int32))
    grid = triton.cdiv(count, PENALIZED_TILES), rows
    penalizing = logits, allowed, table, latest, peaks, vocabulary, PENALIZED_TILES
    choosing = logits, table, peaks, tiles, latest, vocabulary, triton.next_power_of_2(count)
    return [
        KernelLaunch(penalize, grid, device, *penalizing),
        KernelLaunch(choose, (rows,), device, *choosing, num_warps=8),
    ]
