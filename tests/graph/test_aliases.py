import pytest

from ringlet.check.harness.inputs import random_gain
from ringlet.graph.fusion import fuse
from ringlet.graph.ir import Node, Value
from ringlet.graph.memory import Place, check_aliases, plan_memory
from ringlet.graph.ops.base import Type
from ringlet.graph.ops.norm import RMSNorm
from ringlet.graph.trace import norm, trace
from tests.support.engines import absent_gpu

A, B, FREE, SPARE = (Place(start, 4, 64, 64) for start in (0, 256, 512, 768))


def check(normed, total):
    values = [Value(Type(64)) for _ in range(4)]
    node = Node(RMSNorm(random_gain(64)), tuple(values[:2]), tuple(values[2:]))
    check_aliases(node, dict(zip(values, (A, B, normed, total), strict=True)), {(1, 0), (1, 1)})


@pytest.mark.parametrize("total", [A, B, SPARE])
def test_the_sum_may_be_exactly_an_input(total):
    check(FREE, total)


@pytest.mark.parametrize(
    ("normed", "total", "message"),
    [
        (A, SPARE, "Output 0 of RMSNorm would overwrite its input 0"),  # exact, but not declared safe
        (SPARE, B._replace(start=257), "Output 1 of RMSNorm would overwrite its input 1"),
        (SPARE, B._replace(start=511), "Output 1 of RMSNorm would overwrite its input 1"),  # by one element
        (SPARE, B._replace(stride=128), "Output 1 of RMSNorm would overwrite its input 1"),
        (FREE, FREE._replace(start=767), "Two outputs of RMSNorm overlap"),
    ],
)
def test_any_other_overlap_is_refused(normed, total, message):
    with pytest.raises(ValueError, match=message):
        check(normed, total)


@pytest.mark.parametrize(("rows", "in_place"), [(1, False), (512, True)])
def test_a_row_that_several_programs_read_is_never_overwritten(rows, in_place):
    pytest.importorskip("triton")
    graph = fuse(trace(lambda a, b: norm(a + b, random_gain(4096)), 4096, 4096))
    (node,), places = graph.schedule(), plan_memory(graph, rows, absent_gpu("sm_90").needs).places
    assert (places[node.outputs[1]] in [places[value] for value in node.inputs]) == in_place
