"""`x @ matrix.T` over packed weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ringlet.device import Device
from ringlet.ops.matrix import Matrix
from ringlet.ops.op import Context, Launch, Op
from ringlet.ops.packed_matmul import cpu_layout, layout, policy, reference

LAYOUTS = {"triton": layout, "numba": cpu_layout}  # each has `make_resident` and `restore_rows`


@dataclass(frozen=True)
class Matmul(Op):
    """The input comes from a sink, already rotated and in the form `Form.for_matrix(matrix)`."""

    matrix: Matrix

    def matrices(self) -> tuple[Matrix, ...]:
        return (self.matrix,)

    def scratch_bytes(self, most_rows: int, device: Device) -> int:
        """Into which weights are unpacked for cuBLAS, if any step does that."""
        if device.kernels != "triton":
            return 0
        return policy.scratch_bytes(device, self.matrix.type, most_rows, self.matrix.rows, self.matrix.width)

    def reference(self, context: Context, *inputs: Tensor) -> Sequence[Tensor]:
        return [reference.matmul(inputs[0], self.matrix)]

    def gpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        from ringlet.ops.packed_matmul import gpu

        return gpu.bind(context, self.matrix, inputs[0], outputs[0])

    def cpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        from ringlet.ops.packed_matmul import cpu

        return cpu.bind(context, self.matrix, inputs[0], outputs[0])
