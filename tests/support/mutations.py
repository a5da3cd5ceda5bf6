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


def no_rope(source: Path, target: Path) -> Path:
    """Scale the positions down until every angle is zero."""
    prefix = f"{GGUFFile(source).metadata['general.architecture']}.rope.scaling"
    return rewritten(source, target, {f"{prefix}.type": "linear", f"{prefix}.factor": 1e20})


def no_attention(source: Path, target: Path) -> Path:
    """Zero the V projections. Zero bytes are zero weights in every type."""
    return rewritten(source, target, {}, edits={"attn_v.weight": lambda data: data.fill(0)})


def no_convolution(source: Path, target: Path) -> Path:
    """Zero the first three of the four taps, so that the convolution sees only the current token."""
    edits = {"ssm_conv1d.weight": lambda data: data.view(np.float32).reshape(-1, 4)[:, :3].fill(0)}
    return rewritten(source, target, {}, edits=edits)


def wrong_expert(source: Path, target: Path) -> Path:
    """Give the first expert of each layer the down projection of the second."""
    count = GGUFFile(source).tensors["blk.0.ffn_down_exps.weight"].shape[0]
    edits = {"ffn_down_exps.weight": lambda data: np.copyto(*data.reshape(count, -1)[:2])}
    return rewritten(source, target, {}, edits=edits)


def mutants(source: Path) -> dict[str, Path]:
    """Write beside the file one mutant for each part that it has, and return them by name."""
    tensors, mutations = GGUFFile(source).tensors, [no_rope, no_attention]
    mutations += [no_convolution] * ("blk.0.ssm_conv1d.weight" in tensors)
    mutations += [wrong_expert] * ("blk.0.ffn_down_exps.weight" in tensors)
    return {m.__name__: m(source, source.with_suffix(f".{m.__name__}.gguf")) for m in mutations}


def assert_mutants_fail(source: Path, expected: Tensor, run: Callable[[Path], Tensor], limit: float) -> None:
    """Assert that the logits that `run` gives for each mutant are over twice the KL limit from `expected`."""
    distances = {name: mean_kl(expected, run(path)) for name, path in mutants(source).items()}
    assert all(distance > 2 * limit for distance in distances.values()), (limit, distances)
