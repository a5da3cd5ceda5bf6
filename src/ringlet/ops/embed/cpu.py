"""A token's row is one lane of a tile, in the matmul's own order, so a tied table is held once."""

from torch import Tensor

from ringlet.ops.cpu.forms import LANES
from ringlet.ops.cpu.kernel import CpuLaunch, jit
from ringlet.ops.cpu.values import Pointer
from ringlet.ops.cpu.vector import store, view
from ringlet.ops.matrix import Matrix
from ringlet.ops.op import Context, Launch
from ringlet.ops.packed_matmul.cpu import Weights, bind_weights, scale_of


@jit
def _code(words: Pointer, bits: int, column: int) -> int:
    code, below = 0, 0
    for width in 8, 4, 2, 1:
        if bits & width:
            word, shift = divmod(column // 4 * width, 8)
            code |= (words[(below + word) * LANES] >> column % 4 * 8 + shift & (1 << width) - 1) << below
            below += width
    return code


@jit
def look_up(
    row: int, scratch: Pointer, w: Weights, tokens: Pointer, latest: Pointer, out: Pointer, live: Pointer
) -> None:
    if row >= live[0]:
        return
    tile, lane = divmod(tokens[row] if tokens[row] >= 0 else latest[-1 - tokens[row]], LANES)
    for column in range(w.width):
        weight = tile * w.width + column
        if w.BITS == 0:
            out[row * w.width + column] = w.codes[weight * LANES + lane]
            continue
        if column % 16 == 0:
            scale, bias = scale_of(w, weight)
            store(scratch, scale)
            store(scratch + LANES, bias)
        code = _code(view(w.codes, "int32") + weight // 32 * w.BITS * LANES + lane, w.BITS, column % 32)
        out[row * w.width + column] = code * scratch[lane] + scratch[LANES + lane]


def bind(context: Context, table: Matrix, out: Tensor) -> list[Launch]:
    batch = context.batch
    arguments = bind_weights(context, table), batch.tokens, batch.latest, out, batch.live
    return [CpuLaunch(look_up, len(out), context.device, *arguments, scratch=2 * LANES)]
