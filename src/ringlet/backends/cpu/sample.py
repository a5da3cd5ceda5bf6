"""Sampling without a sort. Each cut is a threshold, found by bisection, and survivors move to the front."""

import math
from typing import Any

import numpy as np

from ringlet.backends.base import Launch
from ringlet.backends.base.sampling import SAMPLING_FIELDS
from ringlet.backends.cpu.core import lowers
from ringlet.backends.cpu.core.arithmetic import exp, fill, maximum, padded, whole_vectors
from ringlet.backends.cpu.core.context import Arrays, Context
from ringlet.backends.cpu.core.isa import LANES
from ringlet.backends.cpu.core.kernel import jit
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.backends.cpu.core.values import Pointer
from ringlet.backends.cpu.core.vector import largest, load, load_some, store, total, view, where, zeros
from ringlet.graph.ops.sample import Sample

SLOT, HISTORY, HISTORY_LENGTH, TOP_K = range(4)
UNIFORM, TEMPERATURE, TOP_P, MIN_P, REPEAT, PRESENCE, FREQUENCY = range(4, 11)
LOWEST = float(np.finfo(np.float32).min)


@jit
def _penalize(logits: Pointer, counts: Pointer, history: Pointer, latest: Pointer, params: Pointer) -> None:
    """Apply penalties in three passes over the history: clear the counts, count, and penalize each once."""
    length = view(params, "int32")[HISTORY_LENGTH]
    for visit in range(3):
        for i in range(length):
            token = history[i] if history[i] >= 0 else latest[-1 - history[i]]
            if visit == 2 and counts[token]:
                x = logits[token] / params[REPEAT] if logits[token] > 0 else logits[token] * params[REPEAT]
                logits[token] = x - counts[token] * params[FREQUENCY] - params[PRESENCE]
            counts[token] = counts[token] + 1 if visit == 1 else 0


@jit
def _mass(logits: Pointer, weights: Pointer, weighted: bool, count: int, floor: float) -> float:
    mass = zeros(1)
    for i in range(0, count, LANES):
        mass += where(load(logits + i) >= floor, load(weights + i) if weighted else zeros(1) + 1.0, 0.0)
    return total(mass)


@jit
def _threshold(logits: Pointer, weights: Pointer, weighted: bool, count: int, top: Any, wanted: float) -> Any:
    """Return the threshold that keeps the fewest logits whose total weight, or count, reaches `wanted`."""
    low, high, step = top, top, np.float32(8)
    while low > LOWEST and _mass(logits, weights, weighted, count, low) < wanted:
        low, high, step = max(top - step, np.float32(LOWEST)), low, step * step
    while True:
        middle = np.float32(low / 2 + high / 2)
        if not low < middle < high:
            return low
        mass = _mass(logits, weights, weighted, count, middle)
        if mass == wanted:
            return middle
        low, high = (middle, high) if mass > wanted else (low, middle)


@jit
def _keep(logits: Pointer, ids: Pointer, listed: bool, count: int, floor: float) -> int:
    """Compact the logits that reach `floor`, and count them. Unless `listed`, a logit's id is its index."""
    kept = 0
    for first in range(0, count, LANES):
        if largest(load(logits + first)) >= floor:
            for i in range(first, first + LANES):
                if logits[i] >= floor:
                    logits[kept], ids[kept] = logits[i], ids[i] if listed else i
                    kept += 1
    fill(logits + kept, LANES, -np.inf)
    return kept


@jit
def _weigh(logits: Pointer, weights: Pointer, count: int, top: float, temperature: float) -> float:
    for i in range(0, count, LANES):
        store(weights + i, exp((load(logits + i) - top) / temperature))
    return _mass(logits, weights, True, count, np.float32(LOWEST))


@jit
def sample_token(
    row: int,
    scratch: Pointer,
    all_logits: Pointer,
    allowed: Pointer,
    table: Pointer,
    latest: Pointer,
    size: int,
) -> None:
    entry, room = table + row * SAMPLING_FIELDS, whole_vectors(size) + LANES
    if entry[SLOT] < 0:
        return
    params, given = view(entry, "float32"), all_logits + row * size
    logits, weights, ids = scratch, scratch + room, view(scratch + 2 * room, "int32")
    for i in range(0, size, LANES):
        is_allowed = load_some(allowed + i, size - i) > 0
        store(logits + i, where(is_allowed, load_some(given + i, size - i), -np.inf))
    _penalize(logits, ids, table + entry[HISTORY], latest, params)
    best = zeros(1) + LOWEST
    for i in range(0, size, LANES):
        best = maximum(best, load(logits + i))
    top, floor = largest(best), np.float32(LOWEST)
    if params[TEMPERATURE] == 0:
        floor = top
    elif 0 < entry[TOP_K] < size:
        floor = _threshold(logits, weights, False, size, top, np.float32(entry[TOP_K]))
    ids[0] = 0  # This is the result if every logit is NaN.
    count, chosen = _keep(logits, ids, False, size, floor), 0
    if params[TEMPERATURE] > 0:
        if params[TOP_P] < 1:
            wanted = params[TOP_P] * _weigh(logits, weights, count, top, np.float32(1))
            floor = _threshold(logits, weights, True, count, top, wanted)
        if params[MIN_P] > 0:
            floor = max(floor, top + math.log(params[MIN_P]))
        count = _keep(logits, ids, True, count, floor)
        rest = np.float64(params[UNIFORM]) * _weigh(logits, weights, count, top, params[TEMPERATURE])
        while chosen < count - 1 and weights[chosen] <= rest:
            rest -= weights[chosen]
            chosen += 1
    latest[entry[SLOT]] = ids[chosen]


@lowers(Sample)
def lower(op: Sample, context: Context, inputs: Arrays, outputs: Arrays) -> list[Launch]:
    assert context.sampling
    (logits,), allowed, table = inputs, context.sampling.allowed, context.sampling.table
    rows, size = logits.shape
    arguments = logits, allowed, table, context.batch.latest, size
    return [CpuLaunch(sample_token, rows, context.device, *arguments, scratch=3 * (padded(size) + LANES))]
