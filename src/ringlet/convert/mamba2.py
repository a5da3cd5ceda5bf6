"""Converts the Mamba-2 mixer."""

import math
from typing import Any, NamedTuple

from ringlet.convert.recipe import Decoder, Source, linear
from ringlet.errors import ModelError


class Mamba2(NamedTuple):
    heads: int
    dim: int
    groups: int
    state_dim: int
    taps: int
    conv_bias: bool
    projection_bias: bool

    def hyperparameters(self) -> dict[str, Any]:
        return {
            "ssm.conv_kernel": self.taps,
            "ssm.state_size": self.state_dim,
            "ssm.group_count": self.groups,
            "ssm.time_step_rank": self.heads,
            "ssm.inner_size": self.heads * self.dim,
        }

    def sources(self, model: Decoder, module: str) -> dict[str, Source]:
        if self.heads % self.groups:
            raise ModelError(
                f"{self.heads} Mamba heads cannot share {self.groups} groups; check config.json."
            )
        limits = model.config.array("time_step_limit", [])  # Infinity may be spelled as an object.
        if any(isinstance(limit, int | float) and 0 < limit < math.inf for limit in limits):
            raise ModelError("GGUF cannot hold a time_step_limit; use a model without one.")
        inner, by_head, biased = self.heads * self.dim, (self.heads, 1), self.projection_bias
        channels = inner + 2 * self.groups * self.state_dim
        sources = {
            **linear("ssm_in", "in_proj", inner + channels + self.heads, model.width, biased),
            "ssm_conv1d.weight": Source("conv1d.weight", (channels, self.taps), keep_f32=True),
            **({"ssm_conv1d.bias": Source("conv1d.bias", (channels,))} if self.conv_bias else {}),
            "ssm_dt.bias": Source("dt_bias", (self.heads,)),
            "ssm_a": Source("A_log", by_head, lambda log: -log.float().exp(), keep_f32=True),
            "ssm_d": Source("D", by_head, keep_f32=True),
            "ssm_norm.weight": Source(
                "norm.weight", (self.groups, inner // self.groups), keep_f32=True, stored_shape=(inner,)
            ),
            **linear("ssm_out", "out_proj", model.width, inner, biased),
        }
        return {name: source.under(f"{module}.") for name, source in sources.items()}
