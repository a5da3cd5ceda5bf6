"""Binds the matmuls: by a whole matrix, by each head's, or by each token's experts."""

from typing import Any

from ringlet.backends.base import Launch
from ringlet.backends.webgpu.core import lowers
from ringlet.backends.webgpu.core.buffer import Array, GpuBuffer, Vectors
from ringlet.backends.webgpu.core.context import BufferList, Context, ceil_div
from ringlet.backends.webgpu.matmul import tiles
from ringlet.backends.webgpu.matmul.layout import QUAD, UNIT
from ringlet.backends.webgpu.matmul.weights import bind_shards
from ringlet.graph.ops.matmul import BatchedMatmul, Matmul
from ringlet.quant import DType
from ringlet.weights import Matrix


class Product:
    """`y = x @ slab.T` for slabs of `height` rows. `rounded` tells whether `x` is a packed operand."""

    def __init__(
        self,
        context: Context,
        matrix: Matrix,
        height: int,
        x: GpuBuffer,
        y: GpuBuffer,
        *,
        rounded: bool = True,
    ) -> None:
        is_whole = height == matrix.rows and x.width == matrix.width
        context.require(is_whole or not (height % QUAD or matrix.width % 4), f"slabs of {matrix}")
        self._context, self._matrix, self._quads = context, matrix, ceil_div(height, QUAD)
        self._int8 = rounded and matrix.type.dtype is None and context.device.uses("int8")
        self._operations = 2 * len(y) * y.width * matrix.width
        self._arguments: dict[str, Any] = {
            "x": Array(x, "vec4u") if self._int8 else Vectors(x),
            "y": Vectors(y),
            "X_WIDTH": x.width,
            "HEIGHT": height,
            "INT8": self._int8,
            "TOP_K": 0,
        }

    def gemv(self, items: int, depth: int, **arguments: Any) -> list[Launch]:
        """Bind the kernel for few items. Routed ones share no weights, so each has workgroups of its own."""
        pieces = ceil_div(self._matrix.width, 4 if self._matrix.type.dtype else UNIT)
        together = 1 if "routes" in arguments else items
        tile = tiles.gemv_tile(
            self._context.device, self._quads * depth * (items // together), pieces, together
        )
        grid = ceil_div(self._quads, tile.THREADS // tile.LANES), ceil_div(items, tile.ITEMS), depth
        live = {"table": self._context.table} if together > 1 else {}
        return self._bind("gemv", grid, CENTERED=False, **tile._asdict(), **live, **arguments)

    def gemm(self, items: int, depth: int, *, expected: int, **arguments: Any) -> list[Launch]:
        """Bind the kernel for many items. A slab has at most `items`, and on average `expected`."""
        tile = tiles.gemm_tile(self._quads, expected, int8=self._int8)
        grid = ceil_div(self._quads, tile.QUADS), ceil_div(items, tile.ITEMS), depth
        in_f16 = self._context.device.uses("f16") and self._matrix.type.dtype in (None, DType.F16)
        options = {"CENTERED": True, "THREADS": tile.threads, "F16": in_f16 and not self._int8}
        return self._bind("gemm", grid, **options, **tile._asdict(), **arguments)

    def dense(self, tokens: int, heads: int = 1) -> list[Launch]:
        if tiles.takes_gemv(self._context.device, self._quads * heads, tokens):
            return self.gemv(tokens, heads)
        return self.gemm(tokens, heads, expected=tokens, table=self._context.table)

    def _bind(self, kernel: str, grid: tuple[int, int, int], **arguments: Any) -> list[Launch]:
        shards = list(bind_shards(self._context, self._matrix))
        arguments = self._arguments | arguments | {"NAME": f"{'dp4a' if self._int8 else 'float'}_{kernel}"}
        operations = self._operations / len(shards)
        return [self._context.launch(f"matmul/{kernel}", grid, operations, **arguments, **s) for s in shards]


@lowers(Matmul)
def lower(op: Matmul, context: Context, inputs: BufferList, outputs: BufferList) -> list[Launch]:
    (x,), (y,) = inputs, outputs
    return Product(context, op.matrix, op.matrix.rows, x, y).dense(len(x))


@lowers(BatchedMatmul)
def lower_batched(
    op: BatchedMatmul, context: Context, inputs: BufferList, outputs: BufferList
) -> list[Launch]:
    (x,), (y,) = inputs, outputs
    return Product(context, op.matrix, op.height, x, y, rounded=False).dense(len(x), op.heads)
