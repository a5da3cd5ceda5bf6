"""The three checks. Each prints plain text to paste into a report, and returns whether it passed."""

import platform
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from importlib.util import find_spec

import torch

from ringlet.backends.base import Backend
from ringlet.backends.common.backend import TorchBackend
from ringlet.backends.common.targets import Target
from ringlet.backends.registry import has_library
from ringlet.check.compiling import compile_ahead, compile_for
from ringlet.check.harness.case import Case
from ringlet.check.trial import attempt, is_gpu, mutate, skip_reason


def check_values(cases: Mapping[str, Case], backend: Backend) -> bool:
    def judge(case: Case) -> tuple[bool, str]:
        outcome = attempt(case, backend)
        kernels = ", ".join(outcome.kernels) or "PyTorch"
        return outcome.passed, f"{outcome.error:7.1e} of {outcome.tolerance:5.0e}  {kernels}"

    return _check_each(cases, backend, judge)


def check_mutations(cases: Mapping[str, Case], backend: Backend) -> bool:
    served, noticed = Counter[str](), Counter[str]()

    def judge(case: Case) -> tuple[bool, str]:
        (_, intact), *mutated = mutate(case, backend)
        if not intact.passed:
            return False, "fails with its own kernels intact"
        kernels = {str(kernel): not outcome.passed for kernel, outcome in mutated}
        served.update(kernels.keys())
        noticed.update(kernels)
        if unnoticed := [kernel for kernel, failed in kernels.items() if not failed]:
            return False, f"does not notice {', '.join(unnoticed)}"
        return True, f"notices {', '.join(kernels)}" if kernels else "is served by PyTorch"

    passed = _check_each({name: case for name, case in cases.items() if not case.memory}, backend, judge)
    print(f"\n{'doubled kernel':<24}cases served  cases failed")
    for kernel, count in sorted(served.items()):
        print(f"{kernel:<24}{count:>12}{noticed[kernel]:>14}")
    return passed


def check_targets(cases: Mapping[str, Case], targets: Sequence[Target], *, quick: bool) -> bool:
    print(_versions(), end="\n\n", flush=True)
    groups = defaultdict(list)
    for compiled in compile_for(targets, list(cases), quick=quick):
        groups[compiled.target, compiled.kernel].append(compiled)
    failures = 0
    for target in targets:
        for kernel in sorted(kernel for name, kernel in groups if name == target.name):
            builds = groups[target.name, kernel]
            faults = {fault: build.case for build in builds for fault in build.faults}
            most = max(build.shared_memory for build in builds)
            shared = f"{most / 1024:5.1f} of {target.shared_memory >> 10}"
            cores = f"  {target.matrix_instruction}" if any(build.on_matrix_cores for build in builds) else ""
            worst = max(builds, key=lambda build: build.spills)
            spills = f"  spills {worst.spills} registers in {worst.case!r}" if worst.spills else ""
            print(f"{'FAIL' if faults else 'ok':<5}{target.name:<9}{kernel:<24}{shared} KiB{cores}{spills}")
            for fault, case in faults.items():
                print(f"       in {case!r} it {fault}")
            failures += bool(faults)
    print(f"\n{len(groups) - failures} passed, {failures} failed")
    return not failures


def _check_each(
    cases: Mapping[str, Case], backend: Backend, judge: Callable[[Case], tuple[bool, str]]
) -> bool:
    print(f"{_versions()}\n{backend.info.name}, {backend.kernel_variant}\n", flush=True)
    counts, width = Counter[str](), max(map(len, cases), default=0) + 2
    with backend.in_use():
        if isinstance(backend, TorchBackend) and backend.is_cuda:
            compile_ahead(backend, list(cases))
        for name, case in cases.items():
            if remark := skip_reason(case, backend):
                status = "skip"
            else:
                try:
                    passed, remark = judge(case)
                except Exception as error:  # One case's failure must not hide the rest.
                    passed, remark = False, f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}"
                status = "ok" if passed else "FAIL"
            counts[status] += 1
            if not case.gpu_only or is_gpu(backend):
                print(f"{status:<5}{name:<{width}}{remark}", flush=True)
    reason = "" if backend.is_cuda or not counts["skip"] else " for want of a GPU" * has_library(backend)
    print(f"\n{counts['ok']} passed, {counts['FAIL']} failed, {counts['skip']} skipped{reason}")
    return not counts["FAIL"]


def _versions() -> str:
    versions = {"Ringlet": version("ringlet"), "PyTorch": torch.__version__, "Numba": version("numba")}
    if find_spec("triton"):
        import triton

        versions["Triton"] = triton.__version__
    versions["Python"] = f"{platform.python_version()} on {platform.system()}"
    return ", ".join(f"{name} {number}" for name, number in versions.items())
