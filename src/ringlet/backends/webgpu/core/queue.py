"""A WebGPU device and its queue. It calls wgpu's C interface.

The public calls cost the host three times as much, and add bounds checks to every kernel.
"""

import logging
import re
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import GPUShaderModule, ffi, lib
from wgpu.backends.wgpu_native._api import libf  # This is `lib`, with errors raised as exceptions.

from ringlet.backends.webgpu.core.command import CommandTable
from ringlet.backends.webgpu.core.device import Device
from ringlet.backends.webgpu.core.recorder import address_of, record
from ringlet.errors import DeviceError
from ringlet.host import count_cores

USAGE = wgpu.BufferUsage
COPIED = USAGE.COPY_SRC | USAGE.COPY_DST
PIECE_BYTES = 4 << 20  # of an upload, for one thread
MAX_STAGED = 256 << 20  # bytes of uploads that may wait in the host's memory
MAX_PASSES = 256  # in a submission; each takes three of the 4,096 command buffers that wgpu allows on Metal
MAX_TIMED = 2048  # A query set holds 4,096 timestamps.


class Pipeline(NamedTuple):
    owner: Any  # the Python object that keeps it alive
    address: int
    layout: Any


class Readback:
    """A buffer that the host can map, and the callback that hears of its mapping."""

    def __init__(self, memory: Any) -> None:
        self.memory, self.statuses, self.is_taken = memory, list[int](), False
        self.is_mapping = False  # This holds from the request for a mapping until it is undone.
        # It runs no Python code, or a Ctrl-C during the wait would be raised inside it, and lost.
        self._callback = ffi.callback("void(WGPUMapAsyncStatus)", self.statuses.append)
        callback = ffi.cast("WGPUBufferMapCallback", self._callback)
        self.on_mapped = {"mode": lib.WGPUCallbackMode_AllowProcessEvents, "callback": callback}

    def release(self) -> None:
        """Offer the buffer for another copy, unless an interrupted wait has left a mapping behind."""
        self.is_taken = self.is_mapping


