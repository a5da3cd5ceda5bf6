"""The memory would idle during the norm before a GEMV, so spare programs there prefetch its weights."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import triton
import triton.language as tl

from ringlet.backends.base import Launch
from ringlet.backends.common.device import Device
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait, prefetch
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.horizontal import FusedLaunch
from ringlet.backends.triton.matmul.decode import Weights
from ringlet.backends.triton.matmul.gemv import is_long_stream, packed_gemv
from ringlet.graph.ir import Node
from ringlet.graph.ops.norm import RMSNorm

WARPS = 8  # A norm of fewer warps ends too soon to hide a prefetch.
PROGRAM_BYTES = 128 << 10  # of codes; more would delay the norm's own loads
FIRST_WAVE_BYTES = 140 << 10  # of codes for each processor, which the GEMV's first programs load themselves


@triton.jit
def prefetch_rows(planes: tl.tuple, SIZES: tl.constexpr, FIRST: tl.constexpr = 0) -> None:
    """Prefetch `SIZES` elements of each plane. It waits first, while the matmul before needs the memory."""
    pdl_launch_dependents()
    pdl_wait()
    for i in tl.static_range(len(planes)):
        prefetch(planes[i] + (tl.program_id(0) - FIRST) * SIZES[i], SIZES[i], SIZES[i])


def bind(device: Device, w: Weights) -> KernelLaunch:
    """Bind the prefetch of the rows that the GEMV's second wave of programs begins with."""
    row_bytes, programs = w.codes[0].nbytes, max(device.processors // 4, 1)
    rows = max(min(PROGRAM_BYTES // row_bytes, w.rows // programs), 1)
    first = min(FIRST_WAVE_BYTES * device.processors // row_bytes, w.rows - programs * rows)
    planes = tuple(plane[first:] for plane in (w.codes, w.blocks, w.groups) if plane is not None)
    sizes = tuple(plane[:rows].numel() for plane in planes)
    return KernelLaunch(prefetch_rows, (programs,), device, planes, sizes, num_warps=WARPS)


def with_prefetches(launches: Sequence[tuple[Node, Launch]], device: Device) -> Iterator[tuple[Node, Launch]]:
    for (node, launch), (_, following) in pairwise(launches):
        w = _long_stream(following, device) if isinstance(node.op, RMSNorm) else None
        if w and isinstance(launch, KernelLaunch) and launch.options["num_warps"] == WARPS:
            yield node, FusedLaunch(device, [launch, bind(device, w)])
        else:
            yield node, launch
    yield from launches[-1:]


def _long_stream(launch: Launch, device: Device) -> Weights | None:
    parts = launch.parts if isinstance(launch, FusedLaunch) else [launch]
    matrices = (
        part.args[0] for part in parts if isinstance(part, KernelLaunch) and part.kernel is packed_gemv
    )
    return next((w for w in matrices if is_long_stream(w, device)), None)
