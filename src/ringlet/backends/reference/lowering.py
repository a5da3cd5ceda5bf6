"""Registers a function of tensors as the reference for an op."""

from collections.abc import Callable
from typing import TypeVar

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context, TensorList
from ringlet.backends.common.lowering import Lowerings
from ringlet.graph.ops.base import Op

lowers = Lowerings("ringlet.backends.reference")
F = TypeVar("F", bound=Callable[..., TensorList])


def computes(op: type[Op]) -> Callable[[F], F]:
    """Decorate `compute(op, context, *inputs) -> outputs`, which sees only the live rows, all dense."""

    def register(compute: F) -> F:
        @lowers(op)
        def lower(op: Op, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
            def launch() -> None:
                live = context.batch.live_rows
                results = compute(op, context, *(x[:live] for x in inputs))
                for out, result in zip(outputs, results, strict=True):
                    out[:live] = result

            return [launch]

        return compute

    return register
