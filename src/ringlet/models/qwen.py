"""Qwen2, Qwen2.5, Qwen3 and the first Bonsai models: Llama's layers, with RoPE between halves of a head."""

from ringlet.models.llama import Llama


class Qwen2(Llama):
    """Qwen2. The biases of q, k and v are read with their projections."""

    adjacent_pairs = False


class Qwen3(Qwen2):
    qk_norm = True
