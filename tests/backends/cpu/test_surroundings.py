"""PyTorch's defaults, the processor and the memory, as a user's process may find them."""

import os
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import ringlet
from benchmarks import synth_gguf
from ringlet import ops
from ringlet.backends.cpu.core import isa
from ringlet.check.harness.inputs import normal
from ringlet.engine import SamplingParams
from ringlet.errors import DeviceError
from ringlet.quant import DType


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("surroundings") / "model.gguf"
    synth_gguf.write(path, synth_gguf.SHAPES["qwen35-tiny"], "Q2_0", 256, seed=0)
    return path


@pytest.mark.parametrize(
    "default",
    [
        lambda: default_dtype(torch.bfloat16),
        lambda: default_dtype(torch.float64),
        lambda: torch.device("meta"),
    ],
    ids=["bfloat16", "float64", "meta"],
)
def test_defaults_of_pytorch_change_nothing(default, path):
    x, gain = normal(8, 64), normal(64)

    def results():
        y = x.clone()
        ops.add_rms_norm(ops.fwht(y, out=y), x, gain, out=y)
        with ringlet.load(path, device="cpu", context=64) as model:
            return y, model.logits(list(range(40))), model.generate([1], max_tokens=3, temperature=0).tokens

    *expected, tokens = results()
    with default():
        *actual, their_tokens = results()
    assert their_tokens == tokens and all(map(torch.equal, actual, expected))


def test_the_decode_step_is_compiled_before_the_first_token_shows(path):
    with ringlet.load(path, device="cpu", context=64) as model:
        engine = model._model.driver.open_engine()
        engine.submit([1, 2], SamplingParams(), max_tokens=3)
        engine.step()
        before = engine.compile_seconds
        assert engine.step() and engine.compile_seconds == before


@pytest.mark.parametrize(("processor", "chosen"), [("neoverse-n1", True), ("generic", False)])
def test_arms_dot_product_is_found_though_llvm_does_not_list_it(processor, chosen, monkeypatch):
    listed = SimpleNamespace(flatten=lambda: "+neon,+crc")
    monkeypatch.setattr(isa.binding, "get_host_cpu_features", lambda: listed)
    monkeypatch.setattr(isa.binding, "get_host_cpu_name", lambda: processor)
    monkeypatch.setattr(isa, "__cpu_features__", {"ASIMDDP": True})
    assert (isa.best_isa(isa.target_processor()[1]).name == "Arm dot product") == chosen


def test_an_allocation_that_fails_is_one_line(cpu_backend):
    with pytest.raises(DeviceError, match="The CPU ran out of memory"), cpu_backend.in_use():
        cpu_backend.alloc((1 << 60,), DType.I8)


def test_a_tensor_can_still_be_resized_after_a_kernel_read_it():
    ops.fwht(x := normal(2, 64))
    assert x.resize_(99, 64).shape == (99, 64)


def test_a_file_runs_with_neither_pytorch_nor_numba(path):
    """The first process may compile. No GPU is visible, so that `auto` must find that out by itself."""
    script = (
        "import sys, atexit; from ringlet.cli import main\n"
        "atexit.register(lambda: print(sorted({'torch', 'numba', 'huggingface_hub'} & {*sys.modules})))\n"
        "main()"
    )
    command = [sys.executable, "-c", script, "run", path, "Hello", "-n", "3", "-c", "256"]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    first, second = (subprocess.check_output(command, env=variables, input=b"") for _ in range(2))
    assert first.endswith((b"[]\n", b"['numba']\n")) and second.endswith(b"[]\n")
