"""A token's row is one lane of a tile, in the matmul's own order, so a tied table is held once."""

from torch import Tensor

from ringlet.ops.cpu.forms import LANES
from ringlet.ops.cpu.kernel import CpuLaunch, inline, jit
from ringlet.ops.cpu.values import Pointer
from ringlet.ops.cpu.vector import store, view
from ringlet.ops.matrix import Matrix
from ringlet.ops.op import Context, Launch
from ringlet.ops.packed_matmul.cpu import Weights, bind_weights, scale_of
from ringlet.ops.packed_matmul.cpu_decode import quads_of
from ringlet.ops.sink.cpu import GROUP

CODES, SCALES, BIASES, SCRATCH = 0, 8 * LANES, 9 * LANES, 10 * LANES  # in words


@inline
def _locate(row: int, tokens: Pointer, latest: Pointer) -> tuple[int, int]:
    """A token's tile and lane."""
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
        store(view(scratch + CODES, "int32"), quads_of(w, weight // GROUP, 0, 8))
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


def bind(context: Context, table: Matrix, out: Tensor) -> list[Launch]:
    batch, kernel = context.batch, look_up if table.type.dtype is None else look_up_floats
    arguments = bind_weights(context, table), batch.tokens, batch.latest, out, batch.live
    return [CpuLaunch(kernel, len(out), context.device, *arguments, scratch=SCRATCH)]
