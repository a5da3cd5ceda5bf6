"""Presents a PEFT adapter under GGUF's names, with its rows in the order of the converted model's."""

import re
from pathlib import Path

import numpy as np
from torch import Tensor

from ringlet.convert.llama import permute_for_rope
from ringlet.convert.peft import PeftFolder
from ringlet.convert.qwen35 import DeltaNet
from ringlet.weights import BaseAdapter, WeightFile
from ringlet.weights.rotation import EMBEDDING, OUTPUT

_LAYER = re.compile(r"model\.layers\.(?P<index>[0-9]+)\.(?P<module>.+)")
_OUTSIDE_LAYERS = {"model.embed_tokens": EMBEDDING, "lm_head": OUTPUT}
_IN_A_LAYER = {
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "qkv")},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
    **dict.fromkeys(("mlp.gate", "mlp.router", "block_sparse_moe.gate"), "ffn_gate_inp"),
    "self_attn.o_proj": "attn_output",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.out_proj": "ssm_out",
}


class PeftAdapter(BaseAdapter):
    def __init__(self, path: Path, scale: float = 1.0) -> None:
        super().__init__(path, scale)
        self._folder = PeftFolder(path)
        self._modules = {self._gguf_name(module): module for module in self._folder.modules}
        self.targets = set(self._modules)

    def check_suits(self, model: WeightFile) -> None:
        super().check_suits(model)
        self._architecture = model.architecture
        self._keys = model.metadata.under(f"{model.architecture}.")

    def _shapes(self, target: str) -> list[tuple[int, ...]]:
        a, b = (self._folder.modules[self._modules[target]][factor].shape for factor in "AB")
        return [a[::-1] if target == EMBEDDING else a, b]

    def _read(self, target: str) -> tuple[np.ndarray, np.ndarray]:
        a, b = self._reordered(self._modules[target], *self._folder.factors(self._modules[target]))
        return (a.T if target == EMBEDDING else a).numpy(), b.numpy()

    def _reordered(self, module: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Follow the recipes: what reorders a matrix's rows reorders B's, and its columns A's."""
        keys, name = self._keys, module.rpartition(".")[2]
        if self._architecture == "llama" and name in ("q_proj", "k_proj"):
            implied = keys.integer("embedding_length") // int(np.max(keys["attention.head_count"]))
            return a, permute_for_rope(b, keys.integer("attention.key_length", implied))
        if ".linear_attn." not in module:
            return a, b
        sizes = "group_count", "time_step_rank", "state_size", "conv_kernel"
        delta = DeltaNet(*(keys.integer(f"ssm.{size}") for size in sizes))
        if name == "out_proj":
            return delta.tile(a.T).T, b
        return a, delta.tile_v(b) if name == "in_proj_qkv" else delta.tile(b)

    def _gguf_name(self, module: str) -> str:
        if (found := _LAYER.fullmatch(module)) and found["module"] in _IN_A_LAYER:
            return f"blk.{found['index']}.{_IN_A_LAYER[found['module']]}.weight"
        if module not in _OUTSIDE_LAYERS:
            raise self.refusal(f"changes {module!r}, which is no dense matrix of a model that Ringlet runs")
        return _OUTSIDE_LAYERS[module]
