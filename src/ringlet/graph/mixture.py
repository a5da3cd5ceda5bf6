"""The words in which a mixture of experts is written."""

from collections.abc import Sequence

from ringlet.graph.ir import Columns
from ringlet.graph.trace import Rows, operand
from ringlet.ops.experts import Bank, FanIn, FanOut, Route, Router
from ringlet.ops.sink import Form


def _operand(x: Rows, bank: Bank) -> Rows:
    return operand(x, bank.matrix, Form.for_experts(bank.matrix))


class Choice:
    """The experts that a router's logits choose for each token."""

    def __init__(self, router: Router, logits: Rows) -> None:
        self.router, self.routes = router, logits.through(Route(router), width=router.width)

    def fan_out(self, x: Rows, *banks: Bank) -> list[Rows]:
        """A value for each part of each bank. In it a token's experts lie side by side."""
        parts: list[Rows] = []
        for bank in banks:
            op, width = FanOut(self.router, bank), self.router.slots * bank.height
            whole = _operand(x, bank).through(op, self.routes, width=bank.parts * width)
            parts += [x.tape.record(Columns(start), width, whole) for start in range(0, whole.width, width)]
        return parts

    def fan_in(self, x: Rows, bank: Bank, shared: Sequence[Rows] = ()) -> Rows:
        """`shared` is a gate and an expert's answer, and adds `sigmoid(gate) * answer`."""
        op = FanIn(self.router, bank)
        return _operand(x, bank).through(op, self.routes, *shared, width=bank.height)
