"""Experts in host memory, with the rest of their layers on the GPU or in the interpreter."""

import mmap

import pytest
import torch

from benchmarks import synth_gguf
from ringlet import DeviceError, InputError
from ringlet.backends.base import Bucket, ScheduledSeq
from ringlet.backends.common.host_call import HostCall
from ringlet.backends.common.kernel_backend import link_around_host_calls
from ringlet.backends.common.mailbox import ABANDONED
from ringlet.backends.reference.backend import REFERENCE
from ringlet.backends.triton.offload.pinning import spans_of
from ringlet.bench.peer import Peer
from ringlet.cli.llama_variables import translate
from ringlet.config import EngineConfig
from ringlet.engine.planning.budget import RESERVE, Usage
from ringlet.engine.planning.host_experts import asked_layers, override_notes
from ringlet.engine.planning.plan import Plan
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
    set_free_memory,
)
from tests.support.model_files import FLOAT_TOLERANCE, PROMPT, Converted, relative_error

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


def test_a_prompt_streams_each_layers_experts_and_the_gpu_holds_no_other_copy(kernel_backend, tmp_path):
    synth_gguf.write(
        tmp_path / "model.gguf",
        synth_gguf.Shape("qwen35moe", 2, 64, 64, 1, 1, 64, 260, 1, 2, 32, experts=4, used=2),
        "F16",
        0,
        0,
    )
    file = WeightFile(tmp_path / "model.gguf")
    engine = new_engine(file, giving(kernel_backend, 2), context=64, max_num_seqs=1)
    expected = logits_of(new_engine(file, REFERENCE, context=64), PROMPT[:17])
    assert relative_error(expected, logits_of(engine, PROMPT[:17])) < FLOAT_TOLERANCE
    names = [launch.name for _, launch in engine.runner.backbones(Bucket(0, 32))[-1].launches]
    stage = engine.runner.plan.stages[-1]
    assert names.count("fetch") == sum(map(len, stage.streamed)) > 0 and "send_rows" not in names


def test_an_abandoned_wait_fails_its_step_and_not_the_next(kernel_backend, tmp_path, monkeypatch):
    runner = new_engine(written(tmp_path, 1), giving(kernel_backend, 1), context=64, max_num_seqs=1).runner

    def step():
        return read_logits(runner, runner.forward([ScheduledSeq([7], 0, [0], 0, 0)], []), [0])

    before, relay = step(), runner.backbones(Bucket(1, 0))[-1].run
    with monkeypatch.context() as patch, pytest.raises(DeviceError, match="gave up waiting"):
        patch.setattr(relay._answers, "run", lambda: relay._flags.put(ABANDONED, 1))
        step()
    assert torch.equal(step(), before)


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
    """With the CPU's kernels on both sides. The order of sums differs, which an f16 cache would magnify."""
    cpu_backend = configured(cpu_backend, cache_type_k="f32", cache_type_v="f32")
    plan = new_plan(file, giving(cpu_backend, 4), ahead=[(cpu_backend, 0)])
    whole = new_engine(file, cpu_backend, context=128)
    runner = ModelRunner(plan, whole.runner.budget)
    logits = read_logits(runner, runner.forward([], [ScheduledSeq(PROMPT[:40], 0, [0], 0, 0)]), range(40))
    assert len(plan.stages[0].offloads) == 4 and relative_error(logits_of(whole, PROMPT[:40]), logits) < 1e-5


def test_with_no_flag_the_gpu_keeps_every_layer_and_the_experts_that_fit(tmp_path, monkeypatch, capsys):
    shape = synth_gguf.Shape("qwen35moe", 8, 256, 1024, 4, 1, 64, 260, 1, 8, 32, experts=16, used=2)
    synth_gguf.write(tmp_path / "model.gguf", shape, "Q8_0", 0, 0)
    file, gpu = WeightFile(tmp_path / "model.gguf"), configured(GPU, max_num_seqs=1)
    whole = new_placement(file, gpu, context=64).plan.stages[0]

    def given(share):
        free = RESERVE + int(share * (sum(Usage.of(whole, 1, 1, 128)) - RESERVE))
        set_free_memory(monkeypatch, lambda device: free if device.info.is_accelerator else 1 << 40)
        placement = new_placement(file, gpu, context=64)
        placement.announce(placement.budget())
        assert placement.plan.gpu_layers == 8
        return len(placement.plan.stages[0].offloads), bool(placement.plan.stages[-1].streamed)

    (none, _), (some, streams), (more, _), tight = map(given, (1.1, 0.95, 0.7, 0.25))
    assert none == 0 < some < more < 8 and streams and not tight[1]
    notes = capsys.readouterr().err
    assert f"For lack of memory, the experts of {some} of" in notes and "no room for copies" in notes


def test_dense_layers_count_as_in_llama_cpp(tmp_path):
    file = WeightFile(Converted("glm4moe").write(tmp_path))
    assert "blk.0.ffn_up_exps.weight" not in file.shapes
    assert [len(new_placement(file, giving(GPU, n), context=64).plan.stages[0].offloads) for n in (1, 2)] == [
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("patterns", "layers", "remark"),
    [
        ("exps=CPU", {0, 1, 2, 3}, ""),
        (r"blk\.[0-1]{1,2}\.ffn_.*_exps=CUDA0, .ffn_.*_exps.=CPU", {2, 3}, ""),
        (r"blk\.3\.ffn_(up|down)_exps=CPU", {3}, "move together"),
        (r"blk\.1\.=CPU", {1}, "only routed experts"),
    ],
)
def test_the_first_matching_pattern_places_a_layers_experts(file, patterns, layers, remark):
    config = EngineConfig.parse(override_tensor=patterns)
    assert asked_layers(file, config) == layers
    assert [remark in note for note in override_notes(file, config)] == [True] * bool(remark)


@pytest.mark.parametrize("patterns", ["exps", "(exps=CPU", "exps=CPU,attn"])
def test_a_bad_pattern_is_refused_with_an_example(patterns):
    with pytest.raises(InputError, match="exps=CPU"):
        EngineConfig.parse(override_tensor=patterns)


def test_the_peer_is_given_the_same_experts(file, monkeypatch):
    monkeypatch.setattr(Peer, "program", lambda *_: "")
    monkeypatch.setattr(Peer, "run", lambda *_: "")
    config = EngineConfig.parse(override_tensor=r"[13]\.ffn_up_exps=CPU")
    options = Peer(file.path.parent, GPU, config).options(file.path, Plan(file, GPU, config))
    assert options[options.index("--override-tensor") + 1] == r"blk\.(1|3)\.ffn_.*_exps=CPU"


def test_no_page_is_pinned_twice():
    memory, page = torch.empty(4 * mmap.PAGESIZE, dtype=torch.uint8), mmap.PAGESIZE
    spans = spans_of([memory[3 * page :], memory[64:100], memory[:10], memory[page:page]])
    assert [(span.start - memory.data_ptr(), len(span)) for span in spans] == [(0, 100), (3 * page, page)]


def test_explain_shows_the_offloads(file):
    lines = explain(file, giving(GPU, 3), config_of(giving(GPU, 3), context=64), tokens=1)
    assert "3 x experts, offloaded to the CPU send_rows" in " ".join(" ".join(lines).split())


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
    line, _ = translate(["-ncmoe", "7", "--cpu-moe", "-ot", "exps=CPU"], {}, {})
    assert line.arguments == ["--n-cpu-moe=7", "--n-cpu-moe=9999", "--override-tensor=exps=CPU"]
    assert not line.ignored
