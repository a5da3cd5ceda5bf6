"""Converts gpt-oss. Its experts interleave gate and up rows, and are transposed unless stored as MXFP4."""

from torch import Tensor

from ringlet.convert.moe import MoeDecoder
from ringlet.convert.recipe import Recipe, Source, full_attention_period, size
from ringlet.errors import ModelError
from ringlet.gguf import Metadata
from ringlet.quant import TYPES


class GptOss(MoeDecoder):
    ffn_key = "intermediate_size"
    yarn_truncates = False

    def feed_forward(self) -> dict[str, Source]:
        return {
            "ffn_gate_inp.weight": Source("mlp.router.weight", (self.experts, self.width), keep_f32=True),
            "ffn_gate_inp.bias": Source("mlp.router.bias", (self.experts,)),
            **self._experts("gate", "gate_up_proj", self.ffn, self.width, first=0, step=2),
            **self._experts("up", "gate_up_proj", self.ffn, self.width, first=1, step=2),
            **self._experts("down", "down_proj", self.width, self.ffn),
        }

    def _experts(
        self, name: str, origin: str, rows: int, width: int, first: int = 0, step: int = 1
    ) -> dict[str, Source]:
        def own(tensor: Tensor) -> Tensor:
            return tensor[:, first::step]

        origin, shape = f"mlp.experts.{origin}", (self.experts, rows, width)
        every, transposed = (self.experts, step * rows), (self.experts, width, step * rows)
        row_bytes = TYPES["MXFP4"].nbytes(width)
        packed = Source(f"{origin}_blocks", shape, own, stored_shape=(*every, row_bytes), packed_as="MXFP4")
        weight = Source(origin, shape, lambda w: own(w.mT), stored_shape=transposed, alternative=packed)
        return {
            f"ffn_{name}_exps.weight": weight,
            f"ffn_{name}_exps.bias": Source(
                f"{origin}_bias", shape[:2], own, keep_f32=True, stored_shape=every
            ),
        }


def recipe(config: Metadata) -> Recipe:
    model = GptOss(config)
    limit, alpha = config.number("swiglu_limit", 7), config.number("swiglu_alpha", 1.702)
    if (limit, alpha, full_attention_period(model, 2)) != (7, 1.702, 2):
        raise ModelError(
            "GGUF's gpt-oss has swiglu_limit 7, swiglu_alpha 1.702 and a window in every other layer; "
            "use a model that agrees."
        )
    layer = {
        "attn_norm.weight": Source("input_layernorm.weight", (model.width,)),
        "post_attention_norm.weight": Source("post_attention_layernorm.weight", (model.width,)),
        "attn_sinks.weight": Source("self_attn.sinks", (model.heads,)),
        **model.attention(),
        **model.feed_forward(),
    }
    window = {"attention.sliding_window": size(config, "sliding_window")}
    hyperparameters = model.hyperparameters() | model.rope_scaling() | window
    return Recipe("gpt-oss", hyperparameters, model.sources([layer] * model.layers))
