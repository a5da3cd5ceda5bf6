"""The newer architectures: against `transformers`, from both converters, and in each way of running."""

import functools
import re

import numpy as np
import pytest
import torch

from ringlet import InputError, ModelError
from ringlet.backends.base import Bucket
from ringlet.backends.reference.backend import REFERENCE
from ringlet.convert import convert
from ringlet.engine import SamplingParams
from ringlet.gguf import GGUFFile
from ringlet.graph.ops.attention import Attention
from ringlet.graph.ops.state import PAGE
from ringlet.llm.split.leader import divide
from ringlet.weights import WeightFile
from tests.engine.test_drafts import DRAFTING, PLAIN, foreseeing
from tests.engine.test_paths import logits_in_steps, make_runner
from tests.models.test_dense import EXACT, transformers_logits
from tests.models.their_converter import as_they_write_it
from tests.support.checkpoints import CONFIGS, save_checkpoint, tiny_model
from tests.support.engines import absent_gpu, configured, logits_of, new_engine, new_placement, new_plan
from tests.support.model_files import (
    FAMILIES,
    FLOAT_TOLERANCE,
    PROMPT,
    Converted,
    mean_kl,
    reference_logits,
    relative_error,
    rewritten,
    tensors_of,
    write_floats,
)
from tests.support.mutations import mutants

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
Q8_CACHE = {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}
# These have state of their own, so `make test` runs them in every way.
QUICK = "gemma4-small", "qwen4exp", "nemotron_h_moe", "deepseek2-glm"
each_family = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.targets) for name in FAMILIES]
)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return functools.cache(lambda name: Converted(name).write(tmp_path_factory.mktemp("family")))


@functools.cache
def expected(name):
    return transformers_logits(tiny_model(name))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_files_of_both_converters_agree_with_transformers(name, written, tmp_path):
    for path in written(name), as_they_write_it(name, written(name), tmp_path / "theirs.gguf"):
        assert relative_error(expected(name), reference_logits(path)) < EXACT


@pytest.mark.parametrize("name", ["nemotron_h", "nemotron_h_moe"])
def test_nemotron_has_the_epsilon_without_which_llama_cpp_refuses_it(name, written):
    keys = GGUFFile(written(name)).metadata
    assert keys.number(f"{name}.attention.layer_norm_epsilon") == pytest.approx(1e-5)


@each_family
def test_no_mutant_agrees(name, written):
    errors = {
        part: relative_error(expected(name), reference_logits(x))
        for part, x in mutants(written(name)).items()
    }
    assert min(errors.values()) > 2 * FLOAT_TOLERANCE, errors


@each_family
def test_the_cpus_kernels_agree_in_two_stages_and_crowded_steps(name, written, cpu_backend):
    """The second stage gives the first its experts, if it has any."""
    device = configured(cpu_backend, n_cpu_moe=99)
    runner = make_runner(written(name), device, ahead=[(cpu_backend, 1)])
    logits = logits_in_steps(runner, [5, 6, 7, 70, 79, 80], crowded=True)
    assert mean_kl(expected(name), logits) < 1e-5


@pytest.mark.parametrize("name", [name for name in FAMILIES if re.search("moe|deepseek|qwen", name)])
@pytest.mark.parametrize("cache_mib", [0, 1])
def test_a_gpu_can_send_or_stream_every_layers_experts(name, cache_mib, written):
    """A streamed step must read the very matrices that the host holds, or the GPU would load its own."""
    gpu = configured(absent_gpu("sm_90"), n_cpu_moe=99, moe_cache_mib=cache_mib)
    host, stage = new_plan(WeightFile(written(name)), gpu, ahead=[(gpu.host(), 0)]).stages
    read = {matrix for op in stage.backbone_for(Bucket(0, 512)).ops() for matrix in op.matrices()}
    assert read - set(stage.matrices) == {matrix for layer in stage.streamed for matrix in layer} != set()
    assert {len(graph.inputs) for graph in host.offloads} == {2}


@each_family
def test_a_quantized_cache_is_close(name, written, cpu_backend):
    engine = new_engine(WeightFile(written(name)), configured(cpu_backend, **Q8_CACHE), context=128)
    assert 1e-7 < mean_kl(expected(name), logits_of(engine, PROMPT)) < 1e-2


