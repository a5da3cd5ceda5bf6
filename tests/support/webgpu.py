"""Opens WebGPU for the tests, and makes its kernels report the faults that a software driver forgives."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from ringlet.backends.webgpu.core.source import workgroup_arrays
from ringlet.errors import DeviceError
from tests.support.engines import backend_for

FAULTS = "a barrier or a shuffle in divergent code", "an index out of bounds"
NAN = "bitcast<f32>(0x7fc07e00u | lane >> 20u)"  # WGSL refuses a constant NaN.
POISONS = {"u32": "0x7fffffffu", "f32": NAN, "vec2u": "vec2u(0x7fffffffu)", "vec4u": "vec4u(0x7fffffffu)"}
POISONS |= {"vec2f": f"vec2f({NAN})", "vec4f": f"vec4f({NAN})", "vec4h": f"vec4h(f16({NAN}))"}

# Each thread hashes the barriers and shuffles that it passes. At the end all threads' hashes must agree.
GUARDS = """
@group(0) @binding(BINDING) var<storage, read_write> faults: array<u32>;
var<workgroup> trails: array<u32, THREADS>;
var<private> trail: u32;
var<private> overshoot: u32;
fn passing(site: u32) -> u32 { trail = trail * 31u + site; return 0u; }
fn within(i: u32, length: u32) -> u32 { overshoot |= u32(i >= length); return min(i, length - 1u); }
fn report() {
    trails[lane] = trail;
    workgroupBarrier();
    if trails[(lane + 1u) % THREADS] != trail { faults[0] = 1u; }
    if overshoot != 0u { faults[1] = 1u; }
}
"""


def open_webgpu(**options):
    os.environ.setdefault("GALLIVM_PERF", "nopt")  # Mesa's software driver then compiles four times as fast.
    try:
        return backend_for("webgpu", **options)
    except DeviceError as error:
        pytest.skip(str(error))


def with_guards(source: str, binding: int) -> str:
    """Fill workgroup memory with NaN, trace the barriers, and check every index of a buffer."""
    source, sites = re.sub(r"//.*", "", source), iter(range(1, 1 << 20))
    arrays = workgroup_arrays(source)
    source = re.sub(r"\w+Barrier\(\);", lambda m: f"_ = passing({next(sites)}u); {m[0]}", source)
    source = re.sub(r"subgroupShuffleXor\(\w+, ", lambda m: f"{m[0]}passing({next(sites)}u) + ", source)
    lengths = {name: f"arrayLength(&{name})" for name in re.findall(r"var<storage.*?> (\w+):", source)}
    source = _check_indexes(source, lengths | {name: f"{length}u" for name, _, length in arrays})
    fills = "".join(
        f"for (var i = lane; i < {length}u; i += THREADS) {{ {name}[i] = {POISONS[element]}; }}\n"
        for name, element, length in arrays
        if element in POISONS
    )
    source = source.replace("    main();", f"{fills}workgroupBarrier(); main(); report();")
    return source + GUARDS.replace("BINDING", str(binding))


def _check_indexes(source: str, lengths: dict[str, str]) -> str:
    opened, parts = [], []
    for part in re.split(r"((?<![.\w])\w+\[|\[|\])", source):
        if part.endswith("["):
            opened.append(lengths.get(part[:-1]))
            part += "within(u32(" * bool(opened[-1])
        elif part == "]" and (length := opened.pop()):
            part = f"), {length})]"
        parts.append(part)
    return "".join(parts)


@cache
def _guarded(queue):
    """Return a queue on the same device that compiles with guards, and the buffer of their reports."""
    queue.wait()
    kind, faults = type(queue), queue.allocate(16)

    class Guarded(kind):
        def bind(self, pipeline, ranges):
            return super().bind(pipeline, [*ranges, (faults, 0, 16)])

    guarded = copy(queue)
    guarded.__class__ = Guarded
    guarded.pipeline = lambda source, kinds: queue.pipeline(
        with_guards(source, len(kinds)), (*kinds, "storage")
    )
    return guarded, faults


@contextmanager
def guarding(backend) -> Iterator:
    """Yield the back end with guarded kernels, and assert at the end that none reported a fault."""
    queue, faults = _guarded(backend.queue)
    queue.write(np.zeros(16, np.uint8), faults, 0)
    yield replace(backend, queue=queue)
    reported = queue.read(faults, 0, 4 * len(FAULTS))().view(np.uint32)
    found = [fault for fault, flag in zip(FAULTS, reported, strict=True) if flag]
    assert not found, found
