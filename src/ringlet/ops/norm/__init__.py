"""RMSNorm over whole rows, with the residual add before it and any number of sinks after."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ringlet.device import Device
from ringlet.ops.norm.reference import rms_norm
from ringlet.ops.op import Context, Launch, Op
from ringlet.ops.sink import Sink


@dataclass(frozen=True, eq=False)
class Gain:
    """The parameters of an RMSNorm over runs of `width` columns."""

    weight: Tensor
    eps: float

    @property
    def width(self) -> int:
        return len(self.weight)

    def reference(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


@dataclass(frozen=True)
class Norm(Op):
    """An output for each sink. Given two inputs it normalizes their sum, which is one more output."""

    gain: Gain
    sinks: tuple[Sink, ...] = (Sink(),)

    def may_overwrite(self, output: int, rows: int, device: Device) -> tuple[int, ...]:
        if output < len(self.sinks):
            return ()
        if device.kernels == "triton":
            from ringlet.ops.norm import gpu

            if gpu.tiling(self, rows, device).programs > 1:  # each reads the whole row
                return ()
        return (0, 1)

    def reference(self, context: Context, *inputs: Tensor) -> Sequence[Tensor]:
        sums = [inputs[0] + inputs[1]] if len(inputs) == 2 else []
        normed = self.gain.reference((sums or inputs)[0])
        return [*(sink.reference(normed) for sink in self.sinks), *sums]

    def gpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        from ringlet.ops.norm import gpu

        return gpu.bind(context, self, inputs, outputs)

    def cpu(self, context: Context, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Launch]:
        from ringlet.ops.norm import cpu

        return cpu.bind(context, self, inputs, outputs)
