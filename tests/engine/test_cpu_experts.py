"""`--n-cpu-moe`: experts on the CPU, with the rest of their layers on the GPU or in the interpreter."""

import pytest
import torch

from benchmarks import synth_gguf
from ringlet.backends.base import ScheduledSeq
from ringlet.backends.common.host_call import HostCall
from ringlet.backends.common.kernel_backend import link_around_host_calls
from ringlet.backends.reference.backend import REFERENCE
from ringlet.cli.llama_variables import translate
from ringlet.engine.planning.budget import Usage
from ringlet.engine.worker.model_runner import ModelRunner
from ringlet.explain import explain
from ringlet.graph.ops.moe import MoeDown
from ringlet.weights import WeightFile
from tests.support.engines import (
    absent_gpu,
    config_of,
    configured,
    logits_of,
    new_engine,
    new_placement,
    new_plan,
    read_logits,
)
from tests.support.model_files import FLOAT_TOLERANCE, PROMPT, relative_error

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

GPU = absent_gpu("sm_90", name="GPU")
EXPERT_BYTES = 3 * 8 * 64 * 64 * 2  # in a layer


def written(folder, layers):
    shape = synth_gguf.Shape("qwen35moe", layers, 64, 64, 1, 1, 64, 260, 1, 2, 32, experts=8, used=2)
    synth_gguf.write(folder / "model.gguf", shape, "F16", 64, 0)
    return WeightFile(folder / "model.gguf")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return written(tmp_path_factory.mktemp("experts"), 4)


def giving(device, count):
    return configured(device, n_cpu_moe=count, threads=2)


def test_cutting_experts_out_changes_no_value(file):
    plan = new_plan(file, giving(REFERENCE, 3), ahead=[(REFERENCE, 1)])
    assert len(plan.stages[0].offloads) == 2
    whole = new_engine(file, REFERENCE, context=128)
    runner = ModelRunner(plan, whole.runner.budget)
    logits = read_logits(runner, runner.forward([], [ScheduledSeq(PROMPT[:5], 0, [0], 0, 0)]), range(5))
    assert relative_error(logits_of(whole, PROMPT[:5]), logits) < 1e-5


def test_each_steps_rows_cross_to_the_cpu_and_back(kernel_backend, tmp_path):
    """Three sequences, then four, in one bucket."""
    file = written(tmp_path, 1)
    runner = new_engine(file, giving(kernel_backend, 1), context=64, max_num_seqs=4).runner
    assert runner.plan.stages[0].offloads
    runner.forward([ScheduledSeq([PROMPT[i]], 0, [i], i, i) for i in range(3)], [])
    logits = read_logits(
        runner, runner.forward([ScheduledSeq([7], int(i < 3), [i], i, i) for i in range(4)], []), range(4)
    )
    reference = new_engine(file, REFERENCE, context=64)
    expected = [logits_of(reference, ids)[-1] for ids in [*([token, 7] for token in PROMPT[:3]), [7]]]
    assert relative_error(torch.stack(expected), logits.cpu()) < FLOAT_TOLERANCE


@pytest.mark.parametrize(
    ("count", "gpu_layers", "moved"), [(1, None, 1), (99, None, 4), (3, 2, 1), (2, 2, 0)]
)
def test_the_weights_move_and_the_caches_stay(file, count, gpu_layers, moved, capsys):
    placement = new_placement(file, giving(GPU, count), gpu_layers=gpu_layers, context=64)
    (cpu, gpu), depth = placement.plan.stages, gpu_layers or 4
    cpu_before, gpu_before = new_plan(file, GPU, ahead=[(cpu.backend, 4 - depth)]).stages
    assert gpu_before.weight_bytes - gpu.weight_bytes == moved * EXPERT_BYTES
    assert cpu.weight_bytes - cpu_before.weight_bytes == moved * EXPERT_BYTES
    assert (Usage.of(cpu, 1, 1, 128).activations > Usage.of(cpu_before, 1, 1, 128).activations) == (moved > 0)
    assert (gpu.page_bytes, gpu.slot_bytes) == (gpu_before.page_bytes, gpu_before.slot_bytes)
    assert sum(isinstance(op, MoeDown) for op in gpu.ops) == depth - moved
    placement.announce(placement.budget())
    assert (f"experts of {moved} of the GPU's" if moved else "has no effect") in capsys.readouterr().err


def test_offloads_that_share_their_memory_keep_their_own_results(file, cpu_backend):
    """With the CPU's kernels on both sides."""
    plan = new_plan(file, giving(cpu_backend, 4), ahead=[(cpu_backend, 0)])
    whole = new_engine(file, cpu_backend, context=128)
    runner = ModelRunner(plan, whole.runner.budget)
    logits = read_logits(runner, runner.forward([], [ScheduledSeq(PROMPT[:40], 0, [0], 0, 0)]), range(40))
    assert len(plan.stages[0].offloads) == 4 and relative_error(logits_of(whole, PROMPT[:40]), logits) < 1e-5


def test_explain_shows_the_offloads(file):
    lines = explain(file, giving(GPU, 3), config_of(giving(GPU, 3), context=64), tokens=1)
    assert "3 x experts, offloaded to the CPU CPU" in " ".join(" ".join(lines).split())


def test_no_host_call_is_captured(monkeypatch):
    order, captured = [], []

    def capture(launches):
        captured.append(launches)
        return lambda: order.extend(launches)

    monkeypatch.setattr(HostCall, "__call__", lambda call: order.append(call))
    launches = ["a", "b", HostCall(None, None, (), ()), "c"]
    link_around_host_calls(launches, capture)()
    assert (order, captured) == (launches, [["a", "b"], ["c"]])


def test_llama_servers_flags_are_heeded():
    line, _ = translate(["-ncmoe", "7", "--cpu-moe"], {}, {})
    assert (line.arguments, line.ignored) == (["--n-cpu-moe=7", "--n-cpu-moe=9999"], [])
