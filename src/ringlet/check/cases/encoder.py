"""Cases for the ops of encoders: LayerNorm, GELU, learned positions, and attention that is not causal."""

from collections.abc import Iterator
from functools import partial

from ringlet.check.harness.case import FP16, Case
from ringlet.check.harness.inputs import Step, chunk, parameter, random_matrix, rows
from ringlet.check.harness.step_case import StepCase
from ringlet.graph.ops.attention import Attention
from ringlet.graph.ops.gelu import Gelu
from ringlet.graph.ops.layer_norm import LayerNorm
from ringlet.graph.ops.matmul import Embed
from ringlet.graph.trace import Rows, apply

# Whole sequences. The first crosses a page, and the second step is as short as one that verifies drafts.
WHOLE: list[Step] = [
    ([], [chunk(0, 70)._replace(second_segment=9), chunk(1, 1), chunk(2, 5)._replace(second_segment=4)]),
    ([], [chunk(1, 11), chunk(0, 3)]),
]


def layer_norm(inputs: int, count: int) -> StepCase:
    """The rows' mean is far from zero."""
    op = LayerNorm(1 + 0.3 * parameter(1100), parameter(1100, seed=1), 1e-5)
    return StepCase(partial(apply, op), [1100] * inputs, rows(count), make_input=lambda index, x: x + 3)


def attention(window: int | None) -> StepCase:
    op = Attention("kv", 2, 2, 32, window=window, causal=False)
    return StepCase(partial(apply, op), [64] * 3, WHOLE, tolerance=FP16)


def with_positions(x: Rows) -> Rows:
    x += x.tracer.apply(Embed(random_matrix("F32", 70, 96), by="positions"))
    return x + x.tracer.apply(Embed(random_matrix("F32", 2, 96, seed=1), by="segments"))


def cases() -> Iterator[tuple[str, Case]]:
    yield "layer norm", layer_norm(1, 1)
    yield "add + layer norm", layer_norm(2, 18)
    yield "gelu", StepCase(partial(apply, Gelu()), [1100], rows(2), make_input=lambda index, x: 3 * x)
    yield "positions and segments", StepCase(with_positions, [96], [([], [WHOLE[0][1][2], chunk(0, 9)])])
    yield "attention, not causal", attention(None)
    yield "attention, not causal, window", attention(7)
