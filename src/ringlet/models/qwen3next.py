"""Qwen3-Next: Qwen3.5's mixture of experts, with the Gated DeltaNet's rows ordered by key head."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from ringlet.models.layers.linear import Projection
from ringlet.models.layers.tensors import Tensors
from ringlet.models.moe import Qwen35Moe


class Qwen3Next(Qwen35Moe):
    grouped_heads = True

    def qkv_and_gate(self, w: Tensors) -> list[Projection]:
        if "ssm_in" not in w:  # Only early files have it.
            return super().qkv_and_gate(w)
        d, values = self.delta_dim, self.value_heads // self.key_heads * self.delta_dim
        whole, (q, k, v, z) = self.by_key_head(w, "ssm_in", [d, d, values, values])
        return [whole.take([*q, *k, *v]), whole.take(z)]

    def beta_and_alpha(self, w: Tensors) -> list[Projection]:
        whole, parts = self.by_key_head(w, "ssm_ba", [self.value_heads // self.key_heads] * 2)
        return list(map(whole.take, parts))

    def by_key_head(
        self, w: Tensors, name: str, sizes: Sequence[int]
    ) -> tuple[Projection, list[list[range]]]:
        """Read a matrix that has parts of these sizes for each key head in turn. List each part's rows."""
        whole = w.projection(name, self.key_heads * sum(sizes), self.width)
        heads, bounds = range(0, whole.matrix.rows, sum(sizes)), pairwise(accumulate(sizes, initial=0))
        return whole, [[range(head + start, head + stop) for head in heads] for start, stop in bounds]
