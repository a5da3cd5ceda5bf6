"""The launches of `Offload` and `Join`, for a back end that returns to Python in the middle of a step."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ringlet.backends.base import HostLaunch, Launch, Program
from ringlet.backends.common.store import AnyContext
from ringlet.graph.offload import Join, Offload
from ringlet.quant.arrays import Array


class HostCall(HostLaunch):
    """A launch that runs the host's program."""

    def __init__(
        self, op: Offload, context: AnyContext, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> None:
        self._op, self._context, self._inputs, self._outputs = op, context, inputs, outputs

    @cached_property
    def _host(self) -> tuple[Program, list[Any], list[Any]]:
        program = self._context.offloads[self._op]
        return program, program.inputs, program.outputs

    def __call__(self) -> None:
        (program, inputs, outputs), rows = self._host, self._context.batch.live_rows
        reads = [self._context.batch.backend.download(source[:rows]) for source in self._inputs]
        for read, target in zip(reads, inputs, strict=True):
            np.asarray(target)[:rows] = read()
        program.batch.live[:] = rows
        program.batch.live_rows = rows
        program.run()
        for result, target in zip(outputs, self._outputs, strict=True):
            self._context.batch.backend.upload(np.asarray(result[:rows]), target[:rows])


class HostJoin(HostLaunch):
    """Adds a shared expert's rows, behind their gate if they have one, to those of a `HostCall`."""

    def __init__(self, context: AnyContext, inputs: Sequence[Array], output: Array) -> None:
        self._batch, self._inputs, self._output = context.batch, inputs, output

    def __call__(self) -> None:
        backend, rows = self._batch.backend, self._batch.live_rows
        reads = [backend.download(x[:rows]) for x in self._inputs]
        total, *shared = (read() for read in reads)
        if shared:
            opening = 0.5 + 0.5 * np.tanh(shared[0] / 2) if len(shared) > 1 else 1  # This cannot overflow.
            total = total + opening * shared[-1]
        backend.upload(total, self._output[:rows])


def lower_offload(
    op: Offload, context: AnyContext, inputs: Sequence[Array], outputs: Sequence[Array]
) -> list[Launch]:
    return [HostCall(op, context, inputs, outputs)]


def lower_join(
    op: Join, context: AnyContext, inputs: Sequence[Array], outputs: Sequence[Array]
) -> list[Launch]:
    return [HostJoin(context, inputs, outputs[0])]