@each_family
def test_drafts_and_a_cached_prefix_change_no_reply(name, written):
    def replies(engine):
        for prompt in PROMPT[:68], PROMPT[:66] + PROMPT[:5]:
            reply = engine.submit(
                prompt, SamplingParams(seed=1), max_tokens=6, boundaries=[66], logprobs=True
            )
            while engine.busy:
                engine.step()
            yield reply

    file = WeightFile(written(name))
    plain = [*replies(new_engine(file, PLAIN, context=256))]
    drafted = [*replies(foreseeing(new_engine(file, DRAFTING, context=256), plain))]
    assert [reply.tokens for reply in drafted] == [reply.tokens for reply in plain]
    assert drafted[1].num_cached_tokens >= 64 and drafted[1].accepted
    scores = [score.logprob for score in drafted[1].logprobs]
    logits = transformers_logits(tiny_model(name), drafted[1].token_ids)[70:].log_softmax(1)
    assert scores == pytest.approx(logits[range(len(scores)), drafted[1].tokens].tolist(), abs=1e-3)


def test_an_early_qwen3next_has_one_input_matrix(written, tmp_path):
    model, tensors = tiny_model("qwen3next"), tensors_of(written("qwen3next"))
    for index in range(3):
        del tensors[f"blk.{index}.attn_qkv.weight"], tensors[f"blk.{index}.attn_gate.weight"]
        tensors[f"blk.{index}.ssm_in.weight"] = model.model.layers[index].linear_attn.in_proj_qkvz.weight.data
    early = write_floats(tmp_path / "early.gguf", GGUFFile(written("qwen3next")).metadata, tensors)
    assert relative_error(expected("qwen3next"), reference_logits(early)) < EXACT


