"""Drafts from a file's MTP block, against the block's equations on the layers of `transformers`."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from benchmarks import synth_gguf
from ringlet.backends.reference.backend import REFERENCE
from ringlet.check.harness.inputs import normal
from ringlet.convert import convert
from ringlet.engine import SamplingParams
from ringlet.hub import open_adapters
from ringlet.weights import WeightFile
from tests.support.adapters import Lora
from tests.support.checkpoints import save_checkpoint, tiny_model, update_tensors
from tests.support.engines import configured, new_engine, new_plan
from tests.support.model_files import PROMPT, relative_error

WIDTH = 128
OWN = {
    "eh_proj": normal(WIDTH, 2 * WIDTH) / 16,
    **{
        name: 1 + normal(WIDTH, seed=seed) / 4
        for seed, name in enumerate(["enorm", "hnorm", "shared_head_norm"])
    },
}
PLAIN, ASKED = (configured(REFERENCE, spec_type=kind) for kind in ("none", "mtp"))


def with_block(name, folder, type="F32", rotate=None):
    """`transformers` has no such block, so a copy of the last layer joins under the published names."""
    source, like = save_checkpoint(model := tiny_model(name), folder / name), len(model.model.layers) - 1
    tensors = load_file(source / "model.safetensors").items()
    layer = {n.split(".", 3)[3]: x for n, x in tensors if f"layers.{like}." in n}
    if name == "nemotron_h_moe":  # Its block is two layers.
        block = {f"mtp.layers.1.{n}": x for n, x in layer.items()}
        block |= {f"mtp.layers.0.{n.split('.', 3)[3]}": x for n, x in tensors if f"layers.{like - 1}." in n}
        block |= {f"mtp.layers.0.{n}.weight": OWN[n] for n in ("eh_proj", "enorm", "hnorm")}
        block["mtp.layers.1.final_layernorm.weight"] = OWN["shared_head_norm"]
    elif "glm" in name:
        own = {f"{n.replace('head_norm', 'head.norm')}.weight": x for n, x in OWN.items()}
        block = {f"model.layers.{like + 1}.{n}": x for n, x in (layer | own).items()}
    else:
        norms = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}
        block = {f"mtp.layers.0.{n}": x for n, x in layer.items()} | {"mtp.fc.weight": OWN["eh_proj"]}
        block |= {f"mtp.{theirs}.weight": OWN[ours] - 1 for theirs, ours in norms.items()}
    update_tensors(source, block)
    convert(source, folder / "mtp.gguf", type=type, rotate=rotate)
    return WeightFile(folder / "mtp.gguf")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return with_block("qwen35", tmp_path_factory.mktemp("mtp"))


@torch.no_grad()
def expected_logits(name, known, drafts):
    """Return the logits from which the token after `drafts` is sampled."""
    model = tiny_model(name)
    trunk = model.model

    def norm(x, gain):
        return torch.rms_norm(x, [WIDTH], OWN[gain], getattr(model.config, "rms_norm_eps", 1e-5))

    states = torch.cat([torch.zeros(1, WIDTH), trunk(torch.tensor([known[:-1]])).last_hidden_state[0]])
    for count in range(len(known), len(known) + len(drafts) + 1):
        tokens = trunk.get_input_embeddings()(torch.tensor([*known, *drafts][:count]))
        x = (torch.cat([norm(tokens, "enorm"), norm(states, "hnorm")], 1) @ OWN["eh_proj"].T)[None]
        mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
        if name == "nemotron_h_moe":
            x = trunk.layers[-1](trunk.layers[-2](x, attention_mask=mask))
        else:
            positions = torch.arange(count).expand((3, 1, count) if "qwen35" in name else (1, count))
            x = trunk.layers[-1](x, position_embeddings=trunk.rotary_emb(x, positions), attention_mask=mask)
        states = torch.cat([states, norm(x[0, -1:], "shared_head_norm")])
    return model.lm_head(states[-1:])


def block_logits(block):
    program = block.program
    return torch.asarray(program.bindings.values[block._workspace.stage.mtp.outputs[1]], device="cpu")


def always_drafting(file, device, **options):
    engine = new_engine(file, configured(device, spec_type="mtp", spec_draft_n_max=3), context=256, **options)
    engine._speculation.planner._costs = [0.01] * 17
    return engine


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("qwen35moe", None),
        ("qwen3next", None),
        ("glm4moe", None),
        pytest.param("deepseek2-glm", None, marks=pytest.mark.targets),
        pytest.param("nemotron_h_moe", None, marks=pytest.mark.targets),
        ("qwen35", "cpu_backend"),
        ("qwen35", "kernel_backend"),
    ],
)
def test_drafts_follow_the_equations_after_a_cached_prefix_and_rejections(name, device, tmp_path, request):
    device = request.getfixturevalue(device) if device else REFERENCE
    if device.info.name == "interpreter":
        pytest.skip("needs a GPU")
    engine = always_drafting(with_block(name, tmp_path), device)
    for prompt in PROMPT[:40], PROMPT[:70]:
        reply = engine.submit(prompt, SamplingParams(seed=1), max_tokens=40, boundaries=[])
        while len(reply.tokens) < 8:
            engine.step()
        block = engine._speculation.planner.method.new_proposer(reply)._block
        drafts = block.draft(reply, 3)
        ours = block_logits(block)
        assert relative_error(expected_logits(name, reply.token_ids, drafts[:2]), ours) < 0.01
        engine.cancel(reply)
    assert reply.num_cached_tokens and reply.drafted > reply.accepted


def test_a_rotated_file_drafts_alike_from_an_unrotated_block(tmp_path):
    engine = always_drafting(file := with_block("qwen35", tmp_path, rotate=64), REFERENCE)
    assert file.rotation("blk.3.attn_q.weight") and not file.rotation("blk.4.attn_q.weight")
    reply = engine.submit(PROMPT[:20], SamplingParams(seed=1))
    engine.step()
    block = engine._speculation.planner.method.new_proposer(reply)._block
    block.draft(reply, 1)
    assert relative_error(expected_logits("qwen35", reply.token_ids, []), block_logits(block)) < 0.01


def test_a_ternary_file_keeps_four_bits_for_its_block(tmp_path):
    file = with_block("qwen35", tmp_path, "Q2_0")
    assert [file.packed(f"blk.{layer}.attn_q.weight").type.name for layer in (3, 4)] == ["Q2_0", "Q4_0"]


def test_replies_are_those_without_drafts(file):
    texts = []
    for engine in new_engine(file, PLAIN, context=256), always_drafting(file, REFERENCE):
        sampling = SamplingParams(seed=2, temperature=30, top_k=0, top_p=1, min_p=0, repeat_penalty=1.1)
        replies = [engine.submit(prompt, sampling, max_tokens=12) for prompt in (PROMPT[:60], PROMPT[9:20])]
        while engine.busy:
            engine.step()
        texts.append([reply.tokens for reply in replies])
    assert texts[0] == texts[1] and all(reply.accepted for reply in replies)


def test_the_block_is_counted_only_when_it_drafts_and_shares_the_head(file):
    (plain,), (drafting,) = (new_plan(file, device).stages for device in (PLAIN, ASKED))
    block = [file.packed(name) for name, shape in file.shapes.items() if "blk.4." in name and len(shape) == 2]
    assert drafting.weight_bytes - plain.weight_bytes == sum(packed.nbytes for packed in block)
    assert (drafting.page_bytes, drafting.slot_bytes) == (2 * plain.page_bytes, plain.slot_bytes + 4 * WIDTH)


def test_unasked_the_block_drafts_only_where_it_can_pay(file, tmp_path, capsys):
    assert (
        new_plan(file, REFERENCE).spec_method == "lookup"
    )  # its block is as large as a quarter of its layers
    new_engine(file, ASKED, context=64)
    assert "cost more than they save" in capsys.readouterr().err
    deep = replace(synth_gguf.SHAPES["qwen35-tiny"], layers=12, mtp=True)
    synth_gguf.write(path := tmp_path / "deep.gguf", deep, "Q2_0", 256, seed=0)
    engine = new_engine(WeightFile(path), REFERENCE, context=64)
    reply = engine.submit([1, 2], SamplingParams(seed=0), max_tokens=8)
    while not reply.drafted and engine.busy:
        engine.step()
    assert engine.runner.plan.spec_method == "mtp" and reply.drafted


@pytest.mark.parametrize("device", [PLAIN, ASKED], ids=["unused", "drafting"])
def test_an_adapter_may_cover_the_block(file, device):
    adapted = WeightFile(file.path, open_adapters(Lora().write(file.path)))
    assert new_plan(adapted, device).token_bytes > new_plan(file, device).token_bytes
