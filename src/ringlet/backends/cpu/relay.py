"""The CPU's side of a `Mailbox`: one table of native calls that answers every request of a GPU's step."""

from collections.abc import Sequence
from typing import Any

from ringlet.backends.base import Program
from ringlet.backends.common.mailbox import ABANDONED, ANSWERED, REQUESTED, Mailbox
from ringlet.backends.cpu.core.arguments import address_of
from ringlet.backends.cpu.core.arithmetic import Rows, copy
from ringlet.backends.cpu.core.kernel import jit
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.backends.cpu.core.threads import LaunchTable
from ringlet.backends.cpu.core.values import Pointer
from ringlet.backends.cpu.core.vector import atomic_add, atomic_load

Transfer = tuple[Rows, Rows, int]  # the source, the target and their width


@jit
def _copy_rows(source: Rows, target: Rows, width: int, rows: int) -> None:
    for row in range(rows):
        copy(source.start + row * source.stride, target.start + row * target.stride, width)


@jit
def await_request(
    task: int, scratch: Pointer, flags: int, first: Transfer, second: Transfer, live: Pointer
) -> None:
    while not (atomic_load(flags + 8 * REQUESTED) or atomic_load(flags + 8 * ABANDONED)):
        pass
    atomic_add(flags + 8 * REQUESTED, -1)
    _copy_rows(first[0], first[1], first[2], live[0])
    _copy_rows(second[0], second[1], second[2], live[0])


@jit
def answer_request(task: int, scratch: Pointer, flags: int, output: Transfer, live: Pointer) -> None:
    _copy_rows(output[0], output[1], output[2], live[0])
    atomic_add(flags + 8 * ANSWERED, 1)


def link_answers(requests: Sequence[tuple[Mailbox, Program]]) -> LaunchTable:
    """Link the host's programs, each between the wait for its inputs and the delivery of its output."""
    launches: list[Any] = []
    store = requests[0][1].bindings.store
    for mailbox, program in requests:
        flags, live = address_of(mailbox.flags), program.batch.live
        inputs = map(_transfer, mailbox.inputs, program.inputs)
        launches.append(CpuLaunch(await_request, 1, store.device, flags, *inputs, live))
        launches += [launch for _, launch in program.launches]
        output = _transfer(program.outputs[0], mailbox.output)
        launches.append(CpuLaunch(answer_request, 1, store.device, flags, output, live))
    return LaunchTable(launches, store)


def _transfer(source: Any, target: Any) -> Transfer:
    return Rows.of(source), Rows.of(target), source.shape[1]
