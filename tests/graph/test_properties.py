"""What holds for any graph: fusion changes no value, and the memory plan overwrites none that is live."""

from dataclasses import replace
from itertools import chain, permutations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ringlet.backends.reference.backend import REFERENCE
from ringlet.check.harness.case import FP16, relative_error
from ringlet.check.harness.inputs import random_gain, random_matrix, random_rotation, rows
from ringlet.check.harness.step_case import StepCase
from ringlet.check.trial import attempt
from ringlet.graph.fusion import RULES, fuse
from ringlet.graph.memory import plan_memory
from ringlet.graph.ops.elementwise import Elementwise
from ringlet.graph.ops.epilogue import Epilogue
from ringlet.graph.ops.view import Columns
from ringlet.graph.trace import apply, linear, norm, sigmoid_gate, swiglu, trace
from tests.support.engines import absent_gpu

WIDTH = 128
ROTATIONS = [None, random_rotation(WIDTH, 64), random_rotation(WIDTH, 128, regroup=(2, 4))]


def projection(type_name, rotation):
    return lambda a, b, seed: linear(a, random_matrix(type_name, WIDTH, WIDTH, rotation, seed))


def rotating(rotation):
    return lambda a, b, seed: apply(Elementwise(epilogue=Epilogue(rotation)), a)


def normalizing(width):
    return lambda a, b, seed: norm(a, random_gain(width, seed))


WORDS = {
    "add": lambda a, b, seed: a + b,
    "add + norm": lambda a, b, seed: norm(a + b, random_gain(WIDTH, seed)),
    "swiglu": lambda a, b, seed: swiglu(a, b),
    "sigmoid gate": lambda a, b, seed: sigmoid_gate(a, b),
    "gated heads": lambda a, b, seed: swiglu(a, norm(b, random_gain(32, seed))),
    **{f"norm {width}": normalizing(width) for width in (32, 64, WIDTH)},
    **{f"rotate {i}": rotating(rotation) for i, rotation in enumerate(ROTATIONS) if rotation},
    **{f"{name} {i}": projection(name, r) for name in ("Q4_0", "F16") for i, r in enumerate(ROTATIONS)},
}

# Each word takes two earlier values, counted back from the newest.
programs = st.lists(
    st.tuples(st.sampled_from(list(WORDS)), st.integers(0, 3), st.integers(0, 3)), min_size=2, max_size=12
)
some_rules = st.lists(st.sampled_from(list(RULES)), unique=True)


def function_of(program):
    """Its result is the sum of the last value and those that no word took first."""

    def function(*inputs):
        values, read = list(inputs), set()
        for seed, (word, *distances) in enumerate(program):
            a, b = (values[-1 - distance % len(values)] for distance in distances)
            values.append(WORDS[word](a, b, seed))
            read.add(a)
        return sum((value for value in values[len(inputs) : -1] if value not in read), values[-1])

    return function


@settings(max_examples=150)
@given(programs, st.one_of(st.just(list(RULES)), some_rules))
def test_fused_equals_unfused(program, rules):
    case = StepCase(function_of(program), [WIDTH] * 2, rows(3))
    case.settings = {"no_fuse": RULES.keys() - set(rules)}
    assert relative_error(case.run(REFERENCE), case.expected) < 1e-4


@settings(max_examples=8)
@given(programs)
def test_fused_kernels_equal_the_unfused_reference(kernel_backend, program):
    case = StepCase(function_of(program), [WIDTH] * 2, rows(2), tolerance=FP16 * len(program))
    assert attempt(replace(case, int8_tolerance=0.02 * len(program)), kernel_backend).passed


@pytest.mark.parametrize("target", [None, "sm_90"])
@settings(max_examples=150)
@given(programs, st.one_of(st.just(list(RULES)), some_rules), st.sampled_from([1, 3, 200]))
def test_no_live_value_is_overwritten(target, program, rules, count):
    """Each element of the arena is marked with the value that wrote it last."""
    if target:
        pytest.importorskip("triton")
    graph = fuse(trace(function_of(program), WIDTH, WIDTH), rules)
    plan = plan_memory(graph, count, (absent_gpu(target) if target else REFERENCE).needs)
    arena, marks = torch.full((plan.size,), -1), {}

    def view(value):
        start, height, width, stride = plan.places[value]
        return arena.as_strided((height, width), (stride, 1), start)

    def write(value):
        marks[value] = len(marks)
        view(value).fill_(marks[value])

    for value in graph.inputs:
        write(value)
    for node in graph.schedule():
        assert all((view(value) == marks[value]).all() for value in node.inputs)
        for value in node.outputs:
            if isinstance(node.op, Columns):
                marks[value] = marks[node.inputs[0]]
            else:
                write(value)
    assert all((view(value) == marks[value]).all() for value in graph.outputs)


@settings(max_examples=150)
@given(programs, some_rules)
def test_with_one_row_the_nodes_of_an_independent_run_touch_nothing_that_another_writes(program, rules):
    graph = fuse(trace(function_of(program), WIDTH, WIDTH), rules)
    places = plan_memory(graph, 1, REFERENCE.needs).places
    assert [*chain(*graph.independent_runs())] == [node for node in graph.schedule() if not node.is_view]
    for writer, other in (pair for run in graph.independent_runs() for pair in permutations(run, 2)):
        assert not any(
            places[a].overlaps(places[b]) for a in writer.outputs for b in other.inputs + other.outputs
        )
