"""Nemotron-H, Nano 2 and Nemotron 3. Each layer has one branch: Mamba-2, attention, or a feed-forward one."""

from ringlet.graph.trace import Rows, norm, squared_relu
from ringlet.models.layers.decoder import Decoder
from ringlet.models.layers.linear import project
from ringlet.models.layers.mamba2 import mamba2
from ringlet.models.layers.moe import SIGMOID, MoeDecoder
from ringlet.models.layers.tensors import Tensors
from ringlet.weights.experts import SIDE_MULTIPLE


class NemotronH(Decoder):
    def layer(self, index: int, w: Tensors, x: Rows) -> Rows:
        h = norm(x, w.gain("attn_norm", self.width))
        if "ssm_in" in w:
            return x + mamba2(self, w, h)
        if "attn_output" in w:
            return x + self.self_attention(w, h, rope=None)
        return x + self.feed_forward_of(index, w, h)

    def feed_forward_of(self, index: int, w: Tensors, x: Rows) -> Rows:
        return self.mlp(w, x, self.size_in_layer(index, "feed_forward_length"))

    def mlp(self, w: Tensors, x: Rows, inner: int, suffix: str = "") -> Rows:
        up = project(x, w.projection(f"ffn_up{suffix}", inner, self.width))
        return project(squared_relu(up), w.projection(f"ffn_down{suffix}", self.width, inner))


class NemotronHMoe(MoeDecoder, NemotronH):
    """The routed experts may work at a narrower, latent width."""

    default_gating, default_renormalize = SIGMOID, False
    has_mtp_layer = True

    def feed_forward_of(self, index: int, w: Tensors, x: Rows) -> Rows:
        shared = self.mlp(w, x, self.size("expert_shared_feed_forward_length"), "_shexp")
        routing, latent = self.route(w, x), self.keys.integer("moe_latent_size", 0)
        if latent:
            self.require(latent % SIDE_MULTIPLE == 0, f"{latent} for moe_latent_size")
            x = project(x, w.projection("ffn_latent_down", latent, self.width))
        (up,) = routing.gate_up(x, w.experts("ffn_up_exps", self.experts, self.expert_width, x.width))
        down = w.experts("ffn_down_exps", self.experts, x.width, self.expert_width)
        if not latent:
            return routing.down(squared_relu(up), down, [shared])
        mixed = routing.down(squared_relu(up), down)
        return project(mixed, w.projection("ffn_latent_up", self.width, latent)) + shared

    def mtp_layer(self, w: Tensors, x: Rows) -> Rows:
        x = self.layer(self.depth, w, x)
        return x + self.feed_forward_of(self.depth, w, norm(x, w.gain("post_attention_norm", self.width)))