class Queue:
    """Records commands in order, and submits them when asked, or when they amount to enough work."""

    def __init__(self, adapter: Any, facts: Device) -> None:
        wanted = {"subgroup", "shader-f16", "timestamp-query", "mappable-primary-buffers"} & adapter.features
        self.device, self._facts = adapter.request_device_sync(required_features=wanted), facts
        self.has_timestamps = "timestamp-query" in wanted
        self._lock = threading.RLock()  # Models in one process share the queue.
        self._encoder: Any = None
        self._pass: Any = None
        self._operations, self._passes, self._staged, self._lost = 0.0, 0, 0, False
        self._readbacks: defaultdict[int, list[Readback]] = defaultdict(list)  # by size
        self._relay = cache(self.allocate)
        self.pipeline, self.uniform = cache(self._compile), cache(self._upload_uniform)
        logging.getLogger("wgpu").addFilter(self._hear_of_loss)

    def allocate(self, nbytes: int, *, host: bool = False) -> Any:
        """Make a buffer. wgpu puts one that can be mapped in the host's memory."""
        if nbytes > self._facts.max_buffer_bytes:
            raise DeviceError(
                f"The {self._facts.name} cannot make a buffer of {nbytes >> 20:,} MiB; "
                "ask for a smaller context (-c) or batch (-b)."
            )
        usage = COPIED | (USAGE.MAP_READ if host else USAGE.STORAGE)
        with self._naming_faults():
            return self.device.create_buffer(size=max(-(-nbytes // 16) * 16, 16), usage=usage)

    def bind(self, pipeline: Pipeline, ranges: Sequence[tuple[Any, int, int]]) -> tuple[Any, int]:
        """Return a bind group and its address, given a buffer, an offset and a size for each binding."""
        entries = ffi.new("WGPUBindGroupEntry[]", len(ranges))
        for i, (entry, (memory, offset, size)) in enumerate(zip(entries, ranges, strict=True)):
            entry.binding, entry.buffer, entry.offset, entry.size = i, memory._internal, offset, size
        fields = {"layout": pipeline.layout._internal, "entryCount": len(ranges), "entries": entries}
        descriptor = ffi.new("WGPUBindGroupDescriptor *", fields)
        with self._naming_faults():
            group = libf.wgpuDeviceCreateBindGroup(self.device._internal, descriptor)
        return ffi.gc(group, lib.wgpuBindGroupRelease), address_of(group)

    def dispatch(self, tables: Iterable[CommandTable]) -> None:
        with self._lock:
            for table in tables:
                self._reserve(table.operations)
                if self._pass is None:
                    self._begin_pass(ffi.NULL)
                record(self._pass, table)

    def encode(self, tables: Iterable[CommandTable]) -> list[Any]:
        """Return a command buffer for each table, to `submit` later. Any thread may call this."""
        encoded = []
        for table in tables:
            encoder = lib.wgpuDeviceCreateCommandEncoder(self.device._internal, ffi.NULL)
            record(compute_pass := lib.wgpuCommandEncoderBeginComputePass(encoder, ffi.NULL), table)
            _end(compute_pass)
            encoded.append(self._finish(encoder))
        return encoded

    def copy(self, source: Any, start: int, target: Any, offset: int, nbytes: int) -> None:
        with self._lock:
            if source is target:  # WebGPU copies only between two allocations.
                relay = self._relay(1 << (nbytes - 1).bit_length())
                self.copy(source, start, relay, 0, nbytes)
                source, start = relay, 0
            lib.wgpuCommandEncoderCopyBufferToBuffer(
                self._encoding(), source._internal, start, target._internal, offset, nbytes
            )

    def write(self, data: np.ndarray, target: Any, offset: int) -> None:
        """Queue an upload of a flat array of bytes, a whole number of words."""
        with self._lock, self._naming_faults():
            if self._encoder is not None:  # An upload goes ahead of all commands that are not yet submitted.
                self.submit()
            queue, starts = self.device.queue._internal, range(0, len(data), PIECE_BYTES)

            def write_piece(start: int) -> None:
                piece = ffi.from_buffer(data[start : start + PIECE_BYTES])
                libf.wgpuQueueWriteBuffer(queue, target._internal, offset + start, piece, len(piece))

            if len(starts) > 1:  # One thread reads a mapped file far more slowly than the bus takes it.
                with ThreadPoolExecutor(count_cores()) as pool:
                    list(pool.map(write_piece, starts))
            else:
                write_piece(0)
            self._staged += data.nbytes
            if self._staged > MAX_STAGED:
                self.wait()

    def read(self, source: Any, start: int, nbytes: int) -> Callable[[], np.ndarray]:
        """Queue a copy to the host. Calling the result, once, waits for no later submission than this."""
        size = 1 << (nbytes - 1).bit_length()
        with self._lock:
            pool = self._readbacks[size]
            if not (staging := next((each for each in pool if not each.is_taken), None)):
                pool.append(staging := Readback(self.allocate(size, host=True)))
            staging.is_taken = True
            self.copy(source, start, staging.memory, 0, nbytes)
            arrive = partial(self._arrive, staging, nbytes, self.submit())
        weakref.finalize(arrive, staging.release)
        return arrive

    def _arrive(self, staging: Readback, nbytes: int, submission: int) -> np.ndarray:
        handle, staging.is_mapping = staging.memory._internal, True
        with self._naming_faults():
            libf.wgpuBufferMapAsync(handle, lib.WGPUMapMode_Read, 0, nbytes, staging.on_mapped)
        while not staging.statuses:
            lib.wgpuDevicePoll(self.device._internal, True, ffi.new("uint64_t *", submission))
        self._lost |= staging.statuses != [lib.WGPUMapAsyncStatus_Success]
        self._check_alive()
        mapped = lib.wgpuBufferGetConstMappedRange(handle, 0, nbytes)
        data = np.frombuffer(ffi.buffer(mapped, nbytes), np.uint8).copy()
        lib.wgpuBufferUnmap(handle)
        staging.statuses.clear()
        staging.is_mapping = False
        return data

    def submit(self, *encoded: Any) -> int:
        """Submit what was recorded, then these command buffers. Return the submission's number at once."""
        with self._lock:
            if self._encoder is not None or not encoded:
                encoder, self._encoder, self._operations, self._passes = self._encoding(), None, 0, 0
                encoded = self._finish(encoder), *encoded
            self._check_alive()
            listed = ffi.new("WGPUCommandBuffer[]", encoded)
            return int(lib.wgpuQueueSubmitForIndex(self.device.queue._internal, len(encoded), listed))

    def wait(self) -> None:
        self.submit()
        lib.wgpuDevicePoll(self.device._internal, True, ffi.NULL)
        self._staged = 0

    def can_time(self, runs: Sequence[CommandTable]) -> bool:
        return self.has_timestamps and len(runs) <= MAX_TIMED

    def time(self, runs: Sequence[CommandTable]) -> list[float]:
        """Return the device's seconds for each table. Each gets a pass, as Metal times only whole passes."""
        stamps = self.device.create_query_set(type="timestamp", count=2 * len(runs))
        results = self.device.create_buffer(size=16 * len(runs), usage=USAGE.QUERY_RESOLVE | USAGE.COPY_SRC)
        with self._lock:
            for i, table in enumerate(runs):
                self._reserve(table.operations)
                writes = ffi.new("WGPUPassTimestampWrites *", (ffi.NULL, stamps._internal, 2 * i, 2 * i + 1))
                descriptor = ffi.new("WGPUComputePassDescriptor *", {"timestampWrites": writes})
                self._begin_pass(descriptor)
                record(self._pass, table)
            self.wait()
            lib.wgpuCommandEncoderResolveQuerySet(
                self._encoding(), stamps._internal, 0, 2 * len(runs), results._internal, 0
            )
            starts, stops = self.read(results, 0, results.size)().view(np.int64).reshape(-1, 2).T
        tick = 1e-9 * lib.wgpuQueueGetTimestampPeriod(self.device.queue._internal)
        return [float(ticks) * tick for ticks in stops - starts]

    def _reserve(self, operations: float) -> None:
        """Count work that is about to be recorded. Submit first if the sum would be too much."""
        is_full = self._operations and self._operations + operations > self._facts.submission_operations
        if is_full or self._passes >= MAX_PASSES:
            self.submit()
        self._operations += operations

    def _begin_pass(self, descriptor: Any) -> None:
        self._pass = lib.wgpuCommandEncoderBeginComputePass(self._encoding(), descriptor)
        self._passes += 1

    def _encoding(self) -> Any:
        """Return the open encoder, with no pass open in it."""
        if self._pass is not None:
            _end(self._pass)
            self._pass = None
        if self._encoder is None:
            self._encoder = lib.wgpuDeviceCreateCommandEncoder(self.device._internal, ffi.NULL)
        return self._encoder

    def _finish(self, encoder: Any) -> Any:
        with self._naming_faults():
            encoded = libf.wgpuCommandEncoderFinish(encoder, ffi.NULL)  # This raises the passes' errors.
        lib.wgpuCommandEncoderRelease(encoder)
        return ffi.gc(encoded, lib.wgpuCommandBufferRelease)

    def _compile(self, source: str, kinds: tuple[str, ...]) -> Pipeline:
        """Compile WGSL whose bindings have these `wgpu.BufferBindingType`s."""
        try:
            with self._naming_faults():
                return self._build_pipeline(source, kinds)
        except wgpu.GPUError as error:
            raise DeviceError(
                f"The {self._facts.name} cannot compile a kernel; update its driver, set "
                f"RINGLET_WEBGPU_DISABLE=all, or use --device cpu. It says: {' '.join(str(error).split())}"
            ) from error

    def _build_pipeline(self, source: str, kinds: tuple[str, ...]) -> Pipeline:
        text = ffi.new("char[]", source.encode())
        wgsl = ffi.new("WGPUShaderSourceWGSL *", {"code": (text, len(text) - 1)})
        wgsl.chain.sType = lib.WGPUSType_ShaderSourceWGSL
        descriptor = ffi.new("WGPUShaderModuleDescriptor *", {"nextInChain": ffi.addressof(wgsl.chain)})
        unchecked = libf.wgpuDeviceCreateShaderModuleTrusted(self.device._internal, descriptor, 0)
        layout = self.device.create_bind_group_layout(
            entries=[
                {"binding": i, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
                for i, kind in enumerate(kinds)
            ]
        )
        pipeline = self.device.create_compute_pipeline(
            layout=self.device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": GPUShaderModule("", unchecked, self.device)},
        )
        return Pipeline(pipeline, address_of(pipeline._internal), layout)

    def _upload_uniform(self, numbers: tuple[int, ...]) -> Any:
        data = np.array(numbers + (0,) * (-len(numbers) % 4), np.uint32)
        memory = self.device.create_buffer(size=data.nbytes, usage=USAGE.UNIFORM | USAGE.COPY_DST)
        self.write(data.view(np.uint8), memory, 0)
        return memory

    def _hear_of_loss(self, record: logging.LogRecord) -> bool:
        """wgpu reports a lost device only to its log, and aborts the process at the next submission."""
        self._lost |= "device was lost" in record.getMessage()
        return "lost" not in record.getMessage().lower()

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        """Turn a lost device, or a lack of memory, into a `DeviceError`."""
        self._check_alive()
        try:
            yield
        except wgpu.GPUError as error:
            self._lost |= bool(re.search(r"device .*\b(lost|destroyed)", str(error), re.IGNORECASE))
            self._check_alive()
            if "Not enough memory" not in str(error):  # wgpu reports this as a validation error.
                raise
            raise DeviceError(
                f"The {self._facts.name} ran out of memory; close other programs, or ask for a smaller "
                "context (-c) or fewer layers on the GPU (-ngl)."
            ) from error

    def _check_alive(self) -> None:
        if self._lost:
            raise DeviceError(
                f"The driver reset the {self._facts.name}; start again with a smaller batch (-b 128), "
                "or use --device cpu."
            )


def _end(compute_pass: Any) -> None:
    lib.wgpuComputePassEncoderEnd(compute_pass)
    lib.wgpuComputePassEncoderRelease(compute_pass)
