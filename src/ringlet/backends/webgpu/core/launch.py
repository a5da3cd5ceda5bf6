"""A kernel bound to its arguments."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ringlet.backends.webgpu.core.buffer import ALIGNMENT, Array, GpuBuffer, Param, Scalars, Vectors
from ringlet.backends.webgpu.core.command import Command, tabulate
from ringlet.backends.webgpu.core.device import MAX_GRID, WORKGROUP_MEMORY, Device
from ringlet.backends.webgpu.core.source import Binding, assemble, workgroup_bytes
from ringlet.errors import DeviceError

if TYPE_CHECKING:  # Only a process that opens an adapter loads wgpu.
    from ringlet.backends.webgpu.core.queue import Pipeline, Queue

Bound = Array | Scalars | Vectors


class Dispatch:
    """Binds a template to a grid of workgroups. Nothing is compiled until its commands are asked for.

    Each of the `arguments` is a buffer, a `Param`, or a constant; `THREADS` is the size of a workgroup.
    `operations` estimates the work, and is a function if that depends on the step's sequences.
    """

    def __init__(
        self,
        template: str,
        grid: Sequence[int],
        queue: "Queue",
        device: Device,
        arguments: dict[str, Any],
        operations: float | Callable[[], float] = 0,
    ) -> None:
        self.template, self.name = template, arguments.get("NAME") or template.rpartition("/")[2]
        self.grid, self.operations = (*grid, 1, 1)[:3], operations
        self.queue, self.device = queue, device
        self.buffers = {name: x for name, x in arguments.items() if isinstance(x, Bound)}
        self._params = {name: x.value for name, x in arguments.items() if isinstance(x, Param)}
        constants = {name: x for name, x in arguments.items() if name.isupper()}
        self._constants = (*constants.items(), ("SUBGROUPS", device.uses("subgroups")))
        self._commands: dict[int, list[Command]] = {}
        if arguments["THREADS"] > device.max_threads or len(self.buffers) > device.max_bindings:
            raise self._refusal("threads or bindings", "use --device cpu, or a KV cache in f16 or q8_0")

    def __call__(self) -> None:
        self.enqueue()

    def enqueue(self) -> None:
        """Run without being seen by `ringlet check`, which watches `__call__`."""
        self.queue.dispatch(tabulate(self.commands(), self.device.submission_operations))

    def writable(self) -> list[GpuBuffer]:
        return [
            x.buffer for x, b in zip(self.buffers.values(), self._bindings, strict=True) if not b.read_only
        ]

    def commands(self) -> list[Command]:
        """Return one dispatch, or several if one would outlast the watchdog or exceed the grid's limit."""
        operations, pieces = self._work()
        if pieces not in self._commands:
            pipeline = self.queue.pipeline(*self.shader())
            self._commands[pieces] = [self._command(pipeline, *piece) for piece in self._split(pieces)]
        return [command._replace(operations=operations / pieces) for command in self._commands[pieces]]

    def shader(self) -> tuple[str, tuple[str, ...]]:
        """Return the source that `commands` would now compile, and the types of its bindings."""
        _, params = next(self._split(self._work()[1]))
        source = assemble(self.template, self._bindings, tuple(params), self._constants)
        if workgroup_bytes(source) > WORKGROUP_MEMORY:
            raise self._refusal("workgroup memory", "try another --device")
        kinds = ["read-only-storage" if b.read_only else "storage" for b in self._bindings]
        return source, (*kinds, *["uniform"] * bool(params))

    def _work(self) -> tuple[float, int]:
        operations = self.operations() if callable(self.operations) else self.operations
        needed = max(operations / self.device.submission_operations, max(self.grid) / MAX_GRID)
        return operations, 1 if needed <= 1 else 1 << int(needed).bit_length()

    def _split(self, pieces: int) -> Iterator[tuple[tuple[int, ...], dict[str, int]]]:
        """Cut the grid along its longest axis, and yield each piece's grid and parameters."""
        extent = max(self.grid)
        axis, step = self.grid.index(extent), -(-extent // pieces)
        for first in range(0, extent, step):
            origin = {f"origin_{letter}": first * (i == axis) for i, letter in enumerate("xyz") if pieces > 1}
            yield (
                (*self.grid[:axis], min(step, extent - first), *self.grid[axis + 1 :]),
                self._params | origin,
            )

    def _command(self, pipeline: "Pipeline", grid: tuple[int, ...], params: dict[str, int]) -> Command:
        ranges = [self._range(x.buffer) for x in self.buffers.values()]
        if params:
            uniform = self.queue.uniform(tuple(params.values()))
            ranges.append((uniform, 0, uniform.size))
        bind_group, address = self.queue.bind(pipeline, ranges)
        return Command((pipeline.address, address, *grid), (pipeline, bind_group), 0)

    @cached_property
    def _bindings(self) -> tuple[Binding, ...]:
        return tuple(_describe(name, x) for name, x in self.buffers.items())

    def _range(self, buffer: GpuBuffer) -> tuple[Any, int, int]:
        start = buffer.offset // ALIGNMENT * ALIGNMENT
        size = -(-(buffer.offset - start + buffer.extent) // 16) * 16
        if size > self.device.max_binding_bytes:
            raise self._refusal(
                f"bindings of {size >> 20:,} MiB", "ask for a smaller context (-c) or batch (-b)"
            )
        return buffer.memory, start, size

    def _refusal(self, lacking: str, remedy: str) -> DeviceError:
        return DeviceError(f"The {self.device.name} lacks the {lacking} that {self.name} needs; {remedy}.")


def _describe(name: str, argument: Bound) -> Binding:
    x = argument.buffer
    if isinstance(argument, Array):
        assert x.offset % ALIGNMENT == 0, name
        return Binding(name, argument.element, argument.read_only)
    place = x.offset % ALIGNMENT // 4, x.stride, x.width
    if isinstance(argument, Scalars):
        return Binding(name, "f32", False, 1, *place)
    return Binding(name, "f32" if any(number % 4 for number in place) else "vec4f", False, 4, *place)
