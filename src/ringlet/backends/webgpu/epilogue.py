"""The arguments of `epilogue.wgsl`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ringlet.backends.webgpu.core.buffer import Array, Vectors
from ringlet.backends.webgpu.core.context import BufferList, Context, ceil_div, power_of_two
from ringlet.graph.ops.epilogue import Epilogue

THREADS = 256


class End(NamedTuple):
    block: int
    signed: bool
    inverse: bool
    in_int8: bool


def bind_epilogues(
    context: Context, epilogues: Sequence[Epilogue], outputs: BufferList, *, span: int = 1,
    **constants: np.ndarray | None,
) -> tuple[tuple[int, int], dict[str, Any]]:  # fmt: skip
    """Return the grid and the arguments. A workgroup takes whole blocks, and at least `span` columns."""
    rows, width = outputs[0].shape
    int8, ends, arguments, signs = context.device.uses("int8"), [], {}, {}
    for i, (epilogue, out) in enumerate(zip(epilogues, outputs, strict=True)):
        signs[f"SIGNS{i}"] = own_signs = epilogue.rotation.signs if epilogue.rotation else None
        ends.append(
            End(epilogue.block, bool(own_signs), epilogue.inverse, int8 and epilogue.layout.is_packed)
        )
        arguments[f"out{i}"] = Array(out, "u32") if ends[-1].in_int8 else Vectors(out)
    threads = max(min(THREADS, power_of_two(width) // 4), 32, span // 4, *(end.block // 4 for end in ends))
    shape = {"THREADS": threads, "WIDTH": width, "ENDS": tuple(ends)}
    return (ceil_div(width, 4 * threads), rows), arguments | shape | context.constants(**constants, **signs)
