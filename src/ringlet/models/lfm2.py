"""LFM2 and LFM2.5: gated short convolutions, with Qwen3's attention in some layers."""

from ringlet.graph.ops.ssm import CausalConv1d
from ringlet.graph.trace import Rows, apply, multiply, norm, split
from ringlet.models.layers.linear import project
from ringlet.models.layers.moe import SIGMOID, DeepSeekMoeDecoder
from ringlet.models.layers.tensors import Tensors
from ringlet.models.qwen import Qwen3


class Lfm2(Qwen3):
    def attention(self, index: int, w: Tensors, x: Rows) -> Rows:
        if "shortconv.conv" in w:
            return self.short_conv(w, x)
        return self.self_attention(w, x, self.rope, window=self.read_window())

    def short_conv(self, w: Tensors, x: Rows) -> Rows:
        width = self.width
        b, c, x = split(project(x, w.projection("shortconv.in_proj", 3 * width, width)), width, width, width)
        taps = w.floats("shortconv.conv.weight", width, self.size("shortconv.l_cache")).T.copy()
        convolved = apply(CausalConv1d(f"{w.prefix}conv", taps, silu=False), multiply(b, x))
        return project(multiply(c, convolved), w.projection("shortconv.out_proj", width, width))

    def final_norm(self, x: Rows) -> Rows:
        return norm(x, self.tensors.gain("token_embd_norm", self.width))


class Lfm2Moe(DeepSeekMoeDecoder, Lfm2):
    default_gating, default_renormalize = SIGMOID, True
