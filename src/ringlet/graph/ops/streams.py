"""Hyper-connections: a token has `count` residual streams, which lie side by side in its row."""

from dataclasses import dataclass

from ringlet.graph.ops.base import Op, Type

LEAST_MATCH = 1e-6  # `GateStreams` takes the root of no smaller magnitude.


@dataclass(frozen=True)
class ReadStreams(Op):
    """Takes gates and streams of one shape, and sums `sigmoid(gate) * stream` over the streams."""

    count: int

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        one = inputs[0].dense(inputs[0].width // self.count)
        self.expect(inputs, *[one.dense(self.count * one.width)] * 2)
        return (one,)


@dataclass(frozen=True)
class WriteStreams(Op):
    """Takes streams, a gate for each, and a branch's output. A stream gains `2 * sigmoid(gate) * output`."""

    count: int

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        one = inputs[-1].dense()
        self.expect(inputs, one.dense(self.count * one.width), one.dense(self.count), one)
        return inputs[:1]


@dataclass(frozen=True)
class GateStreams(Op):
    """Takes a key and a query for each stream, and one value. Each stream gets the value times a gate.

    The gate is the sigmoid of the signed square root of `key · query / sqrt(width)`.
    """

    count: int

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        one = inputs[-1].dense()
        self.expect(inputs, *[one.dense(self.count * one.width)] * 2, one)
        return inputs[:1]
