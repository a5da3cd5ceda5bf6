"""Weights are held once, and offloaded experts load beside the rest of a start."""

import mmap
import signal
import sys
import threading
import time
import weakref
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
from ringlet.engine.planning import host_cache
from ringlet.engine.worker.model_runner import ModelRunner
from ringlet.engine.worker.weight_loader import WeightLoader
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
    assert not loaders[0].is_done and not loaders[0]._loading.locked()


@pytest.mark.skipif(sys.platform == "win32", reason="It signals the main thread.")
def test_an_interrupted_wait_loses_no_experts(path, new_runner, monkeypatch, request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    request.addfinalizer(partial(signal.signal, signal.SIGINT, handler))
    expected = logits_of(new_engine(WeightFile(path), REFERENCE), PROMPT[:3])
    runner, interrupted = [], threading.Event()

    def interrupt_the_first_wait():
        while not (runner and runner[0].workspaces[0].weights._stopping.is_set()):
            time.sleep(0.01)
        time.sleep(0.05)
        if not interrupted.is_set():
            interrupted.set()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.02)

    before_each_fill(monkeypatch, interrupt_the_first_wait)
    runner.append(new_runner())
    with pytest.raises(KeyboardInterrupt):
        first_logits(runner[0])
    assert relative_error(first_logits(runner[0]), expected) < 1e-3


def test_the_hosts_cache_leaves_room_for_the_experts_to_come(new_runner, monkeypatch):
    before_each_fill(monkeypatch, lambda: 1 / 0)
    runner, asked = new_runner(), []
    monkeypatch.setattr("ringlet.engine.engine.ModelRunner", lambda *given, **options: runner)
    monkeypatch.setattr(host_cache, "_spare_bytes", lambda *given: runner.plan.stages[0].weight_bytes + 4000)
    within = host_cache.HostCacheConfig.within
    monkeypatch.setattr(
        host_cache.HostCacheConfig, "within", lambda *x, **y: asked.append(x[-1]) or within(*x, **y)
    )
    new_engine(runner.plan.file, REFERENCE, context=128)
    assert asked == [1000]


def test_a_loader_is_freed_without_a_collection(path):
    loader = WeightLoader(
        new_plan(file := WeightFile(path), REFERENCE).stages[0], REFERENCE.new_store(), file
    )
    alive = weakref.ref(loader)
    del loader
    assert not alive()
