"""Which device `auto` takes, and the names of WebGPU."""

import platform
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

import ringlet
from benchmarks import synth_gguf
from ringlet.backends import registry
from ringlet.backends.webgpu import discovery
from ringlet.errors import DeviceError
from tests.support.engines import backend_for


@pytest.fixture
def trials(webgpu_backend, monkeypatch, tmp_path):
    """Pretend that the adapter is a GPU that Triton cannot use. Each trial pops its exit status."""
    statuses, gpu = [], replace(webgpu_backend.device, name="Radeon", is_software=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setitem(registry.BACKENDS, "cuda", lambda config: None)
    monkeypatch.setattr("ringlet.backends.webgpu.adapters.describe", lambda adapter: gpu)
    monkeypatch.setattr(discovery, "may_have_adapter", lambda: True)
    monkeypatch.setattr(discovery, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(discovery, "_run_trial", lambda device: statuses.pop())
    return statuses


@pytest.mark.parametrize(
    ("status", "taken", "said"),
    [
        (0, "Radeon", "Running on the Radeon"),
        (1, "CPU", "failed their check"),
        (-signal.SIGSEGV, "CPU", "failed their check"),
    ],
)
def test_auto_tries_an_adapter_once_and_says_what_it_took(trials, status, taken, said, capfd):
    trials.append(status)
    for _ in range(2):
        assert backend_for("auto").info.name == taken
        assert said in capfd.readouterr().err


@pytest.mark.parametrize("status", [-signal.SIGINT, 128 + signal.SIGINT, 128 + signal.SIGTERM, 0xC000013A])
def test_an_interrupted_trial_is_not_remembered(trials, status, capfd):
    trials += [0, status]
    assert backend_for("auto").info.name == "CPU"
    assert "interrupted" in capfd.readouterr().err
    assert backend_for("auto").info.name == "Radeon"


def test_a_new_macos_is_a_new_driver(trials, monkeypatch):
    """Metal's adapters name no driver."""
    trials += [0, 1]
    assert backend_for("auto").info.name == "CPU"
    monkeypatch.setattr(platform, "mac_ver", lambda: ("99.1", ("", "", ""), "arm64"))
    assert backend_for("auto").info.name == "Radeon"


def test_the_trial_imports_nothing_from_the_working_folder(webgpu_backend, monkeypatch, tmp_path):
    (tmp_path / "random.py").write_text("raise SystemExit(7)")
    monkeypatch.setenv("PYTHONPATH", str(Path(ringlet.__file__).parents[1]))
    monkeypatch.setattr(discovery, "TRIAL", ["--help"])
    monkeypatch.chdir(tmp_path)
    assert discovery._run_trial(webgpu_backend.device) == 0


@pytest.mark.parametrize(
    ("step", "error"),
    [("list_adapters", OSError("no library")), ("open_queue", DeviceError("The Radeon cannot be opened."))],
)
def test_auto_takes_the_cpu_if_webgpu_cannot_start(trials, step, error, monkeypatch, capfd):
    trials.append(0)
    monkeypatch.setattr(f"ringlet.backends.webgpu.adapters.{step}", Mock(side_effect=error))
    assert backend_for("auto").info.name == "CPU"
    said = capfd.readouterr().err
    assert str(error) in said and "Running on the Radeon" not in said
    with pytest.raises(DeviceError, match=str(error)):
        backend_for("webgpu")


def test_a_software_adapter_is_taken_only_by_name_and_with_a_warning(
    trials, webgpu_backend, monkeypatch, capfd
):
    software = replace(webgpu_backend.device, is_software=True)
    monkeypatch.setattr("ringlet.backends.webgpu.adapters.describe", lambda adapter: software)
    assert backend_for("auto").info.name == "CPU"
    assert backend_for("webgpu").info.name == software.name
    assert "software driver" in capfd.readouterr().err


def test_auto_takes_no_gpu_if_cudas_are_hidden(trials, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert backend_for("auto").info.name == "CPU"


def test_the_names_of_the_device(webgpu_backend, monkeypatch):
    assert {backend_for(name).queue for name in ("vulkan", "metal", "webgpu:0")} == {webgpu_backend.queue}
    with pytest.raises(DeviceError, match="no webgpu:99; use webgpu:0"):
        backend_for("webgpu:99")
    monkeypatch.setattr("ringlet.backends.webgpu.adapters.list_adapters", list)
    with pytest.raises(DeviceError, match=r"found no GPU; .* --device cpu"):
        backend_for("webgpu")


@pytest.mark.targets
def test_a_reply_needs_no_pytorch(webgpu_backend, tmp_path):
    synth_gguf.write(
        path := tmp_path / "model.gguf", synth_gguf.Shape("llama", 1, 64, 64, 1, 1, 64, 260), "Q4_0", 0, 0
    )
    program = (
        f"import sys, ringlet; model = ringlet.load({str(path)!r}, device='webgpu', context=64); "
        "assert len(model.generate('a', max_tokens=2, temperature=0).tokens) == 2; "
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
