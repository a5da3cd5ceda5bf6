"""Opening a back end on machines that we make up."""

import importlib.util
import shutil
import sys
import sysconfig
from types import SimpleNamespace

import pytest
import torch

from ringlet import DeviceError
from ringlet.backends.common.targets import TARGETS
from ringlet.backends.registry import BACKENDS
from tests.support.engines import backend_for


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """An H100 that works, until a test takes something away."""
    (tmp_path / "Python.h").touch()
    card = SimpleNamespace(name="card", major=9, minor=0, multi_processor_count=132)
    card.is_integrated, card.uuid = 0, "uuid"
    card.shared_memory_per_block, card.shared_memory_per_block_optin = 48 << 10, 227 << 10
    machine = SimpleNamespace(
        built=True, starts=True, triton=True, headers=tmp_path, card=card, imitated=None
    )
    machine.programs, machine.builds = {"nvidia-smi", "gcc"}, ["sm_70", "sm_80", "sm_90", "compute_90"]
    find_spec, config = importlib.util.find_spec, sysconfig.get_config_var
    monkeypatch.setitem(BACKENDS, "webgpu", lambda config: None)  # Vulkan would find a real card.
    for variable in "CC", "CUDA_VISIBLE_DEVICES":
        monkeypatch.delenv(variable, raising=False)
    for owner, name, stand_in in [
        (torch.backends.cuda, "is_built", lambda: machine.built),
        (torch.cuda, "is_available", lambda: machine.built and machine.starts),
        (torch.cuda, "device_count", lambda: 1),
        (torch.cuda, "current_device", lambda: 0),
        (torch.cuda, "get_device_properties", lambda index: card),
        (torch.cuda, "get_arch_list", lambda: machine.builds),
        (torch.version, "hip", None),
        (sys, "platform", "linux"),
        (shutil, "which", lambda name: name if name in machine.programs else None),
        (sysconfig, "get_config_var", lambda name: machine.headers if name == "INCLUDEPY" else config(name)),
        (
            importlib.util,
            "find_spec",
            lambda name, *a: machine.triton if name == "triton" else find_spec(name, *a),
        ),
        (sys.modules["ringlet.backends.triton.discovery"], "imitated_target", lambda: machine.imitated),
    ]:
        monkeypatch.setattr(owner, name, stand_in)
    return machine


@pytest.mark.parametrize(
    ("lack", "remedy"),
    [
        ({"built": False}, "this PyTorch is a CPU build; install one for CUDA or ROCm"),
        ({"starts": False}, "update the GPU's driver"),
        ({"builds": ["sm_86", "sm_100", "compute_120"]}, "no code for the card; install one for sm_90"),
        ({"triton": None}, "pip install triton"),
        ({"programs": {"nvidia-smi"}}, "needs a C compiler; install gcc"),
        ({"headers": "no-such-folder"}, "needs Python's headers; install them"),
    ],
)
def test_an_unusable_gpu_is_reported_with_its_remedy(machine, lack, remedy, capsys):
    vars(machine).update(lack)
    assert not backend_for().is_cuda
    assert remedy in capsys.readouterr().err
    with pytest.raises(DeviceError, match=remedy):
        backend_for("cuda")


def test_a_machine_with_no_gpu_takes_the_cpu_without_a_word(machine, capsys):
    machine.built, machine.programs = False, set()
    assert (backend_for().info.name, capsys.readouterr().err) == ("CPU", "")
    with pytest.raises(DeviceError, match="No GPU was found"):
        backend_for("cuda")


def test_the_compiler_is_the_one_that_cc_names(machine, monkeypatch):
    monkeypatch.setenv("CC", "tcc")
    with pytest.raises(DeviceError, match="C compiler"):
        backend_for("cuda")
    machine.programs.add("tcc")
    assert backend_for("cuda").is_cuda


@pytest.mark.parametrize(("name", "message"), [("cuda:1", "last GPU is cuda:0"), ("tpu", "no device 'tpu'")])
def test_a_device_that_does_not_exist(machine, name, message):
    with pytest.raises(DeviceError, match=message):
        backend_for(name)


@pytest.mark.parametrize(
    ("major", "minor", "target", "overlaps"),
    [
        (7, 5, "sm_75", False),
        (8, 6, "sm_86", False),
        (9, 0, "sm_90", True),
        (10, 0, "sm_80", True),
    ],
)
def test_nvidia_cards(machine, major, minor, target, overlaps, capsys):
    machine.card.major, machine.card.minor = major, minor
    device = backend_for().device
    assert (device.target.name, device.overlaps_launches, device.shared_memory) == (
        target,
        overlaps,
        227 << 10,
    )
    assert ("no matrix cores" in capsys.readouterr().err) == (major < 8)


@pytest.mark.parametrize(
    ("architecture", "lanes", "instruction"),
    [
        ("gfx90a:sramecc+:xnack-", 64, "v_mfma"),
        ("gfx950", 64, "v_mfma"),
        ("gfx1151", 32, "v_wmma"),
        ("gfx1030", 32, None),
    ],
)
def test_amd_cards(machine, architecture, lanes, instruction, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    machine.card.gcnArchName = architecture
    del machine.card.shared_memory_per_block_optin
    device = backend_for().device
    assert (device.target.lanes, device.target.matrix_instruction) == (lanes, instruction)
    assert (device.overlaps_launches, device.shared_memory) == (False, 48 << 10)


def test_a_card_imitates_another(machine):
    machine.imitated = TARGETS["sm_75"]
    device = backend_for().device
    assert (device.name, device.shared_memory, device.overlaps_launches) == ("card as sm_75", 64 << 10, False)


@pytest.mark.parametrize("capability", [(6, 1), (7, 0)])
def test_a_card_older_than_turing_yields_to_another_device(machine, capability, monkeypatch, capsys):
    newer = SimpleNamespace(**vars(machine.card))
    machine.card.major, machine.card.minor = capability
    assert not backend_for().is_cuda
    assert "older than Turing" in capsys.readouterr().err
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", [machine.card, newer].__getitem__)
    assert backend_for().device.place.index == 1
    assert "Running on cuda:1" in capsys.readouterr().err
    with pytest.raises(DeviceError, match="older than Turing"):
        backend_for("cuda:0")


@pytest.mark.parametrize(("integrated", "free"), [(0, 7), (1, 102)])
def test_a_gpu_in_the_hosts_memory_counts_the_page_cache_as_free(machine, monkeypatch, integrated, free):
    machine.card.is_integrated = integrated
    monkeypatch.setattr("ringlet.host.free_memory", lambda: 100)
    facts = {"mem_get_info": (5, 120), "get_per_process_memory_fraction": 1}
    for name, value in (facts | {"memory_reserved": 3, "memory_allocated": 1}).items():
        monkeypatch.setattr(torch.cuda, name, lambda place, value=value: value)
    assert backend_for().free_memory() == free
