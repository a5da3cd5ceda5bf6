"""What every public function promises: registration, tracing, replay, empty inputs and worded errors."""

import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ringlet
from ringlet import ops
from ringlet.check.harness.inputs import delta_inputs, lower_triangular, normal, random_signs
from ringlet.nn import QuantLinear
from tests.support.library import error, needs_gpu


class Call(NamedTuple):
    function: Callable
    inputs: list  # their first axis is free
    has_gradient: bool = True


def make_call(name, place, rows=3):
    x, y = (normal(rows, 2, 64, seed=seed).to(place) for seed in (0, 1))
    signs, gain = random_signs(64).to(place), normal(64).to(place)
    match name:
        case "fwht":
            return Call(lambda x: [ops.fwht(x, signs=signs)], [x])
        case "swiglu_fwht":
            return Call(lambda x, y: [ops.swiglu_fwht(x, y, block=32, signs=signs)], [x, y])
        case "add_rms_norm":
            return Call(lambda x, y: ops.add_rms_norm(x, y, gain), [x, y])
        case "matmul":
            layer = QuantLinear(ringlet.quantize(normal(8, 64).to(place), "q4_0", rotate=32), gain[:8])
            return Call(lambda x: [layer(x)], [x])
        case "attention":
            return Call(lambda q, k: [ops.attention(q, k, k, causal=True)], [x[:, None], y[:, None]], False)
        case "solve_tri":
            return Call(lambda a, b: [ops.solve_tri(a, b)], [lower_triangular(rows, 2).to(place), y], False)
        case "gated_delta_rule":
            options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
            inputs = [x.to(place) for x in delta_inputs(rows, 2, 1, 1, 16, 16)]
            return Call(lambda *inputs: ops.gated_delta_rule(*inputs, **options), inputs, False)


every_function = pytest.mark.parametrize("name", ops.__all__)


class Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "ringlet":
            self.call = op, args
        return op(*args, **kwargs or {})


@pytest.fixture
def best_place(request):
    """A GPU's kernels, or else the CPU's references: tracing does not look inside either."""
    return request.getfixturevalue("kernel_place") if torch.cuda.is_available() else torch.device("cpu")


@every_function
def test_opcheck(name, best_place):
    call = make_call(name, best_place)
    with Recorder() as recorder:
        call.function(*(x.requires_grad_(call.has_gradient) for x in call.inputs))
    torch.library.opcheck(*recorder.call)


@every_function
def test_one_compiled_graph_serves_every_length_and_its_backward(name, best_place):
    torch.compiler.reset()
    function, _, has_gradient = make_call(name, best_place)
    # A CPU's inductor needs a C++ compiler.
    backend = "inductor" if best_place.type == "cuda" else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for rows, stance in (3, "default"), (5, "fail_on_recompile"):
        inputs = [x.requires_grad_() for x in make_call(name, best_place, rows).inputs]
        with torch.compiler.set_stance(stance):
            results = compiled(*inputs), function(*inputs)
        assert all(error(ours, theirs) < 1e-6 for ours, theirs in zip(*results, strict=True))
        losses = [(outputs[0] * outputs[0].detach().roll(1)).sum() for outputs in results]
        if has_gradient:
            assert error(*(torch.autograd.grad(loss, inputs)[0] for loss in losses)) < 1e-5
            continue
        for loss in losses:
            with pytest.raises(NotImplementedError, match=f"{name} has no gradient"):
                loss.backward()


def test_outputs_are_written_under_compile():
    def in_place(x, residual):
        ops.add_rms_norm(x, residual, torch.ones(64), out=x, sum_out=residual)
        ops.fwht(x, out=x)

    ours, theirs = ([normal(3, 64, seed=seed) for seed in (0, 1)] for _ in range(2))
    torch.compile(in_place, fullgraph=True, backend="aot_eager")(*ours), in_place(*theirs)
    assert error(torch.stack(ours), torch.stack(theirs)) < 1e-6


@needs_gpu
@every_function
def test_a_cuda_graph_replays_on_new_values(name, kernel_place):
    call, graph = make_call(name, kernel_place), torch.cuda.CUDAGraph()
    with torch.no_grad():
        wanted = call.function(*call.inputs)
        held = [x / 2 for x in call.inputs]
        with torch.cuda.graph(graph):
            results = call.function(*held)
        torch._foreach_copy_(held, call.inputs)
    graph.replay()
    assert all(map(torch.equal, results, wanted))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_function
