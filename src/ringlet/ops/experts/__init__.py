"""A mixture of experts: each token chooses a few, fans out to them, and their answers fan in again.

A *pair* is a token and one of its *slots*, which names an expert. A token's slots lie side by side in its
row, so between the two matmuls its experts are one wide feed-forward layer, which the dense kernels serve.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ringlet.device import Device
from ringlet.ops.experts import reference
from ringlet.ops.experts.bank import SIDE_MULTIPLE, Bank
from ringlet.ops.experts.routes import Router
from ringlet.ops.matrix import Matrix
from ringlet.ops.op import Context, Launch, Op

__all__ = ["SIDE_MULTIPLE", "Bank", "FanIn", "FanOut", "Route", "Router"]


@dataclass(frozen=True)
class Route(Op):
    """From a router's logits to the `Routes` that both matmuls follow."""

    router: Router

    def reference(self, context: Context, *inputs: Tensor) -> Sequence[Tensor]:
        return [reference.route(inputs[0], self.router)]

    def gpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        from ringlet.ops.experts import routing

        return routing.bind(context, self.router, inputs[0], outputs[0])

    def cpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        from ringlet.ops.experts import cpu_routing

        return cpu_routing.bind(context, self.router, inputs[0], outputs[0])


@dataclass(frozen=True)
class FanOut(Op):
    """An operand and the routes give `[parts, slots, height]` in each row."""

    router: Router
    bank: Bank

    def matrices(self) -> tuple[Matrix, ...]:
        return (self.bank.matrix,)

    def reference(self, context: Context, *inputs: Tensor) -> Sequence[Tensor]:
        return [reference.fan_out(self.router, self.bank, *inputs)]

    def gpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        from ringlet.ops.experts import gpu

        return gpu.bind_fan_out(context, self.router, self.bank, inputs, outputs[0])

    def cpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        from ringlet.ops.experts import cpu

        return cpu.bind_fan_out(context, self.router, self.bank, inputs, outputs[0])


@dataclass(frozen=True)
class FanIn(Op):
    """An operand of `[slots, width]` in each row and the routes give the weighted sum of the products.

    Two more inputs are a shared expert's gate, one column wide, and its answer. Their gated product is added.
    """

    router: Router
    bank: Bank

    def matrices(self) -> tuple[Matrix, ...]:
        return (self.bank.matrix,)

    def scratch_bytes(self, most_rows: int, device: Device) -> int:
        """Of the pairs' products, before they are summed."""
        return 4 * most_rows * self.router.slots * self.bank.height

    def reference(self, context: Context, *inputs: Tensor) -> Sequence[Tensor]:
        return [reference.fan_in(self.router, self.bank, *inputs)]

    def gpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        from ringlet.ops.experts import gpu

        return gpu.bind_fan_in(context, self.router, self.bank, inputs, outputs[0])

    def cpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        from ringlet.ops.experts import cpu

        return cpu.bind_fan_in(context, self.router, self.bank, inputs, outputs[0])
