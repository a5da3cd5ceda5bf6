"""What holds for every launch of a model's step."""

from dataclasses import replace

import pytest
import torch

from benchmarks import synth_gguf
from ringlet.check.cases import CASES
from ringlet.check.harness.inputs import chunk
from ringlet.check.harness.watch import watching
from ringlet.engine.planning.budget import Budget
from ringlet.engine.worker.model_runner import ModelRunner
from ringlet.weights import WeightFile
from tests.support.engines import new_plan

pytest.importorskip("triton")


def compile_key(argument):
    """At least as fine as Triton's own: what it keeps of a type, an address or a number."""
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    return tuple(map(compile_key, argument)) if isinstance(argument, tuple) else repr(argument)


def test_lengths_and_positions_are_not_compile_keys(tmp_path, kernel_backend):
    """Steps are rounded up to buckets. Within one they launch the very same things, whatever they hold."""
    synth_gguf.write(path := tmp_path / "model.gguf", synth_gguf.SHAPES["qwen35-tiny"], "Q2_0", 256, seed=0)
    plan = new_plan(WeightFile(path), kernel_backend.with_device(place=torch.device("cpu")))

    def keys(decodes, prefills):
        seen = []
        with watching(
            lambda launch, run: seen.append((launch.name, compile_key(launch.args), launch.options))
        ):
            ModelRunner(plan, Budget(640, 200, 20, 256)).forward(decodes, prefills)
        return seen

    assert (
        keys([], [chunk(0, 33)]) == keys([], [chunk(1, 64, 500)]) == keys([], [chunk(2, 16, 1), chunk(3, 31)])
    )
    assert keys([chunk(0)], []) == keys([chunk(7, 1, 639)], []) != []
    assert keys([chunk(i) for i in range(3)], []) == keys([chunk(i, 1, 16 * i) for i in range(4)], [])


@pytest.mark.parametrize("name", ["delta, between slots", "add + norm, 18"])
def test_a_kernel_that_works_in_place_gives_the_same_on_its_first_call(name, kernel_backend):
    assert torch.equal(CASES[name].run(kernel_backend), CASES[name].run(kernel_backend))


@pytest.mark.parametrize("name", ["delta", "attention, llama"])
def test_padding_leaves_other_slots_and_pages_alone(name, kernel_backend):
    """Three sequences decode in a step for four. Padding's entry in the table points at slot and page 0."""
    case = replace(CASES[name], steps=[([chunk(3), chunk(1), chunk(2)], [])])
    ((graph, bindings),) = case.bind(kernel_backend)
    for value in graph.inputs:
        bindings.values[value][:3] = 1  # the fourth row keeps its NaN
    for _, launch in kernel_backend.lower(graph, bindings):
        launch()
    assert bindings.values[graph.outputs[0]][:3].isfinite().all()
    ((name, state),) = graph.states().items()
    ours = [seq.pages[0] if state.paged else seq.write_slot for _, seq in bindings.batch.seqs]
    for cache in bindings.caches[name]:
        assert (~cache.isnan()).flatten(1).any(1).nonzero().flatten().tolist() == sorted(ours)