def test_tensors_on_the_second_gpu(name):
    first, second = (make_call(name, torch.device("cuda", index)) for index in (0, 1))
    assert error(second.function(*second.inputs)[0], first.function(*first.inputs)[0]) < 1e-3


@every_function
def test_no_rows(name, place):
    full, empty = make_call(name, place, 1), make_call(name, place, 0)
    for some, none in zip(full.function(*full.inputs), empty.function(*empty.inputs), strict=True):
        assert none.shape == (0, *some.shape[1:]) and none.dtype == some.dtype


X, (Q, K, V, G, BETA) = torch.ones(2, 64), delta_inputs(1, 4, 2, 4, 16, 16)
MISTAKES = [
    ("x", lambda: ops.fwht(X.double())),
    ("x", lambda: ops.fwht([1.0, 2.0])),
    ("x", lambda: ops.fwht(X[0, 0])),
    ("block", lambda: ops.fwht(X[:, :48])),
    ("block", lambda: ops.fwht(X, block=128)),
    ("block", lambda: ops.fwht(X, block=2.0)),
    ("signs", lambda: ops.fwht(X, signs=X[0, :32])),
    ("signs", lambda: ops.fwht(X, signs=X[0].to("meta"))),
    ("signs", lambda: ops.fwht(X, signs=X[0].clone().requires_grad_())),
    ("out", lambda: ops.fwht(X, out=X.half())),
    ("out", lambda: ops.fwht(X.clone().requires_grad_(), out=X.clone())),
    ("up", lambda: ops.swiglu_fwht(X, X[:1])),
    ("residual", lambda: ops.add_rms_norm(X, X.half(), X[0])),
    ("weight", lambda: ops.add_rms_norm(X, X, X)),
    ("eps", lambda: ops.add_rms_norm(X, X, X[0], eps=-1)),
    ("a", lambda: ops.solve_tri(X, X)),
    ("b", lambda: ops.solve_tri(X[:, :2], X.T)),
    ("b", lambda: ops.solve_tri(torch.ones(3, 2, 2), torch.ones(2, 2, 2))),
    ("k", lambda: ops.gated_delta_rule(Q, V, V, G, BETA)),
    ("v", lambda: ops.gated_delta_rule(Q, K, V[:, :, :3], G, BETA)),
    ("beta", lambda: ops.gated_delta_rule(Q, K, V, G, BETA[..., :2])),
    ("initial_state", lambda: ops.gated_delta_rule(Q, K, V, G, BETA, initial_state=torch.ones(2, 4, 16, 16))),
    ("cu_seqlens", lambda: ops.gated_delta_rule(Q, K, V, G, BETA, cu_seqlens=torch.tensor([0, 5]))),
    ("cu_seqlens", lambda: ops.gated_delta_rule(Q, K, V, G, BETA, cu_seqlens=torch.tensor([0.0, 4.0]))),
    ("weight", lambda: ops.matmul(X, X)),
    ("weight", lambda: ops.matmul(X, ringlet.quantize(X[None], "q8_0"))),
    ("weight", lambda: ops.matmul(X, ringlet.quantize(X, "q8_0").to("meta"))),
    ("x", lambda: ops.matmul(X[:, :32], ringlet.quantize(X, "q8_0"))),
    ("type", lambda: ringlet.quantize(X, "q9")),
    ("t", lambda: ringlet.quantize(X[:, :40], "q8_0")),
    ("rotate", lambda: ringlet.quantize(X, "q8_0", rotate=48)),
]


@pytest.mark.parametrize("argument, mistake", MISTAKES, ids=[argument for argument, _ in MISTAKES])
def test_an_error_names_the_argument(argument, mistake):
    with pytest.raises((TypeError, ValueError), match=f"`{argument}`"):
        mistake()


def test_nothing_is_imported_before_it_is_wanted():
    script = """
import sys, ringlet, ringlet.ops
assert "torch" not in sys.modules
import ringlet.engine, ringlet.models
assert not {"torch", "triton", "ringlet.ops.public"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
