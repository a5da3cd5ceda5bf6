"""Tracing refuses what no kernel could run."""

from functools import partial

import pytest

from ringlet.check.harness.inputs import random_gain, random_matrix
from ringlet.graph.ops.attention import Attention
from ringlet.graph.ops.base import RowKind, Type
from ringlet.graph.ops.matmul import Matmul
from ringlet.graph.ops.ssm import Shift
from ringlet.graph.trace import apply, linear, norm, trace


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b: a + b, r"Elementwise takes .*\[tokens, 64\], not .*\[tokens, 128\]"),
        (lambda a, b: linear(b, random_matrix("Q4_0", 8, 64)), r"Matmul takes packed operand .* 64\], not"),
        (lambda a, b: apply(Matmul(random_matrix("Q4_0", 8, 64)), a), "takes packed operand .*, not dense"),
        (lambda a, b: norm(a, random_gain(48)), "heads of 48 cannot take"),
        (lambda a, b: apply(Attention("kv", 2, 1, 64), a, a, a), "Attention takes"),
    ],
)
def test_a_mistyped_op_is_refused_while_tracing(function, message):
    with pytest.raises(TypeError, match=message):
        trace(function, 64, 128)


def test_rows_of_different_kinds_do_not_mix():
    with pytest.raises(TypeError, match=r"not .*\[outputs, 64\]"):
        trace(lambda a, b: a + b, 64, Type(64, rows=RowKind.OUTPUTS))


def test_ops_share_a_state_by_name_only_if_they_agree_on_it():
    def shifts(a, b, *, same):
        return apply(Shift("last", 64), a), apply(Shift("last", b.width), a + a if same else b)

    assert list(trace(partial(shifts, same=True), 64, 64).states()) == ["last"]
    with pytest.raises(TypeError, match="disagree about the state 'last'"):
        trace(partial(shifts, same=False), 64, 128).states()