def test_an_early_deepseek2_has_one_up_projection_and_the_true_sizes_of_its_heads(written, tmp_path):
    model, path = tiny_model("deepseek2-lite"), written("deepseek2-lite")
    tensors = {name: x for name, x in tensors_of(path).items() if not name.endswith("_b.weight")}
    for index, layer in enumerate(model.model.layers):
        tensors[f"blk.{index}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight.data
    keys = dict(GGUFFile(path).metadata) | {"deepseek2.attention.head_count_kv": 4}
    keys |= {key.removesuffix("_mla"): keys.pop(key) for key in list(keys) if key.endswith("_mla")}
    early = write_floats(tmp_path / "early.gguf", keys, tensors)
    assert relative_error(expected("deepseek2-lite"), reference_logits(early)) < FLOAT_TOLERANCE


def test_latent_attention_caches_one_latent_and_one_key_for_a_token(written, cpu_backend):
    (stage,) = new_plan(WeightFile(written("deepseek2-glm")), cpu_backend).stages
    layers, latent, key = 2, 64, 32
    assert stage.page_bytes == layers * PAGE * (latent + key) * 2


@pytest.mark.parametrize(("name", "fast", "slow"), [("mistral3", 4.0, 0.5), ("deepseek2-v3", 1.0, 1.0)])
def test_yarns_ramp_has_the_ends_that_the_file_gives(name, fast, slow, written, tmp_path):
    """Devstral 2 and Kimi K2 have other ends than the usual 32 and 1."""
    rope = CONFIGS[name]["rope_parameters"] | {"beta_fast": fast, "beta_slow": slow}
    model, prefix = tiny_model(name, rope_parameters=rope), name.removesuffix("-v3") + ".rope.scaling.yarn_"
    keys, logits = {f"{prefix}beta_fast": fast, f"{prefix}beta_slow": slow}, transformers_logits(model)
    assert relative_error(logits, expected(name)) > FLOAT_TOLERANCE
    assert (
        relative_error(logits, reference_logits(rewritten(written(name), tmp_path / "theirs", keys))) < EXACT
    )
    convert(save_checkpoint(model, tmp_path / "source"), path := tmp_path / "ours.gguf", type="F32")
    assert relative_error(logits, reference_logits(path)) < EXACT


def test_latent_attention_stops_where_its_queries_would_grow(written, tmp_path):
    """Mistral Large 3 has these keys."""
    keys = {"deepseek2.attention.temperature_scale": 0.1, "deepseek2.attention.temperature_length": 128}
    file = WeightFile(rewritten(written("deepseek2-v3"), tmp_path / "large.gguf", keys))
    assert new_placement(file, REFERENCE).budget().context == 128
    with pytest.raises(ModelError, match="-c 128"):
        new_placement(file, REFERENCE, context=129)


def test_a_granite_4_without_mamba_is_written_as_granite(tmp_path):
    model = tiny_model("granitehybrid", layer_types=["full_attention"] * 3, position_embedding_type="rope")
    convert(save_checkpoint(model, tmp_path / "source"), path := tmp_path / "model.gguf", type="F32")
    assert WeightFile(path).architecture == "granite"
    assert relative_error(transformers_logits(model), reference_logits(path)) < EXACT


def test_gemma4s_shared_layers_have_no_cache_and_ignore_their_own_keys(written, tmp_path):
    path = written("gemma4-small")
    tensors = tensors_of(path)
    tensors |= {f"blk.4.attn_{x}.weight": tensors[f"blk.0.attn_{x}.weight"] for x in ("k", "v", "k_norm")}
    padded = write_floats(tmp_path / "padded.gguf", GGUFFile(path).metadata, tensors)
    (stage,) = new_plan(WeightFile(padded), REFERENCE).stages
    assert sorted(stage.states) == [f"blk.{index}.kv" for index in range(4)]
    assert all(op.rope and op.norms[0] for op in stage.ops if isinstance(op, Attention))
    assert torch.equal(reference_logits(padded), reference_logits(path))


@pytest.mark.parametrize(("asked", "given"), [(3, 0), (4, 4), (5, 5)])
def test_a_gpu_takes_all_the_layers_that_share_caches_or_none(written, asked, given):
    pytest.importorskip("triton")
    plan = new_placement(WeightFile(written("gemma4-small")), absent_gpu("sm_90"), gpu_layers=asked).plan
    tables = [any(matrix.width == 6 * 64 for matrix in stage.matrices) for stage in plan.stages]
    assert plan.gpu_layers == given and tables == [True, False][: len(tables)]


def test_so_does_the_last_rank_of_a_split():
    assert divide(35, [1, 1], last=22) == [13, 22]
    assert divide(35, [1, 9], last=22) == [4, 31]
    assert divide(6, [9, 9, 1], last=4) == [1, 1, 4]
    with pytest.raises(InputError, match="at most 3"):
        divide(6, [1] * 4, last=4)


@pytest.mark.parametrize(
    ("name", "key", "value", "named"),
    [
        ("gemma4", "gemma4.attention.head_count_kv", np.array([2]), "no size for layer 0"),
        ("gemma4", "gemma4.attention.head_count_kv", np.array([2, 3]), "KV heads do not divide"),
        ("gemma4", "gemma4.rope.dimension_count_swa", 34, "RoPE over 34 dimensions of 32"),
        ("gemma4-small", "gemma4.attention.shared_kv_layers", 5, "shared_kv_layers"),
        ("gemma4-small", "gemma4.attention.shared_kv_layers", 3, "shared KV caches"),
        ("deepseek2-v3", "deepseek2.attention.key_length_mla", 32, "RoPE over 32 dimensions of 32"),
        ("mistral3", "mistral3.rope.scaling.yarn_beta_slow", 0.0, "YaRN's ramp"),
        ("nemotron_h", "nemotron_h.ssm.group_count", 3, "4 Mamba heads in 3 groups"),
        ("glm4moe", "glm4moe.expert_gating_func", 3, "3 for expert_gating_func"),
        ("glm4moe", "glm4moe.expert_group_count", 3, "2 of 3 expert groups"),
        ("glm4moe", "glm4moe.expert_group_used_count", 1, "1 of 4 expert groups"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_named(written, tmp_path, name, key, value, named):
    path = rewritten(written(name), tmp_path / "odd.gguf", {key: value})
    with pytest.raises(ModelError, match=named):
        new_plan(WeightFile(path), REFERENCE)
