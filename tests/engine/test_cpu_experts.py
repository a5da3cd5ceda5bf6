"""`--n-cpu-moe`: experts on the CPU, with the rest of their layers on the GPU or in the interpreter."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks import synth_gguf
from ringlet.cli.llama_flags import resolve
from ringlet.device import CPU, Device, absent_gpu
from ringlet.engine import Engine
from ringlet.engine.budget import Usage
from ringlet.engine.placement import Placement
from ringlet.engine.plan import Plan
from ringlet.engine.runner import Runner
from ringlet.explain import explain
from ringlet.graph import segment
from ringlet.graph.errand import Errand
from ringlet.ops.batch import Chunk
from ringlet.ops.experts import FanIn
from ringlet.settings import Settings
from ringlet.targets import TARGETS
from ringlet.weights import WeightFile
from tests.support.model_files import FLOAT_TOLERANCE, PROMPT, relative_error

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

GPU = replace(absent_gpu(TARGETS["sm_90"]), name="GPU")
EXPERT_BYTES = 3 * 8 * 64 * 64 * 2  # in a layer


def written(folder, layers):
    shape = synth_gguf.Shape("qwen35moe", layers, 64, 64, 1, 1, 64, 260, 1, 2, 32, experts=8, used=2)
    synth_gguf.write(folder / "model.gguf", shape, "F16", 64, 0)
    return WeightFile(folder / "model.gguf")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return written(tmp_path_factory.mktemp("experts"), 4)


def giving(device, count):
    return replace(device, settings=Settings(n_cpu_moe=count, threads=2))


def test_cutting_experts_out_changes_no_value(file):
    plan = Plan(file, giving(CPU, 3), ahead=[(CPU, 1)])
    assert len(plan.stages[0].errands) == 2
    whole, logits = Engine(file, CPU, context=128), torch.empty(5, 260)
    runner = Runner(plan, whole.runner.budget)
    runner.logits(runner.forward([], [Chunk(PROMPT[:5], 0, [0], 0, 0)]), range(5), logits)
    assert relative_error(whole.logits(PROMPT[:5]), logits) < 1e-5


def test_each_steps_rows_cross_to_the_cpu_and_back(kernel_device, tmp_path):
    """Three sequences, then four, in one bucket."""
    file, logits = written(tmp_path, 1), torch.empty(4, 260, device=kernel_device.place)
    runner = Engine(file, giving(kernel_device, 1), context=64, sequences=4).runner
    assert runner.plan.stages[0].errands
    runner.forward([Chunk([PROMPT[i]], 0, [i], i, i) for i in range(3)], [])
    runner.logits(runner.forward([Chunk([7], int(i < 3), [i], i, i) for i in range(4)], []), range(4), logits)
    reference = Engine(file, CPU, context=64)
    expected = [reference.logits(ids)[-1] for ids in [*([token, 7] for token in PROMPT[:3]), [7]]]
    assert relative_error(torch.stack(expected), logits.cpu()) < FLOAT_TOLERANCE


@pytest.mark.parametrize(
    ("count", "gpu_layers", "moved"), [(1, None, 1), (99, None, 4), (3, 2, 1), (2, 2, 0)]
)
def test_the_weights_move_and_the_caches_stay(file, count, gpu_layers, moved, capsys):
    placement = Placement(file, giving(GPU, count), gpu_layers=gpu_layers, context=64)
    (cpu, gpu), depth = placement.plan.stages, gpu_layers or 4
    cpu_before, gpu_before = Plan(file, GPU, ahead=[(cpu.device, 4 - depth)]).stages
    assert gpu_before.weight_bytes - gpu.weight_bytes == moved * EXPERT_BYTES
    assert cpu.weight_bytes - cpu_before.weight_bytes == moved * EXPERT_BYTES
    assert (Usage.of(cpu, 1, 1, 128).activations > Usage.of(cpu_before, 1, 1, 128).activations) == (moved > 0)
    assert (gpu.page_bytes, gpu.slot_bytes) == (gpu_before.page_bytes, gpu_before.slot_bytes)
    assert sum(isinstance(op, FanIn) for op in gpu.ops) == depth - moved
    placement.announce(placement.budget())
    assert (f"experts of {moved} of the GPU's" if moved else "has no effect") in capsys.readouterr().err


def test_errands_that_share_their_memory_keep_their_own_results(file, cpu_device):
    """With the CPU's kernels on both sides."""
    plan = Plan(file, giving(cpu_device, 4), ahead=[(cpu_device, 0)])
    whole, logits = Engine(file, cpu_device, context=128), torch.empty(40, 260)
    runner = Runner(plan, whole.runner.budget)
    runner.logits(runner.forward([], [Chunk(PROMPT[:40], 0, [0], 0, 0)]), range(40), logits)
    assert len(plan.stages[0].errands) == 4 and relative_error(whole.logits(PROMPT[:40]), logits) < 1e-5


def test_explain_shows_the_errands(file):
    lines = explain(file, giving(GPU, 3), tokens=1, context=64, gpu_layers=None)
    assert "3 x experts, by way of the host CPU" in " ".join(" ".join(lines).split())


def test_no_errand_is_recorded(monkeypatch):
    order, recorded = [], []

    def record(launches, device):
        recorded.append(launches)
        return SimpleNamespace(replay=lambda: order.extend(launches))

    monkeypatch.setattr(segment, "_record", record)
    monkeypatch.setattr(Device, "is_gpu", True)
    monkeypatch.setattr(Errand, "__call__", lambda errand: order.append(errand))
    launches = ["a", "b", Errand(None, None, (), ()), "c"]
    segment.Segment(launches, GPU).run()
    assert (order, recorded) == (launches, [["a", "b"], ["c"]])


def test_llama_servers_flags_are_heeded():
    assert resolve(["-ncmoe", "7", "--cpu-moe"]) == (["--n-cpu-moe=7", "--n-cpu-moe=9999"], [])
