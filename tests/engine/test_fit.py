"""What is put where, what is refused, and what the user is told."""

import re

import psutil
import pytest

from benchmarks import synth_gguf
from ringlet import DeviceError, InputError
from ringlet.backends.reference.backend import REFERENCE
from ringlet.config import EngineConfig
from ringlet.engine import SamplingParams
from ringlet.engine.planning.budget import RESERVE, Usage
from ringlet.engine.planning.placement import SPLIT_CONTEXT
from ringlet.engine.worker.workspace import Workspace
from ringlet.weights import WeightFile
from tests.support.engines import absent_gpu, new_engine, new_placement, set_free_memory

pytest.importorskip("triton")

GPU = absent_gpu("sm_90", name="GPU")
DEPTH, MB = 8, 1 << 20


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """39 MB of weights."""
    path = tmp_path_factory.mktemp("fit") / "model.gguf"
    synth_gguf.write(path, synth_gguf.Shape("llama", DEPTH, 256, 5120, 4, 2, 64, 8192), "Q8_0", 0, 0)
    return WeightFile(path)


@pytest.fixture
def free(monkeypatch):
    """Megabytes beyond the reserve, by the device's name."""
    sizes = {"CPU": 1 << 20, "GPU": 1 << 20}
    set_free_memory(monkeypatch, lambda device: RESERVE + int(sizes[device.info.name] * MB))
    return sizes


def spare(placement):
    """Bytes that the last stage leaves."""
    budget, stage = placement.budget(), placement.plan.stages[-1]
    return stage.free_bytes - sum(Usage.of(stage, budget.pages, budget.slots, budget.prefill_tokens))


def announcement(placement, capsys):
    placement.announce(placement.budget())
    return capsys.readouterr().err.splitlines()


@pytest.mark.parametrize("device", [REFERENCE, GPU], ids=lambda device: device.info.name)
def test_the_default_context_is_the_largest_that_fits(file, free, device, capsys):
    assert new_placement(file, device).budget().context == 262144
    free[device.info.name] = 100
    placement = new_placement(file, device)
    (stage,), context = placement.plan.stages, placement.budget().context
    assert stage.backend == device and 0 <= spare(placement) < stage.page_bytes
    (said,) = announcement(placement, capsys)
    pattern = (
        rf"Context {context} of 262144\. {device.info.name}: 0.04 weights \+ 0.05 caches \+ 0.55 working, "
    )
    assert re.fullmatch(pattern + r"of 0.64 GB free\.", said)


@pytest.mark.parametrize("context", [None, 512, 20000])
@pytest.mark.parametrize("megabytes", [33, 45])
def test_the_gpu_takes_the_head_and_as_many_layers_as_fit(file, free, megabytes, context, capsys):
    free["GPU"] = megabytes
    placement = new_placement(file, GPU, context=context)
    (cpu, gpu), count = placement.plan.stages, placement.plan.gpu_layers
    assert (cpu.name, cpu.layers, cpu.head) == ("CPU", range(DEPTH - count), None)
    assert (gpu.backend, gpu.layers, gpu.head) == (GPU, range(DEPTH - count, DEPTH), placement.plan.head)
    assert spare(placement) >= 0 and placement.budget().context >= (context or SPLIT_CONTEXT)
    assert announcement(placement, capsys)[0] == (
        f"For lack of memory, {count} of 8 layers run on the GPU, and the rest on the CPU."
    )
    with pytest.raises(DeviceError, match="but the GPU has"):
        new_placement(file, GPU, context=context or SPLIT_CONTEXT, gpu_layers=count + 1).budget()


def test_the_embedding_leaves_before_any_layer_does(file, free, capsys):
    free["GPU"] -= (spare(new_placement(file, GPU, context=512)) + 1) / MB
    while len(new_placement(file, GPU, context=512).plan.stages) == 1:  # the step's size gives way first
        free["GPU"] -= 2
    said = announcement(new_placement(file, GPU, context=512), capsys)[0]
    assert said.endswith("8 of 8 layers run on the GPU, and the embedding on the CPU.")


def test_a_gpu_with_no_room_leaves_all_to_the_cpu(file, free, capsys):
    free["GPU"] = 1
    assert new_placement(file, GPU).plan.hardware == "CPU"
    assert "For lack of memory, 0 of 8 layers" in announcement(new_placement(file, GPU), capsys)[0]


@pytest.mark.parametrize(("asked", "counts"), [(0, [8]), (3, [5, 3]), (8, [8]), (99, [8])])
def test_a_split_by_hand(file, free, asked, counts):
    plan = new_placement(file, GPU, gpu_layers=asked).plan
    assert ([len(stage.layers) for stage in plan.stages], plan.gpu_layers) == (counts, min(asked, DEPTH))


def test_gpu_layers_without_a_gpu_or_without_sense(file, free, capsys):
    assert "-ngl has no effect" in announcement(new_placement(file, REFERENCE, gpu_layers=3), capsys)[0]
    for count in (-1, 1.5, "all"):
        with pytest.raises(InputError, match="gpu_layers cannot be"):
            EngineConfig.parse(gpu_layers=count)


@pytest.mark.parametrize(
    ("cpu", "gpu", "options", "remedy", "option"),
    [
        (
            100,
            0,
            {"context": 10**6},
            r"context of (\d+) tokens or less \(-c\), or quantize .*-ctk",
            "context",
        ),
        (100, 40, {"gpu_layers": 99}, r"GPU has 0.58 GB free; .*\(-ngl (\d+)\)", "gpu_layers"),
        (40, 40, {"gpu_layers": 1}, r"CPU has 0.58 GB free; .*\(-ngl (\d+)\)", "gpu_layers"),
        (40, 40, {"context": 10**6}, "leave out -c()", "context"),
    ],
)
def test_a_refusal_names_a_remedy_that_works(file, free, cpu, gpu, options, remedy, option):
    free.update(CPU=cpu, GPU=gpu)
    with pytest.raises(DeviceError, match=remedy) as refusal:
        new_placement(file, GPU, **options).budget()
    value = re.search(remedy, str(refusal.value))[1]
    assert spare(new_placement(file, GPU, **{option: int(value) if value else None})) >= 0


def test_what_fits_nowhere_is_refused_before_loading(file, free, monkeypatch):
    free.update(CPU=20, GPU=20)
    monkeypatch.delattr(Workspace, "__init__")
    with pytest.raises(DeviceError, match=r"weights of \d layers in 8 take 0.0\d GB.* a smaller file\.$"):
        new_engine(file, GPU)


def test_a_cpu_commits_its_cache_only_as_it_is_used(file, free):
    """The context's keys and values take 2.1 GB."""
    before = psutil.Process().memory_info()
    engine = new_engine(file, REFERENCE)
    engine.submit([1] * 70, SamplingParams(), max_tokens=2)
    while engine.busy:
        engine.step()
    after = psutil.Process().memory_info()
    assert after.vms - before.vms > 2000 * MB
    assert after.rss - before.rss < 250 * MB
