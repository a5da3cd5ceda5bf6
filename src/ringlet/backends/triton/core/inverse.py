"""The inverse of a small triangular matrix, by matrix products alone."""

import triton
import triton.language as tl


@triton.constexpr_function
def log2(n: int) -> int:
    return n.bit_length() - 1


@triton.jit
def invert_unit_lower(a: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Return (I + a)⁻¹ for a strictly lower `a`, or a batch of them, by substitution on blocks that double.

    [[X, 0], [C, Y]]⁻¹ has the corner -Y⁻¹ C X⁻¹, and one product makes every such corner of a size.
    """
    SIZE: tl.constexpr = a.shape[-1]
    distance = tl.arange(0, SIZE)[:, None] ^ tl.arange(0, SIZE)[None, :]
    inverse = tl.where(distance == 0, 1.0, tl.where(distance == 1, -a, 0.0)).to(TYPE)
    for level in tl.static_range(1, log2(SIZE)):
        corners = tl.where(distance >> level == 1, a, 0.0).to(TYPE)
        half_done = tl.dot(inverse, corners, input_precision="ieee").to(TYPE)
        inverse -= tl.dot(half_done, inverse, input_precision="ieee").to(TYPE)
    return inverse
