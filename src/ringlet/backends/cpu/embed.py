"""The embedding lookup. A row is one lane of a tile in the matmul's layout, so a tied table is held once."""

from ringlet.backends.base import Launch
from ringlet.backends.cpu.core import lowers
from ringlet.backends.cpu.core.context import Arrays, Context
from ringlet.backends.cpu.core.epilogue import GROUP
from ringlet.backends.cpu.core.isa import LANES
from ringlet.backends.cpu.core.kernel import inline, jit
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.backends.cpu.core.values import Pointer
from ringlet.backends.cpu.core.vector import quads_of, store, view
from ringlet.backends.cpu.matmul.lower import Weights, bind_weights, scale_of
from ringlet.graph.ops.matmul import Embed

CODES, SCALES, BIASES, SCRATCH = 0, 8 * LANES, 9 * LANES, 10 * LANES  # scratch offsets and size, in words


@inline
def _locate(row: int, tokens: Pointer, latest: Pointer) -> tuple[int, int]:
    """Return the tile and the lane of the table's row for a token."""
    return divmod(tokens[row] if tokens[row] >= 0 else latest[-1 - tokens[row]], LANES)


@jit
def look_up(
    row: int, scratch: Pointer, w: Weights, tokens: Pointer, latest: Pointer, out: Pointer, live: Pointer
) -> None:
    if row >= live[0]:
        return
    tile, lane = _locate(row, tokens, latest)
    for first in range(0, w.width, GROUP // 2):
        weight = tile * w.width + first
        scale, bias = scale_of(w, weight)
        store(view(scratch + CODES, "int32"), quads_of(w, weight // GROUP))
        store(scratch + SCALES, scale)
        store(scratch + BIASES, bias)
        for column in range(first, first + GROUP // 2):
            code = view(scratch + CODES + column % GROUP // 4 * LANES + lane, "uint8")[column % 4]
            out[row * w.width + column] = code * scratch[SCALES + lane] + scratch[BIASES + lane]


@jit
def look_up_floats(
    row: int, scratch: Pointer, w: Weights, tokens: Pointer, latest: Pointer, out: Pointer, live: Pointer
) -> None:
    if row < live[0]:
        tile, lane = _locate(row, tokens, latest)
        for column in range(w.width):
            out[row * w.width + column] = w.codes[(tile * w.width + column) * LANES + lane]


@lowers(Embed)
def lower(op: Embed, context: Context, inputs: Arrays, outputs: Arrays) -> list[Launch]:
    table, (out,) = op.table, outputs
    batch, kernel = context.batch, look_up if table.type.dtype is None else look_up_floats
    arguments = bind_weights(context, table), getattr(batch, op.by), batch.latest, out, batch.live
    return [CpuLaunch(kernel, len(out), context.device, *arguments, scratch=SCRATCH)]
