"""Compiles the cases' kernels for any target, with no GPU, and inspects what comes out.

The work goes to fresh processes: they use every core, and Triton there is free of a driver and of the
interpreter. They fill Triton's cache on disk, which also readies the kernels for a real GPU.
"""

import multiprocessing
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch

from ringlet.backends.common.backend import TorchBackend
from ringlet.backends.common.device import HOST
from ringlet.backends.common.targets import Target
from ringlet.backends.triton.backend import TritonBackend
from ringlet.backends.triton.core.offline_driver import OfflineDriver
from ringlet.check.cases import CASES
from ringlet.progress import progress

MAX_WORKERS = 16
MAX_PROGRAMS = 65535  # the limit on a grid's second and third axes


class Compiled(NamedTuple):
    target: str
    kernel: str
    case: str
    faults: list[str]
    shared_memory: int = 0
    barriers: int = 0  # `bar.sync`s in the PTX before the last dp4a
    on_matrix_cores: bool = False
    spills: int = 0  # registers of a thread that lie in memory


class Job(NamedTuple):
    driver: OfflineDriver
    backend: TorchBackend
    cases: Sequence[str]
    each_kernel_once: bool = False
    inspects: bool = True


def pretend(target: Target) -> tuple[OfflineDriver, TorchBackend]:
    platform = "cuda" if target.capability else "hip"
    driver = OfflineDriver(platform, target.capability or target.name, target.lanes)
    return driver, TritonBackend.absent(target)


def compile_for(targets: Sequence[Target], cases: Sequence[str], *, quick: bool = False) -> list[Compiled]:
    """Compile the cases for each target. `quick` compiles each kernel once, for its most demanding case."""
    names = [name for name in cases if not CASES[name].memory]
    if quick:
        names = sorted((n for n in names if not CASES[n].gpu_only), key=lambda n: not CASES[n].demanding)
        return _work([Job(*pretend(target), names, each_kernel_once=True) for target in targets])
    return _work([Job(*pretend(target), [name]) for name in names for target in targets])


def compile_ahead(backend: TorchBackend, cases: Sequence[str]) -> None:
    """Fill Triton's cache for this machine's GPU. A kernel that fails is left for its case to report."""
    driver, stand_in = OfflineDriver.like_active(), backend.with_device(place=HOST.place)
    _work([Job(driver, stand_in, [name], inspects=False) for name in cases if not CASES[name].memory])


def _work(jobs: Sequence[Job]) -> list[Compiled]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers, compiled = max(min(cores, len(jobs), MAX_WORKERS), 1), []
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)
    try:
        with progress("Compiling kernels", len(jobs)) as advance:
            for results in pool.map(_do, jobs):
                compiled += results
                advance(1)
    finally:
        pool.shutdown(cancel_futures=True)
    return compiled


def _start_worker() -> None:
    os.environ["TRITON_INTERPRET"] = "0"
    torch.set_num_threads(1)


def _do(job: Job) -> list[Compiled]:
    import triton

    from ringlet.backends.triton.core.launch import KernelLaunch

    triton.runtime.driver.set_active(job.driver)
    compiled: dict[object, Compiled] = {}
    for case in job.cases:
        for launch in CASES[case].launches(job.backend):
            key = launch.name if job.each_kernel_once else launch
            if isinstance(launch, KernelLaunch) and key not in compiled:
                compiled[key] = _compile(launch, job, case)
    return list(compiled.values())


def _compile(launch: Any, job: Job, case: str) -> Compiled:
    target = job.backend.device.target
    try:
        kernel = launch.compile()
    except Exception as error:  # Triton raises many kinds, and one failure must not hide the rest.
        cause = str(error.__cause__ or error).strip().rpartition("\n")[2]
        return Compiled(target.name, launch.name, case, [f"does not compile: {cause}"])
    if not job.inspects:  # The cache may hold only binaries, with no assembly to inspect.
        return Compiled(target.name, launch.name, case, [])
    code, instruction = kernel.asm.get("ptx") or kernel.asm["amdgcn"], target.matrix_instruction
    faults = list(find_faults(launch, kernel, target))
    on_matrix_cores = bool(instruction and instruction in code)
    facts = kernel.metadata.shared, _count_barriers(code), on_matrix_cores, count_spills(kernel)
    return Compiled(target.name, launch.name, case, faults, *facts)


def _count_barriers(ptx: str) -> int:
    return ptx.rpartition("dp4a.u32")[0].count("bar.sync")


def count_spills(kernel: Any) -> int:
    """Read the count from AMD's assembly, or take the words of an NVIDIA binary's stack frame."""
    import triton

    if "amdgcn" in kernel.asm:
        return sum(map(int, re.findall(r"\.vgpr_spill_count: +(\d+)", kernel.asm["amdgcn"])))
    binary = next(path for name, path in kernel.metadata_group.items() if name.endswith(".cubin"))
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    return sum(map(int, re.findall(r"STACK:(\d+)", usage))) // 4


def find_faults(launch: Any, kernel: Any, target: Target) -> Iterator[str]:
    code, instruction = kernel.asm.get("ptx") or kernel.asm["amdgcn"], target.matrix_instruction
    if kernel.metadata.shared > target.shared_memory:
        yield f"needs {kernel.metadata.shared} bytes of shared memory, of {target.shared_memory}"
    if max(launch.grid[1:], default=0) > MAX_PROGRAMS:
        yield f"has the grid {launch.grid}"
    if instruction and instruction not in code and re.search(r"tt\.dot .*xb?f16>", kernel.asm["ttir"]):
        yield f"multiplies 16-bit tiles without {instruction}"
    if launch.options.get("launch_pdl") and "griddepcontrol.wait" not in code:
        yield "overlaps the launch before it, and never awaits it"
    if 0 < target.capability < 80 and re.search(r"\.bf16", code):
        yield "uses bf16 instructions"
    if target.capability and launch.name in ("packed_gemv", "dp4a_gemm"):
        if "dp4a.u32" not in code:
            yield "multiplies int8 without dp4a"
        if _count_barriers(code) > code.count(".b32 table["):  # A codebook's copy takes one barrier.
            yield "passes weights through shared memory on their way to dp4a"
    if instruction == "v_wmma" and launch.name == "packed_gemv" and "neg_lo:[0,1,0]" not in code:
        yield "multiplies unsigned codes by signed int8 without v_dot4"
    if launch.name in ("gemm", "grouped_gemm") and re.search(r"wgmma\.wait_group\S* +[1-9]", code):
        yield "leaves wgmma reading registers that the next iteration overwrites"
    if launch.name == "moe_gate_up_gemv" and re.search(r"(?s)launch_dependents.*griddepcontrol\.wait", code):
        yield "lets the down projection start before the routes are written"
