"""The GPU's side of `bench --profile`, on timelines made by hand."""

import pytest

from ringlet import RingletError
from ringlet.backends.common import limits
from ringlet.backends.reference.backend import REFERENCE
from ringlet.bench import profile, timeline
from ringlet.bench.speed import Bench, Case, place
from ringlet.bench.timeline import Event, charge
from ringlet.check.harness.watch import watching
from ringlet.engine.worker.model_runner import ModelRunner
from tests.support.engines import absent_gpu, config_of, configured
from tests.support.model_files import Synthetic

NAMES = ["norm", "gemv", "blas", "blas", "rescale"]
STEP = [
    (0, 4, "norm"),
    (1, 10, "gemv"),  # starts early, and waits until 4
    (12, 13, "library kernel"),
    (13, 16, "library kernel"),
    (16, 17, "library epilogue"),
    (17, 18, "rescale"),
    (18, 19, "gather"),
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return Synthetic("qwen35-tiny", "Q2_0", 256).write(tmp_path_factory.mktemp("profile"))


def events(steps):
    return [Event(20 * i + start, 20 * i + stop, name) for i in range(steps) for start, stop, name in STEP]


def test_overlapping_kernels_are_charged_once_and_a_partial_first_step_not_at_all():
    launches, others, idle = charge(events(3)[2:][::-1], NAMES, 2)
    assert (launches, others, idle) == ([4, 6, 0, 5, 1], 1, 3)


def test_a_lost_kernel_is_an_error():
    for recorded in [], [event for event in events(3) if event.start != 41]:
        with pytest.raises(RingletError, match="profiler missed"):
            charge(recorded, NAMES, 2)


@pytest.mark.parametrize("case", [Case(0, 1, batch=3), Case(64, 0)], ids=lambda case: case.name)
def test_every_launch_of_a_real_step_finds_its_op(path, case, monkeypatch):
    """Each launch is withheld, and goes down as a kernel of one second."""
    pytest.importorskip("triton")
    device, names = configured(absent_gpu("sm_90"), blas_min_batch=32), []

    def record(device, work):
        names.clear()
        work()
        return [Event(i, i + 1, name.replace("blas", "library")) for i, name in enumerate(names)]

    placement = place(path, [case], device, config_of(device))
    bench = Bench(ModelRunner(placement.plan, placement.budget()))
    vars(device)["info"] = device.info._replace(has_timeline=True)
    monkeypatch.setattr(timeline, "record", record)
    for limit in "copy_bandwidth", "matrix_rate":
        monkeypatch.setattr(limits, limit, lambda device: 1e9)
    with watching(lambda launch, run: names.append(launch.name)):
        (result,) = profile.profile(bench, case, 2)
    assert all(line.seconds == line.count for line in result.lines)
    assert sum(line.count for line in result.lines) == len(names) / 3
    assert ("blas" in names) == bool(case.prompt)
    attention = [line for line in result.lines if line.op == "Attention"]
    assert len(attention) > 1 and sum(line.floor_seconds > 0 for line in attention) == 1


def test_a_depth_is_filled_once(path, monkeypatch):
    cases, prompts = [Case(0, 1, 64), Case(0, 2, 60), Case(0, 1, 64, batch=2)], []
    placement, forward = place(path, cases, REFERENCE, config_of(REFERENCE)), ModelRunner.forward
    bench = Bench(ModelRunner(placement.plan, placement.budget()))
    monkeypatch.setattr(ModelRunner, "forward", lambda *args: prompts.extend(args[2]) or forward(*args))
    for case in cases:
        bench.fill(case)
    assert [chunk.write_slot for chunk in prompts] == [0, 0, 1]
