"""The indexer of sparse attention, which chooses the keys that each query sees."""

from dataclasses import dataclass

from ringlet.graph.ops.attention import Rope
from ringlet.graph.ops.base import BatchShape, Op, Type, Work
from ringlet.graph.ops.norm import RMSNormWeight
from ringlet.graph.ops.state import PAGE, StateSpec


@dataclass(frozen=True, eq=False)
class Indexer(Op):
    """Takes queries `[heads, dim]` and one key. It lists the best `count` whole blocks of `block` tokens.

    A block's key is the mean of its tokens' keys, after `norm` and then `rope` at its first position. Its
    score is the sum over the heads of `relu(query · key)`, and the earlier block wins a tie. The output has
    the KV cache's slot of each token of those blocks, then of the unfinished block, in order, and then -1.
    """

    cache: str
    heads: int
    block: int
    count: int
    norm: RMSNormWeight
    rope: Rope

    @property
    def width(self) -> int:
        return (self.count + 1) * self.block - 1

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        self.expect(inputs, Type(self.heads * self.rope.dim), Type(self.rope.dim))
        return (Type(self.width),)

    def state(self) -> StateSpec:
        """A page holds its tokens' keys, so that a rejected draft needs no undoing, and its blocks' keys."""
        shapes = (PAGE, self.rope.dim), (PAGE // self.block, self.rope.dim)
        return StateSpec(self.cache, shapes, paged=True)

    def work(self, batch: BatchShape) -> Work:
        lengths = [((past + new) // self.block, new) for past, new in zip(*batch, strict=True)]
        scored = [(blocks * self.rope.dim, new) for blocks, new in lengths if blocks > self.count]
        return Work(
            sum(4 * size for size, _ in scored), sum(2 * self.heads * size * new for size, new in scored)
        )
