"""The launch of an `Offload`: a round trip to the CPU in the middle of a step."""

from functools import cached_property
from typing import Any

from ringlet.backends.base import Launch, Program
from ringlet.backends.common.buffers import queue_copy
from ringlet.backends.common.context import Context, TensorList
from ringlet.graph.offload import Offload


class HostLaunch:
    """A launch that the host computes. It waits for the device, so a CUDA graph cannot capture it."""

    name = "CPU"


class HostCall(HostLaunch):
    """A launch that runs the host's program."""

    def __init__(self, op: Offload, context: Context, inputs: TensorList, outputs: TensorList) -> None:
        self._op, self._context, self._inputs, self._outputs = op, context, inputs, outputs

    @cached_property
    def _host(self) -> tuple[Program, list[Any], list[Any]]:
        program = self._context.offloads[self._op]
        return program, program.inputs, program.outputs

    def __call__(self) -> None:
        (program, inputs, outputs), rows = self._host, self._context.batch.live_rows
        for source, target in zip(self._inputs, inputs, strict=True):
            target[:rows].copy_(source[:rows])
        program.batch.live.fill_(rows)
        program.batch.live_rows = rows
        program.run()
        for result, target in zip(outputs, self._outputs, strict=True):
            queue_copy(result[:rows], target[:rows])


def lower_offload(op: Offload, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    return [HostCall(op, context, inputs, outputs)]
