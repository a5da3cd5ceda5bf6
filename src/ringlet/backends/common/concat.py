"""Lowers `Concat` for any back end whose elementwise kernel can write strided rows."""

from collections.abc import Callable

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context, TensorList
from ringlet.graph.ops.elementwise import Elementwise
from ringlet.graph.ops.view import Concat


def concat_by(
    copy: Callable[[Elementwise, Context, TensorList, TensorList], list[Launch]],
) -> Callable[[Concat, Context, TensorList, TensorList], list[Launch]]:
    def lower(op: Concat, context: Context, inputs: TensorList, outputs: TensorList) -> list[Launch]:
        parts = zip(inputs, outputs[0].split_with_sizes([x.shape[1] for x in inputs], 1), strict=True)
        return [launch for x, part in parts for launch in copy(Elementwise(), context, [x], [part])]

    return lower
