"""Lowers `Concat` for any back end whose elementwise kernel can write strided rows."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from ringlet.backends.base import Launch
from ringlet.backends.common.lowering import Lowering
from ringlet.backends.common.store import AnyContext
from ringlet.graph.ops.elementwise import Elementwise
from ringlet.graph.ops.view import Concat
from ringlet.quant.arrays import Array


def concat_by(copy: Lowering) -> Lowering:
    def lower(
        op: Concat, context: AnyContext, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> list[Launch]:
        bounds = pairwise(accumulate((x.shape[1] for x in inputs), initial=0))
        parts = zip(inputs, (outputs[0][:, start:stop] for start, stop in bounds), strict=True)
        return [launch for x, part in parts for launch in copy(Elementwise(), context, [x], [part])]

    return lower
