"""The Mamba-2 mixer."""

from ringlet.graph.ops.norm import GroupRMSNorm, RMSNormWeight
from ringlet.graph.ops.ssm import CausalConv1d, SelectiveScan
from ringlet.graph.trace import Rows, apply, norm, split
from ringlet.models.layers.decoder import Decoder
from ringlet.models.layers.linear import project
from ringlet.models.layers.tensors import Tensors


def mamba2(model: Decoder, w: Tensors, x: Rows) -> Rows:
    keys = "inner_size", "time_step_rank", "group_count", "state_size", "conv_kernel"
    inner, heads, groups, state_dim, count = (model.size(f"ssm.{key}") for key in keys)
    whole = inner % heads == heads % groups == 0
    model.require(whole, f"{heads} Mamba heads in {groups} groups over {inner} columns")
    channels = inner + 2 * groups * state_dim
    projected = project(x, w.projection("ssm_in", inner + channels + heads, model.width))
    z, mixed, steps = split(projected, inner, channels, heads)

    taps = w.floats("ssm_conv1d.weight", channels, count).T.copy()
    bias = w.floats("ssm_conv1d.bias", channels) if w.has("ssm_conv1d.bias") else None
    mixed = apply(CausalConv1d(f"{w.prefix}conv", taps, bias=bias), mixed)
    rate, skip = (w.floats(name, heads, 1).ravel() for name in ("ssm_a", "ssm_d"))
    sizes = heads, groups, inner // heads, state_dim
    scan = SelectiveScan(f"{w.prefix}ssm", *sizes, rate, w.floats("ssm_dt.bias", heads), skip)
    y, gain = apply(scan, mixed, steps, z), w.floats("ssm_norm.weight", groups, inner // groups)
    y = apply(GroupRMSNorm(gain, w.eps), y) if groups > 1 else norm(y, RMSNormWeight(gain[0], w.eps))
    return project(y, w.projection("ssm_out", model.width, inner))
