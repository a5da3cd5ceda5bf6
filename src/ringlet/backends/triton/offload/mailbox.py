"""The GPU's side of a `Mailbox`. Its kernels write and poll pinned memory, so a step stays one CUDA graph."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.common import mailbox
from ringlet.backends.common.context import Context, TensorList, as_array
from ringlet.backends.common.mailbox import Mailbox
from ringlet.backends.triton.core import lowers
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.strided import Strided, load_row, store_row
from ringlet.backends.triton.experts.slabs import add_shared
from ringlet.errors import DeviceError
from ringlet.graph.offload import Join, Offload
from ringlet.graph.ops.base import Op

REQUESTED, ANSWERED, ABANDONED = map(tl.constexpr, (mailbox.REQUESTED, mailbox.ANSWERED, mailbox.ABANDONED))
COLUMNS = 1024  # columns that one program moves
MAX_POLLS = 1 << 25  # A poll crosses the bus and back, so these take half a minute or more.
SLEEP_SECONDS = 1.0  # After this long the host asks the GPU whether it is still at work.


@triton.jit
def send_rows(
    first: Strided, second: Strided, first_out: Strided, second_out: Strided, Flags: tl.tensor,
    Arrivals: tl.tensor, Live: tl.tensor, FIRST: tl.constexpr, SECOND: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write two values to the host. The last program to finish raises the flag."""
    row, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    pdl_launch_dependents()
    live = tl.load(Live)
    pdl_wait()
    if row < live:
        in_first, in_second = columns < FIRST, columns < SECOND
        store_row(first_out, row, columns, load_row(first, row, columns, in_first), in_first)
        store_row(second_out, row, columns, load_row(second, row, columns, in_second), in_second)
    if row + tl.program_id(1) == 0:
        tl.store(Flags + ANSWERED, 0)
    tl.debug_barrier()
    # At the scope of the system, this orders every program's stores before the flag.
    earlier = tl.atomic_add(Arrivals, 1, sem="acq_rel", scope="sys")
    if earlier + 1 == tl.num_programs(0) * tl.num_programs(1):
        tl.store(Arrivals, 0)
        tl.store(Flags + REQUESTED, 1)


@triton.jit
def await_rows(
    Routed: tl.tensor, gate: Strided, shared: Strided, Y: tl.tensor, Flags: tl.tensor, Live: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, MAX_POLLS: tl.constexpr,
) -> None:  # fmt: skip
    """Wait for the host's rows, and add the shared expert's. Volatile loads bypass the caches."""
    row, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    pdl_launch_dependents()
    live = tl.load(Live)
    pdl_wait()
    if row < live:
        inside = columns < WIDTH
        total = add_shared(tl.zeros([COLUMNS], tl.float32), gate, shared, row, columns, inside)
        polls, ended = 0, tl.zeros([], tl.int64)
        while (ended == 0) & (polls < MAX_POLLS):
            ended = tl.load(Flags + ANSWERED, volatile=True) | tl.load(Flags + ABANDONED, volatile=True)
            polls += 1
        if ended == 0:
            tl.store(Flags + ABANDONED, 1)
        total += tl.load(Routed + row * WIDTH + columns, inside, volatile=True)
        tl.store(Y + row * WIDTH + columns, total, inside)


def _pinned(context: Context, role: object, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return zeroed host memory that the GPU can address, and that all of a model's layers share."""
    pins = context.device.place.type == "cuda"
    key = "mailbox", role, *shape
    return context.store.keep(key, lambda: torch.zeros(*shape, dtype=dtype, device="cpu", pin_memory=pins))


def _flags(context: Context) -> Tensor:
    return _pinned(context, "flags", [mailbox.FLAGS], torch.int64)


class Request(KernelLaunch):
    """The launch of an `Offload`. Its step must run through a `Relay`, or nothing answers it."""

    def __init__(self, op: Op, context: Context, inputs: TensorList, output: Tensor) -> None:
        sent = tuple(_pinned(context, i, x.shape, torch.float32) for i, x in enumerate(inputs))
        self.op, self.context = op, context
        flags, answer = _flags(context), _pinned(context, "output", output.shape, torch.float32)
        self.mailbox = Mailbox(as_array(flags), tuple(map(as_array, sent)), as_array(answer))
        arrivals = context.store.keep("arrivals", lambda: output.new_zeros(1, dtype=torch.int32))
        widths = [x.shape[1] for x in inputs]
        super().__init__(
            send_rows, (len(output), triton.cdiv(max(widths), COLUMNS)), context.device,
            *map(Strided.of, (*inputs, *sent)), flags, arrivals, context.batch.live, *widths, COLUMNS,
        )  # fmt: skip


@lowers(Offload)
def lower_offload(op: Offload, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    return [Request(op, context, inputs, outputs[0])]


@lowers(Join)
def lower_join(op: Join, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
    (y,), (gate, shared) = outputs, (None, None, *map(Strided.of, inputs[1:]))[-2:]
    routed, (rows, width) = _pinned(context, "output", y.shape, torch.float32), y.shape
    arguments = routed, gate, shared, y, _flags(context), context.batch.live, width, COLUMNS, MAX_POLLS
    return [KernelLaunch(await_rows, (rows, triton.cdiv(width, COLUMNS)), context.device, *arguments)]


class Relay:
    """Queues a step, while other threads answer its requests. It returns when they have answered the last."""

    def __init__(self, step: Launch, requests: Sequence[Request], synchronize: Launch) -> None:
        from ringlet.backends.cpu.relay import link_answers  # It imports LLVM, which is slow.

        self._step, self._synchronize, context = step, synchronize, requests[0].context
        programs = [context.offloads[request.op] for request in requests]
        self._answers = link_answers([(x.mailbox, y) for x, y in zip(requests, programs, strict=True)])
        self._batch, self._flags = context.batch, requests[0].mailbox.flags
        self._host_live: Any = programs[0].batch.live
        # Queueing may block until earlier requests are answered, so one thread cannot do both.
        self._thread = context.store.keep("relay", lambda: ThreadPoolExecutor(1, "ringlet"))

    def __call__(self) -> None:
        self._host_live[0] = self._batch.live_rows
        answering = self._thread.submit(self._answers.run)
        try:
            self._step()
            if wait([answering], SLEEP_SECONDS).not_done:
                self._synchronize()  # The GPU's waits are bounded, and this raises if it has failed.
            answering.result()
            if self._flags[mailbox.ABANDONED]:
                raise DeviceError("The GPU gave up waiting for the CPU's experts; close other programs.")
        except BaseException:
            self._flags[mailbox.ABANDONED] = 1
            wait([answering])
            self._synchronize()
            self._flags[:] = 0
            raise
