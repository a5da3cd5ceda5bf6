"""The GEMV for float weights. It also takes a few tokens by a short matrix, such as a router's."""

import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common.device import Device
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait, prefetch
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.matmul.decode import Weights, load_floats


@triton.jit
def float_gemv(
    w: Weights, X: tl.tensor, Scales: tl.tensor, Y: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    FIRST: tl.constexpr = 0,
) -> None:  # fmt: skip
    """Multiply by float weights. With `Scales` there are several fp16 tokens, each with its own programs."""
    token, first_row = tl.program_id(1), (tl.program_id(0) - FIRST) * ROWS
    rows = first_row + tl.arange(0, ROWS)
    starts = tl.minimum(rows, w.rows - 1).to(tl.int64)[:, None] * w.WIDTH
    pdl_launch_dependents()
    if (ROWS == 1 or Scales is not None) and COLUMNS < w.WIDTH:
        prefetch(
            w.codes + first_row * w.WIDTH, tl.minimum(w.rows - first_row, ROWS) * w.WIDTH, ROWS * w.WIDTH
        )
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in tl.static_range(0, w.WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        weights = load_floats(w, starts + columns, columns < w.WIDTH)
        if start == 0:
            pdl_wait()
        total += weights.to(tl.float32) * tl.load(X + token * w.WIDTH + columns, columns < w.WIDTH, 0.0)
    scale = 1.0 if Scales is None else tl.load(Scales + token)
    tl.store(Y + token * w.rows + rows, tl.sum(total, 1) * scale, rows < w.rows)


def bind(device: Device, w: Weights, x: Tensor, scales: Tensor | None, y: Tensor) -> list[Launch]:
    """Bind the float GEMV. A short matrix is latency-bound, so one program loads each row all at once."""

    def bind_tile(rows: int, max_columns: int, max_warps: int) -> KernelLaunch:
        columns = min(triton.next_power_of_2(w.WIDTH.value), max_columns)
        grid, warps = (triton.cdiv(w.rows, rows), len(y)), min(max(columns // 256, 1), max_warps)
        return KernelLaunch(float_gemv, grid, device, w, x, scales, y, rows, columns, num_warps=warps)

    if w.rows >= 8 * device.processors:
        return [bind_tile(4, 1024, 8)]
    if w.rows * len(y) > 8 * device.processors:  # So many programs of eight warps would not all run at once.
        return [bind_tile(2, 1024, 4)]
    return [bind_tile(1, 8192, 8).fusable(bind_tile(1, 512, 1), bind_tile(1, 2048, 4))]
