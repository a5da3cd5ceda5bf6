"""Copies of a model file that each lack one part of the computation.

An engine that runs such a copy gives the logits that it would give on the clean file if that part were
broken. A test that passes on the copy is therefore blind to the part. Only tensors and metadata are changed,
so the mutations do not depend on how the engine is built.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from torch import Tensor

from ringlet.gguf import GGUFFile
from tests.support.model_files import mean_kl, rewritten

CONVOLUTIONS = "ssm_conv1d.weight", "shortconv.conv.weight"


def no_rope(source: Path, target: Path) -> Path:
    """Scale the positions down until every angle is zero."""
    prefix = f"{GGUFFile(source).metadata['general.architecture']}.rope.scaling"
    return rewritten(source, target, {f"{prefix}.type": "linear", f"{prefix}.factor": 1e20})


def no_attention(source: Path, target: Path) -> Path:
    """Zero the V projections. Zero bytes are zero weights in every type."""
    edits = dict.fromkeys(["attn_v.weight", "attn_v_b.weight"], lambda data: data.fill(0))
    return rewritten(source, target, {}, edits=edits)


def no_convolution(source: Path, target: Path) -> Path:
    """Zero all taps but the last, so that the convolution sees only the current token."""
    name, shape = first_tensor(source, *CONVOLUTIONS)
    edits = {name: lambda data: data.view(np.float32).reshape(shape)[:, :-1].fill(0)}
    return rewritten(source, target, {}, edits=edits)


def no_memory(source: Path, target: Path) -> Path:
    """Make Mamba-2's state decay to nothing at each token."""
    return rewritten(source, target, {}, edits={"ssm_a": lambda data: data.view(np.float32).fill(-1e4)})


def wrong_expert(source: Path, target: Path) -> Path:
    """Give one expert of each layer the down projection of another: the first, or the most favoured."""
    _, (count, *_) = first_tensor(source, "ffn_down_exps.weight")
    file = GGUFFile(source)
    biases = (file.data(name).view(np.float32) for name in file.tensors if name.endswith("exp_probs_b.bias"))
    wrong = np.argmax(next(biases, 0))

    def edit(data: np.ndarray) -> None:
        data.reshape(count, -1)[wrong] = data.reshape(count, -1)[(wrong + 1) % count]

    edits = {"ffn_down_exps.weight": edit}
    return rewritten(source, target, {}, edits=edits)


def first_tensor(source: Path, *names: str) -> tuple[str, tuple[int, ...]] | None:
    """Return the first of these names that some layer has, and its shape."""
    tensors = GGUFFile(source).tensors.values()
    return next(((name, x.shape) for x in tensors for name in names if x.name.endswith(name)), None)


def mutants(source: Path) -> dict[str, Path]:
    """Write beside the file one mutant for each part that it has, and return them by name."""
    mutations = [no_memory if first_tensor(source, "ssm_d") else no_rope, no_attention]  # No Mamba has RoPE.
    mutations += [no_convolution] * bool(first_tensor(source, *CONVOLUTIONS))
    mutations += [wrong_expert] * bool(first_tensor(source, "ffn_down_exps.weight"))
    return {m.__name__: m(source, source.with_suffix(f".{m.__name__}.gguf")) for m in mutations}


def assert_mutants_fail(source: Path, expected: Tensor, run: Callable[[Path], Tensor], limit: float) -> None:
    """Assert that the logits that `run` gives for each mutant are over twice the KL limit from `expected`."""
    distances = {name: mean_kl(expected, run(path)) for name, path in mutants(source).items()}
    assert all(distance > 2 * limit for distance in distances.values()), (limit, distances)
