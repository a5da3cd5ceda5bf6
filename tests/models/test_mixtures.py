"""Mixtures of experts, against `transformers` and against llama.cpp's recorded logits."""

import functools

import pytest
import torch

from ringlet.backends.reference.backend import REFERENCE
from ringlet.bench.speed import Case, step_bytes
from ringlet.engine.planning.buckets import bucket_for
from ringlet.engine.planning.budget import Usage
from ringlet.errors import ModelError
from ringlet.explain import list_launches
from ringlet.gguf import GGUFFile
from ringlet.weights import WeightFile
from tests.models.peer import POSITIONS, recorded_logits
from tests.models.test_dense import EXACT, transformers_logits
from tests.support.checkpoints import tiny_model
from tests.support.engines import absent_gpu, logits_of, new_engine, new_plan
from tests.support.model_files import (
    FLOAT_TOLERANCE,
    MIXTURE_FILES,
    PACKED_MIXTURE,
    PROMPT,
    Converted,
    mean_kl,
    reference_logits,
    relative_error,
    rewritten,
    tensors_of,
    write_floats,
)
from tests.support.mutations import assert_mutants_fail


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return functools.cache(lambda case: case.write(tmp_path_factory.mktemp("mixture")))


@pytest.mark.parametrize("case", MIXTURE_FILES, ids=str)
def test_all_three_agree(case, written):
    expected, ours = transformers_logits(tiny_model(case.checkpoint)), reference_logits(written(case))
    assert relative_error(expected, ours) < EXACT
    assert relative_error(ours[POSITIONS], recorded_logits(case)) < FLOAT_TOLERANCE


def test_packed_experts_agree_with_llama_cpp(written):
    path, expected, limit = written(PACKED_MIXTURE), recorded_logits(PACKED_MIXTURE), 5e-5
    assert mean_kl(expected, reference_logits(path)[POSITIONS]) < limit
    assert_mutants_fail(path, expected, lambda mutant: reference_logits(mutant)[POSITIONS], limit)


def test_a_rotated_mixture(written):
    logits = reference_logits(written(Converted("qwen35moe", rotate=32)))
    assert relative_error(reference_logits(written(Converted("qwen35moe"))), logits) < EXACT


def test_gpt_oss_does_not_round_yarns_ramp(written, tmp_path):
    """Here llama.cpp differs from the model as it was trained."""
    rope = tiny_model("gpt-oss").config.rope_parameters | {"rope_theta": 150000.0}
    changes = {"gpt-oss.rope.freq_base": 150000.0}
    logits = reference_logits(rewritten(written(Converted("gpt-oss")), tmp_path / "slow.gguf", changes))
    assert relative_error(transformers_logits(tiny_model("gpt-oss", rope_parameters=rope)), logits) < EXACT


@pytest.mark.parametrize("name", ["qwen35moe", "gpt-oss"])
def test_the_cpus_kernels_agree(name, written, cpu_backend):
    path = written(Converted(name, "F16"))
    logits = logits_of(new_engine(WeightFile(path), cpu_backend, context=128), PROMPT)
    assert relative_error(reference_logits(path), logits) < FLOAT_TOLERANCE


def test_stacked_experts_scales_and_a_gate_of_two_axes_change_nothing(written, tmp_path):
    path = written(Converted("qwen35moe"))
    tensors, scales = tensors_of(path), torch.linspace(0.5, 3, 6)
    both = torch.cat([tensors.pop(f"blk.0.ffn_{name}_exps.weight") for name in ("gate", "up")], 1)
    tensors["blk.0.ffn_gate_up_exps.weight"] = both
    for name, scale in {"0.ffn_gate_up": scales, "1.ffn_up": scales, "1.ffn_down": scales[:1]}.items():
        tensors[f"blk.{name}_exps.weight"] /= scale[:, None, None]
        tensors[f"blk.{name}_exps.scale"] = scale
    tensors["blk.2.ffn_gate_inp_shexp.weight"].unsqueeze_(0)
    respelled = write_floats(tmp_path / "respelled.gguf", GGUFFile(path).metadata, tensors)
    assert relative_error(reference_logits(path), reference_logits(respelled)) < EXACT

    tensors["blk.1.ffn_up_exps.scale"] = scales[:5]
    with pytest.raises(ModelError, match="not one finite number for each expert"):
        new_plan(
            WeightFile(write_floats(tmp_path / "short.gguf", GGUFFile(path).metadata, tensors)), REFERENCE
        )


def test_a_decode_step_takes_four_launches_more_than_a_dense_one_and_sorts_nothing(written):
    """Two layers, each with a router's matmul and a choice."""
    pytest.importorskip("triton")
    gpu = absent_gpu("sm_90")

    def kernels(name):
        backbone = new_plan(WeightFile(written(Converted(name))), gpu).stages[0].backbone
        return [kernel for _, some in list_launches(backbone, bucket_for(1, 0), gpu) for kernel in some]

    mixture = kernels("mixtral")
    assert len(mixture) == len(kernels("mistral")) + 4
    assert {"choose_experts", "moe_gate_up_gemv", "moe_down_gemv"} < set(mixture)


def test_the_budget_counts_the_pairs_and_the_bench_only_the_chosen_experts(written, cpu_backend):
    (stage,) = new_plan(WeightFile(written(Converted("mixtral"))), cpu_backend).stages
    assert Usage.of(stage, 1, 1, 512).scratch == 513 * 2 * 128 * 4
    idle, embedding = 2 * 2 * 3 * 192 * 128 * 4, 320 * 128 * 4  # in each of two layers, two experts of four
    assert step_bytes(stage, Case(0, 0)) == stage.weight_bytes - idle - embedding


@pytest.mark.parametrize(
    ("name", "key", "value", "named"),
    [
        ("mixtral", "llama.expert_used_count", 5, "5 experts in use, of 4"),
        ("mixtral", "llama.expert_used_count", 0, "0 for expert_used_count"),
        ("mixtral", "llama.expert_count", 1 << 31, "ffn_gate_inp.weight in the shape"),
        ("mixtral", "llama.expert_feed_forward_length", 96, "not multiples of 64"),
        ("gpt-oss", "gpt-oss.attention.sliding_window", None, "no attention.sliding_window"),
        ("qwen2", "qwen2.expert_count", 4, "has experts"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_named(written, tmp_path, name, key, value, named):
    path = rewritten(written(Converted(name)), tmp_path / "odd.gguf", {key: value})
    with pytest.raises(ModelError, match=named):
        new_plan(WeightFile(path), REFERENCE)
