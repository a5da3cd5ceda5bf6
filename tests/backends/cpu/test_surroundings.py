"""PyTorch's defaults, the processor and the memory, as a user's process may find them."""

from contextlib import contextmanager

import pytest
import torch

import ringlet
from benchmarks import synth_gguf
from ringlet import ops
from ringlet.backends.cpu.core import isa, kernel
from ringlet.check.harness.inputs import normal
from ringlet.engine import SamplingParams
from ringlet.errors import DeviceError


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
    monkeypatch.setattr(isa.codegen, "get_host_cpu_features", lambda: "+neon,+crc")
    monkeypatch.setattr(isa.binding, "get_host_cpu_name", lambda: processor)
    monkeypatch.setattr(isa, "__cpu_features__", {"ASIMDDP": True})
    assert (isa.ISAS["Arm dot product"].features <= isa._target_features()) == chosen


def test_no_folder_for_the_cache_is_a_note(monkeypatch, capsys):
    def refuse(locator):
        raise PermissionError

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", refuse)
    assert not kernel.can_cache.__wrapped__()
    assert "NUMBA_CACHE_DIR" in capsys.readouterr().err


def test_an_allocation_that_fails_is_one_line(cpu_backend):
    with pytest.raises(DeviceError, match="The CPU ran out of memory"), cpu_backend.in_use():
        torch.empty(1 << 60, dtype=torch.uint8)
