"""What only `qwen4exp` has: its MTP block over several streams, and a table that the host reads."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ringlet import ModelError
from ringlet.backends.reference.backend import REFERENCE
from ringlet.check.harness.inputs import normal
from ringlet.convert import convert
from ringlet.engine import SamplingParams
from ringlet.weights import WeightFile
from tests.engine.test_drafts import DRAFTING, PLAIN, finished, foreseeing
from tests.engine.test_mtp import always_drafting, block_logits
from tests.support.checkpoints import save_checkpoint, tiny_model, update_tensors
from tests.support.engines import new_engine, new_plan
from tests.support.model_files import PROMPT, Converted, reference_logits, relative_error, rewritten

OWN = {
    "fc_embedding": normal(128, 128, seed=1) / 16,
    "fc_hidden": normal(128, 128, seed=2) / 16,
    "pre_fc_norm_embedding": normal(128, seed=3) / 4,
    "pre_fc_norm_hidden": normal(3 * 128, seed=4) / 4,
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return Converted("qwen4exp").write(tmp_path_factory.mktemp("qwen4exp"))


@torch.no_grad()
def drafted_logits(model, known, draft):
    """The block is a copy of the last layer and the final mixer, so the model runs it on other inputs."""
    last, outputs = model.model.layers[-1], []
    last.register_forward_hook(lambda module, inputs, output: outputs.append(output[0]))
    model(torch.tensor([known[:-1]]), use_cache=False)
    states = torch.cat([torch.zeros(1, 3 * 128), outputs[-1]])

    def projected(x, name):
        gain = 1 + OWN[f"pre_fc_norm_{name}"].view(-1, 128)
        return torch.rms_norm(x.view(len(x), -1, 128), [128], eps=1e-6) * gain @ OWN[f"fc_{name}"].T

    for ids in torch.tensor(known), torch.tensor([*known, draft]):
        x = projected(model.model.embed_tokens(ids), "embedding") + projected(states, "hidden")
        with last.register_forward_pre_hook(lambda module, inputs, x=x: x.flatten(1)[None]):
            logits = model(ids[None], use_cache=False).logits[0, -1:]
        states = torch.cat([states, outputs[-1][-1:]])
    return logits


def test_drafts_follow_the_equations_of_the_mtp_block(tmp_path):
    source = save_checkpoint(model := tiny_model("qwen4exp"), tmp_path / "checkpoint")
    block = {f"mtp.{name}.weight": x for name, x in OWN.items()}
    for name, x in load_file(source / "model.safetensors").items():
        if name.startswith(("model.layers.3.", "model.hyper_connection_mixer.")):
            block[name.replace("layers.3", "layers.0").replace("model.", "mtp.")] = x
    update_tensors(source, block)
    convert(source, tmp_path / "mtp.gguf", type="F32")
    engine = always_drafting(WeightFile(tmp_path / "mtp.gguf"), REFERENCE)
    reply = engine.submit(PROMPT[:30], SamplingParams(seed=1), max_tokens=40)
    while len(reply.tokens) < 4:
        engine.step()
    mtp = engine._speculation.planner.method.new_proposer(reply)._block
    first, _ = mtp.draft(reply, 2)
    assert relative_error(drafted_logits(model, reply.token_ids, first), block_logits(mtp)) < 1e-3


@pytest.mark.parametrize("device", [PLAIN, DRAFTING], ids=["plain", "drafting"])
def test_n_grams_take_tokens_that_the_host_has_not_read(path, device):
    prompts, options = [PROMPT[:9], PROMPT[3:8]], {"max_tokens": 10, "logprobs": True}
    plain = finished(new_engine(WeightFile(path), PLAIN, context=128), prompts, **options)
    engine = new_engine(WeightFile(path), device, context=128)
    engine = foreseeing(engine, plain) if device is DRAFTING else engine
    engine._runs_ahead = True
    for ours, theirs in zip(finished(engine, prompts, **options), plain, strict=True):
        scores = [[score.logprob for score in reply.logprobs] for reply in (ours, theirs)]
        assert ours.tokens == theirs.tokens and scores[0] == pytest.approx(scores[1], abs=1e-3)


def test_with_no_compress_ratio_attention_is_dense_which_is_exact_within_the_budget(path, tmp_path, capsys):
    changes = {"qwen4exp.attention.compress_ratios": np.zeros(4, np.int32)}
    sparse, dense = (
        reference_logits(path),
        reference_logits(rewritten(path, tmp_path / "dense.gguf", changes)),
    )
    assert relative_error(sparse[:19], dense[:19]) < 1e-4 < relative_error(sparse[19:20], dense[19:20])
    assert capsys.readouterr().err.count("attention is dense") == 1


def test_the_table_is_never_loaded(path):
    (stage,) = new_plan(file := WeightFile(path), REFERENCE).stages
    width = file.packed("per_layer_token_embd.weight").width
    assert width == 32 and all(matrix.width != width for matrix in stage.matrices)


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("ple.head_offsets", np.array([0, 101, 204, 1 << 63], np.uint64), "do not fit its table"),
        ("ple.head_vocab_sizes", np.array([101, 0, 107, 109], np.uint64), "do not fit its table"),
        ("ple.ngram_size", 4, "do not fit its table"),
        ("attention.compress_ratios", np.array([0, 0, 0, 3]), "16 keys in blocks of 3"),
        ("hyper_connection.count", 1 << 30, "residual streams"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_named(path, tmp_path, key, value, named):
    with pytest.raises(ModelError, match=named):
        new_plan(WeightFile(rewritten(path, tmp_path / "odd.gguf", {f"qwen4exp.{key}": value})), REFERENCE)
