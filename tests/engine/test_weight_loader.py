"""Weights are held once, and offloaded experts load beside the rest of a start."""

import mmap
import sys
import threading
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

from benchmarks import synth_gguf
from ringlet.backends.base import ScheduledSeq
from ringlet.backends.cpu.matmul import layout, loading
from ringlet.backends.reference.backend import REFERENCE
from ringlet.engine.worker.model_runner import ModelRunner
from ringlet.engine.worker.workspace import Workspace
from ringlet.gguf import is_in_file
from ringlet.weights import WeightFile
from ringlet.weights.matrix import Matrix
from tests.support.engines import configured, logits_of, new_engine, new_placement, new_plan, read_logits
from tests.support.model_files import PROMPT, relative_error


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    shape = synth_gguf.Shape("qwen35moe", 2, 256, 256, 1, 1, 64, 260, 1, 2, 32, experts=32, used=2)
    synth_gguf.write(path := tmp_path_factory.mktemp("experts") / "model.gguf", shape, "F16", 0, 0)
    return path


@pytest.fixture
def new_runner(path, cpu_backend, monkeypatch):
    """The reference gives its experts to the CPU's back end, which loads each matrix by a call of its own."""
    monkeypatch.setattr(loading, "FILL_BYTES", 1)
    plan = new_plan(WeightFile(path), configured(REFERENCE, n_cpu_moe=2), ahead=[(cpu_backend, 0)])
    return partial(ModelRunner, plan, new_placement(WeightFile(path), REFERENCE, context=128).budget())


def first_logits(runner):
    return read_logits(runner, runner.forward([], [ScheduledSeq(PROMPT[:3], 0, [0], 0, 0)]), range(3))


def before_each_fill(monkeypatch, action):
    fill = loading._fill
    monkeypatch.setattr(loading, "_fill", lambda *given: (action(), fill(*given)))


@pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's counts of resident pages.")
def test_repacking_drops_the_pages_of_the_file_that_it_has_read(path, cpu_backend):
    packed = WeightFile(path).packed("blk.0.ffn_down_exps.weight")
    expected = [plane.tobytes() for plane in layout.repack(packed)]

    def resident():
        return sum(area.rss for area in psutil.Process().memory_maps() if Path(area.path) == path)

    before = resident()
    planes = loading.make_resident(cpu_backend.new_store(), Matrix((packed,)))
    assert [plane.tobytes() for plane in planes] == expected
    assert resident() < before - 0.8 * packed.nbytes


def test_only_the_pages_of_a_gguf_file_may_be_dropped(path):
    blocks = WeightFile(path).packed("token_embd.weight").blocks
    assert is_in_file(blocks[3:, ::2])
    assert not is_in_file(blocks.copy()) and not is_in_file(np.frombuffer(mmap.mmap(-1, 64), np.uint8))


def test_a_step_waits_for_the_experts_and_compiling_does_not(path, new_runner, monkeypatch):
    expected, gate = logits_of(new_engine(WeightFile(path), REFERENCE), PROMPT[:3]), threading.Event()
    before_each_fill(monkeypatch, gate.wait)
    runner = new_runner()
    runner.prepare_first_reply(3, decodes=True)
    assert not runner.workspaces[0].weights.is_done
    threading.Timer(0.2, gate.set).start()
    assert relative_error(first_logits(runner), expected) < 1e-3


def test_an_error_in_the_thread_is_raised_by_the_step(new_runner, monkeypatch):
    before_each_fill(monkeypatch, lambda: 1 / 0)
    runner = new_runner()
    with pytest.raises(ZeroDivisionError):
        first_logits(runner)


@pytest.mark.parametrize("fails", [False, True])
def test_loading_ends_with_the_runner(new_runner, fails, monkeypatch):
    loaders, make = [], Workspace.__init__

    def recorded(self, *given):
        make(self, *given)
        loaders.append(self.weights)
        assert not (fails and len(loaders) == 2)

    monkeypatch.setattr(Workspace, "__init__", recorded)
    before_each_fill(monkeypatch, lambda: loaders[0]._stopping.wait(5))
    with pytest.raises(AssertionError) if fails else nullcontext():
        new_runner().close()
    assert not loaders[0].is_done and not loaders[0]._thread.is_alive()
