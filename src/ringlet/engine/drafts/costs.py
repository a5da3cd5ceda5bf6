"""What it costs to check so many rows, in plain steps. The figures should err high.

They are fixed, for with timed ones a seed would not repeat a reply.
"""

from ringlet.device import Device
from ringlet.engine.drafts.choice import MOST_ROWS
from ringlet.ops.packed_matmul.policy import THIN_SLICE, Method, choose
from ringlet.quant import WeightType

EXPERTS_COST = 0.7  # of a row in a mixture, which reads experts of its own
BLOCK_SLOWNESS = 1.5  # of an MTP block and its head, over a step with as many bytes


def step_costs(device: Device, kind: WeightType, *, routed: bool = False) -> list[float]:
    """Of 0 to MOST_ROWS rows, where most weights are of this type."""
    if device.kernels == "numba":
        from ringlet.ops.cpu.forms import FORM

        # A plain step is bound by the weights' bytes, and a tile of rows by their number.
        tile = FORM.depth * (0.15 if "VNNI" in FORM.name else 0.3) * max(4.5 / _bits(kind), 1)
        costs = [0.5 + -(-rows // FORM.depth) * tile for rows in range(MOST_ROWS + 1)]
    else:
        sizes = step_sizes(device, kind)
        costs = [_gpu_cost(device, kind, min(s for s in sizes if s >= rows)) for rows in range(MOST_ROWS + 1)]
    return [max(cost, routed * EXPERTS_COST * rows) for rows, cost in enumerate(costs)]


def step_sizes(device: Device, kind: WeightType) -> list[int]:
    """The rows of the steps that are recorded: each is cheaper than any larger. A CPU skips its padding."""
    sizes = [MOST_ROWS]
    for rows in (8, 4, 2) if device.kernels == "triton" else ():
        if _gpu_cost(device, kind, rows) < _gpu_cost(device, kind, sizes[0]):
            sizes.insert(0, rows)
    return sizes


def _gpu_cost(device: Device, kind: WeightType, rows: int) -> float:
    """As measured on an H100."""
    match choose(device, kind, rows, 1 << 12, THIN_SLICE).method:
        case Method.THIN:
            return 1.65
        case Method.DP4A:
            return 1.1 + 0.32 * rows / min(_bits(kind), 4.5)
    return 2.45 * max(2.25 / _bits(kind), 1)


def _bits(kind: WeightType) -> float:
    return 8 * kind.block_bytes / kind.block
