"""The elementwise ops, with their epilogues."""

from ringlet.backends.base import Launch
from ringlet.backends.webgpu.core import lowers
from ringlet.backends.webgpu.core.buffer import Vectors
from ringlet.backends.webgpu.core.context import BufferList, Context
from ringlet.backends.webgpu.epilogue import THREADS, bind_epilogues
from ringlet.backends.webgpu.norm import bind_group_norm
from ringlet.graph.ops.elementwise import BinaryOp, Elementwise
from ringlet.graph.ops.view import Concat

EXPRESSIONS = {
    BinaryOp.COPY: "right",
    BinaryOp.ADD: "left + right",
    BinaryOp.SWIGLU: "silu(left) * right",
    BinaryOp.SIGMOID_GATE: "sigmoid(left) * right",
    BinaryOp.GEGLU: "tanh_gelu(left) * right",
    BinaryOp.MULTIPLY: "left * right",
    BinaryOp.SOFT_CAP: "left * safe_tanh(right / left)",
    BinaryOp.CLAMPED_SWIGLU: (
        "silu(1.702 * min(left, vec4f(7))) / 1.702 * (clamp(right, vec4f(-7), vec4f(7)) + 1.0)"
    ),
    BinaryOp.REGLU: "max(left, vec4f()) * right",
    BinaryOp.BIAS_GELU: "tanh_gelu(left + right)",
    BinaryOp.MAXIMUM: "max(left, right)",
    BinaryOp.MINIMUM: "min(left, right)",
}


@lowers(Elementwise)
def lower(op: Elementwise, context: Context, inputs: BufferList, outputs: BufferList) -> list[Launch]:
    (*first, last), gain, regroup, launches = inputs, op.head_norm, op.epilogue.regroup, []
    context.require(not regroup or last.width // regroup[1] % 4 == 0, "heads that 4 does not divide")
    if gain and (gain.width < 4 or 4 * THREADS % gain.width):  # Such heads are not teams of threads.
        (normed,) = context.store.scratch(last.shape)
        launches.append(bind_group_norm(context, gain.weight, gain.eps, last, normed))
        last, gain = normed, None
    grid, arguments = bind_epilogues(
        context, [op.epilogue], outputs, span=gain.width if gain else 1,
        GAIN=gain.weight if gain else None, FIXED=op.fixed.values if op.fixed else None,
    )  # fmt: skip
    arguments |= ({"a": Vectors(*first)} if first else {}) | ({"EPS": float(gain.eps)} if gain else {})
    options = {"FN": EXPRESSIONS[op.fn], "HEAD": gain.width if gain else 0, "REGROUP": regroup}
    return [*launches, context.launch("elementwise", grid, b=Vectors(last), **options, **arguments)]


@lowers(Concat)
def lower_concat(op: Concat, context: Context, inputs: BufferList, outputs: BufferList) -> list[Launch]:
    launches, start = [], 0
    for x in inputs:
        launches += lower(Elementwise(), context, [x], [outputs[0].columns(start, x.width)])
        start += x.width
    return launches
