"""Hyper-connections."""

from torch import Tensor

from ringlet.backends.common.context import Context
from ringlet.backends.reference.lowering import computes
from ringlet.graph.ops.streams import LEAST_MATCH, GateStreams, ReadStreams, WriteStreams


@computes(ReadStreams)
def _(op: ReadStreams, context: Context, gates: Tensor, streams: Tensor) -> list[Tensor]:
    return [(gates.sigmoid() * streams).unflatten(1, (op.count, -1)).sum(1)]


@computes(WriteStreams)
def _(op: WriteStreams, context: Context, streams: Tensor, gates: Tensor, output: Tensor) -> list[Tensor]:
    return [streams + (2 * gates.sigmoid()[:, :, None] * output[:, None]).flatten(1)]


@computes(GateStreams)
def _(op: GateStreams, context: Context, keys: Tensor, queries: Tensor, value: Tensor) -> list[Tensor]:
    match = (keys * queries).unflatten(1, (op.count, -1)).sum(2, keepdim=True) * value.shape[1] ** -0.5
    gates = (match.sign() * match.abs().clamp(min=LEAST_MATCH).sqrt()).sigmoid()
    return [(gates * value[:, None]).flatten(1)]
