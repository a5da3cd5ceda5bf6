"""A feed-forward layer of many experts, of which each token takes a few; and the models that have one."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from ringlet.graph.mixture import Choice
from ringlet.graph.projection import project
from ringlet.graph.trace import Rows, swiglu
from ringlet.models.decoder import Decoder
from ringlet.models.llama import Llama
from ringlet.models.qwen import Qwen3
from ringlet.models.qwen35 import Qwen35
from ringlet.models.tensors import Tensors
from ringlet.ops.experts import SIDE_MULTIPLE, Bank, Router
from ringlet.weights import WeightFile


class Mixture(Decoder):
    """Put before a dense architecture among a class's bases, it replaces that one's feed-forward layers."""

    def __init__(self, file: WeightFile, context: int | None = None) -> None:
        super().__init__(file, context)
        self.experts, self.slots = self.size("expert_count"), self.size("expert_used_count")
        own_key = "expert_feed_forward_length"
        self.expert_width = self.size(own_key) if own_key in self.keys else self.ffn_width
        self.require(self.slots <= self.experts, f"{self.slots} experts in use, of {self.experts}")
        self.require(
            self.width % SIDE_MULTIPLE == self.expert_width % SIDE_MULTIPLE == 0,
            f"experts of {self.expert_width} by {self.width}, not multiples of {SIDE_MULTIPLE}",
        )

    def feed_forward(self, w: Tensors, x: Rows, gating: Callable[[Rows, Rows], Rows] = swiglu) -> Rows:
        choice = self.choose(w, x)
        gate, up = choice.fan_out(x, *self.gate_and_up_banks(w))
        down = w.bank("ffn_down_exps", self.experts, self.width, self.expert_width)
        return choice.fan_in(gating(gate, up), down, self.shared_expert(w, x))

    def choose(self, w: Tensors, x: Rows) -> Choice:
        router = w.projection("ffn_gate_inp", self.experts, self.width)
        bias = torch.zeros(self.experts, dtype=torch.float32, device="cpu")
        logits = project(x, replace(router, bias=None))  # the choice adds it, with no launch of its own
        return Choice(Router(bias if router.bias is None else router.bias, self.slots), logits)

    def gate_and_up_banks(self, w: Tensors) -> list[Bank]:
        shape = self.experts, self.expert_width, self.width
        if "ffn_gate_up_exps" in w:
            return [w.bank("ffn_gate_up_exps", *shape, parts=2)]
        return w.bank("ffn_gate_exps", *shape).joined(w.bank("ffn_up_exps", *shape))

    def shared_expert(self, w: Tensors, x: Rows) -> Sequence[Rows]:
        """The gate and the answer of an expert that every token takes, if there is one."""
        return ()


class Mixtral(Mixture, Llama):
    pass


class Qwen3Moe(Mixture, Qwen3):
    pass


class Qwen35Moe(Mixture, Qwen35):
    def shared_expert(self, w: Tensors, x: Rows) -> Sequence[Rows]:
        inner = self.size("expert_shared_feed_forward_length")
        gate, up = (
            project(x, w.projection(f"ffn_{name}_shexp", inner, self.width)) for name in ("gate", "up")
        )
        answer = project(swiglu(gate, up), w.projection("ffn_down_shexp", self.width, inner))
        return project(x, w.row("ffn_gate_inp_shexp", self.width)), answer


def llama_or_mixtral(file: WeightFile, context: int | None = None) -> Decoder:
    """GGUF has one name for both."""
    return (Mixtral if file.metadata.integer("llama.expert_count", 0) else Llama)(file, context)
