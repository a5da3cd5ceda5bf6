"""What is done early, or at once, to start a GPU. The driver is a stand-in."""

import ctypes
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
