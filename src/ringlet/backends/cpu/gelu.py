"""The exact GELU activation."""

from ringlet.backends.base import Launch
from ringlet.backends.cpu.core import lowers
from ringlet.backends.cpu.core.arithmetic import Rows, exp, maximum
from ringlet.backends.cpu.core.context import Arrays, Context
from ringlet.backends.cpu.core.epilogue import TASK_ROWS
from ringlet.backends.cpu.core.isa import LANES
from ringlet.backends.cpu.core.kernel import inline, jit
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.backends.cpu.core.values import Pointer, Tile
from ringlet.backends.cpu.core.vector import load_some, store_some, where
from ringlet.graph.ops.gelu import Gelu


@inline
def _normal_cdf(x: Tile) -> Tile:
    """Compute Φ(x) within 1e-7, by formula 7.1.26 of Abramowitz and Stegun."""
    z = maximum(x, 0.0 - x) * 0.707106781
    t = 1.0 / (1.0 + 0.3275911 * z)
    series = ((((t * 1.061405429 - 1.453152027) * t + 1.421413741) * t - 0.284496736) * t + 0.254829592) * t
    tail = 0.5 * series * exp(0.0 - z * z)
    return where(x < 0.0, tail, 1.0 - tail)


@jit
def gelu_rows(task: int, scratch: Pointer, x: Rows, out: Rows, width: int, live: Pointer) -> None:
    for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, live[0])):
        for i in range(0, width, LANES):
            some = load_some(x.start + row * x.stride + i, width - i)
            store_some(out.start + row * out.stride + i, some * _normal_cdf(some), width - i)


@lowers(Gelu)
def lower(op: Gelu, context: Context, inputs: Arrays, outputs: Arrays) -> list[Launch]:
    (x,), (out,) = inputs, outputs
    arguments = Rows.of(x), Rows.of(out), x.shape[1], context.batch.live
    return [CpuLaunch(gelu_rows, -(-len(x) // TASK_ROWS), context.device, *arguments)]
