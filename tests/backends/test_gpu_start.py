"""What is done early, or at once, to start a GPU. The driver is a stand-in."""

import ctypes
import os
import subprocess
import sys
import threading
import weakref
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from ringlet.backends.common import gpu_drivers
from ringlet.backends.common.gpu_drivers import start_cuda
from tests.support.engines import absent_gpu


@pytest.mark.parametrize("failing", [None, "cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain"])
def test_an_early_context_is_released_only_if_it_was_made(failing, monkeypatch):
    names, calls = ["cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuDevicePrimaryCtxRelease_v2"], []
    driver = {name: lambda *given, name=name: calls.append(name) or int(name == failing) for name in names}
    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(**driver))
    monkeypatch.setenv("CUDA_MODULE_LOADING", "LAZY")
    start_cuda(0)()
    assert calls == (names[: names.index(failing) + 1] if failing else names)


@pytest.mark.parametrize(
    ("driver", "hip", "expected"),
    [("amdhip64_6.dll", "None", False), ("amdhip64_6.dll", "'7.1.2'", True), ("nvcuda.dll", "None", True)],
)
def test_a_radeon_waits_for_pytorch_only_if_it_is_built_for_rocm(
    driver, hip, expected, monkeypatch, tmp_path
):
    (tmp_path / "System32").mkdir()
    (tmp_path / "System32" / driver).touch()
    (tmp_path / "version.py").write_text(f"cuda: Optional[str] = None\nhip: Optional[str] = {hip}\n")
    monkeypatch.setenv("SYSTEMROOT", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.__spec__, "origin", str(tmp_path / "__init__.py"))
    monkeypatch.setattr(gpu_drivers, "has_gpu_tools", bool)
    monkeypatch.setattr(gpu_drivers, "sys", SimpleNamespace(platform="win32"))
    assert gpu_drivers.may_have_gpu() == expected


def test_launches_that_differ_only_in_addresses_are_compiled_once(monkeypatch):
    tl = pytest.importorskip("triton.language")
    from triton.tools.tensor_descriptor import TensorDescriptor

    from ringlet.backends.triton.core import compiler
    from ringlet.backends.triton.core.launch import KernelLaunch

    def launch(x, block=64, warps=4):
        return KernelLaunch(print, (1,), device, (x, tl.constexpr(block)), num_warps=warps)

    device, x, compiled = absent_gpu("sm_90").device, torch.zeros(64), []
    monkeypatch.setattr(compiler, "start_triton", list)
    monkeypatch.setattr(compiler, "_compile", compiled.extend)
    distinct = [launch(x), launch(x[1:]), launch(x.half()), launch(x, block=32), launch(x, warps=8)]
    tiled, *tilings = (launch(TensorDescriptor.from_tensor(x.clone(), [size])) for size in (16, 16, 32))
    distinct += tilings
    compiler.compile_all([launch(x[16:]), launch(x.clone()), tiled, *distinct])
    assert {*compiled} == {*distinct}
    compiled.clear()
    compiler.compile_all([tiled, late := launch(x)])
    assert compiled == [late]


def test_kernels_are_loaded_in_turn_once_every_launcher_is_built(monkeypatch):
    """Threads that load Triton 3.6's launchers at once may get each other's."""
    triton = pytest.importorskip("triton")
    from triton.runtime._async_compile import active_mode

    from ringlet.backends.triton.core import compiler

    class Kernel:
        src = metadata = None
        run = property(lambda self: events.append(("load", threading.current_thread())))

        def compile(self):
            active_mode.get().executor.submit(lambda: self)

    events = []
    driver = SimpleNamespace(launcher_cls=lambda *given: events.append("build"))
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
    compiler._compile([Kernel() for _ in range(5)])
    assert events == ["build"] * 5 + [("load", threading.current_thread())] * 5


FILLED_BY_A_WORKER = """
import triton
from ringlet.backends.common.targets import TARGETS
from ringlet.backends.triton.core.compile_workers import CompileWorkers
from ringlet.check.cases import CASES
from ringlet.check.compiling import pretend

driver, backend = pretend(TARGETS["sm_90"])
triton.runtime.driver.set_active(driver)
launches = [launch for case in {cases} for launch in CASES[case].launches(backend)]
workers = CompileWorkers(1)
for job in [*map(workers.submit, launches)]:
    job.result()
workers.close()
triton.knobs.compilation.listener = lambda src, cache_hit, **facts: print(src.name, cache_hit)
for launch in launches:
    launch.compile()
"""


def test_a_worker_fills_the_cache_with_the_very_kernels_that_are_wanted(tmp_path):
    """The int8 matmul takes tensor descriptors, and its epilogue a Triton function and a named tuple."""
    pytest.importorskip("triton")
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = sys.executable, "-c", FILLED_BY_A_WORKER.format(cases=["int8 Q2_0"])
    hits = dict(map(str.split, subprocess.check_output(command, env=variables, text=True).splitlines()))
    assert {"int8_wgmma", "elementwise"} <= {*hits} and {*hits.values()} == {"True"}


def test_a_captured_graph_keeps_its_launches_buffers_alive(monkeypatch):
    pytest.importorskip("triton")
    from ringlet.backends.triton.core import cuda_graph

    monkeypatch.setattr(torch.cuda, "CUDAGraph", graph := MagicMock())
    monkeypatch.setattr(torch.cuda, "stream", MagicMock())
    monkeypatch.setattr(cuda_graph, "_capture_stream", MagicMock())
    monkeypatch.setattr(cuda_graph, "compile_all", len)
    held = weakref.ref(buffer := torch.zeros(1))
    replay = cuda_graph.capture([buffer.zero_], buffer.device)
    del buffer
    replay()
    assert held() is not None and graph().replay.call_count == 1
