"""Each model that embeds or reranks agrees with `transformers`, from our file and from llama.cpp's."""

import json
from functools import cache

import numpy as np
import pytest
import torch

import ringlet
from ringlet.backends.reference.backend import REFERENCE
from ringlet.convert import convert
from ringlet.errors import ContextError, InputError, ModelError
from ringlet.gguf import GGUFFile
from ringlet.text import Tokenizer
from ringlet.text.pooling_prompts import RERANK_TEMPLATE
from tests.models.their_converter import describe
from tests.models.their_encoders import RECORDED
from tests.support import encoders
from tests.support.checkpoints import update_json
from tests.support.encoders import CONTEXT, EMBEDDERS, RERANKERS, save_encoder, tokenizer_of
from tests.support.model_files import (
    FLOAT_TOLERANCE,
    Converted,
    relative_error,
    rewritten,
    tensors_of,
    write_floats,
)

TEXTS = ["The cat sat.", "a", "Café,  北京 or not? " + "so that quick cats sit at home, " * 2 + "no"]
QUERY = "where is the cat?"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def make(name):
        model = save_encoder(name, folder := tmp_path_factory.mktemp("encoder") / name)
        convert(folder, folder / "ours.gguf", type="F32")
        return model, folder

    return make


@pytest.fixture
def load(monkeypatch):
    """Load on the reference back end, so that no kernel is compiled."""
    monkeypatch.setattr("ringlet.llm.loaded_model.open_backend", lambda config: REFERENCE)
    return ringlet.load


def as_they_write_it(name, ours):
    """Remake their file from ours: those of our tensors that they keep, which this checks, and their keys."""
    record, tensors = json.loads(RECORDED.read_text())[name], tensors_of(ours)
    kept = {key: tensors[key].view(theirs[:-1]) for key, theirs in record["tensors"].items()}
    for key, described in describe(kept).items():
        np.testing.assert_allclose(described, record["tensors"][key], rtol=0, atol=2e-4, err_msg=key)
    keys = {key: np.array(x) if isinstance(x, list) else x for key, x in record["keys"].items()}
    keys |= {key: x for key, x in record["keys"].items() if key.endswith("labels")}
    keys |= {key: x for key, x in GGUFFile(ours).metadata.items() if key.startswith("tokenizer.")}
    return write_floats(ours.with_name("theirs.gguf"), keys, kept)


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embeddings_agree_with_transformers(name, made, load):
    model, folder = made(name)
    expected = torch.stack([encoders.expected_embedding(name, model, folder, text) for text in TEXTS])
    for path in folder / "ours.gguf", as_they_write_it(name, folder / "ours.gguf"):
        assert relative_error(expected, load(path).embed(TEXTS, normalize=False)) < FLOAT_TOLERANCE / 4


@pytest.mark.parametrize("name", RERANKERS)
def test_scores_agree_with_transformers(name, made, load, capsys):
    model, folder = made(name)
    ours, documents = folder / "ours.gguf", [text[:60] for text in TEXTS]
    template = GGUFFile(ours).metadata.get(RERANK_TEMPLATE)
    expected = [encoders.expected_score(name, model, QUERY, text, template) for text in documents]
    assert np.ptp(expected) > 0.01
    assert load(ours).rerank(QUERY, documents) == pytest.approx(expected, abs=1e-3)
    theirs = load(as_they_write_it(name, ours)).rerank(QUERY, documents)
    if name == "bert-reranker":  # Their converter drops a layer.
        assert "lacks BERT's pooler" in capsys.readouterr().err
    else:
        assert theirs == pytest.approx(expected, abs=1e-3)


@pytest.mark.targets
@pytest.mark.parametrize("name", ["modern-bert", "gemma-embedding"])
def test_the_cpu_s_kernels_agree_with_transformers(name, made):
    model, folder = made(name)
    expected = torch.stack([encoders.expected_embedding(name, model, folder, text) for text in TEXTS])
    with ringlet.load(folder / "ours.gguf", device="cpu") as loaded:
        assert relative_error(expected, loaded.embed(TEXTS, normalize=False)) < FLOAT_TOLERANCE


@pytest.mark.targets
@pytest.mark.parametrize("name", ["bert-reranker", "modern-bert-reranker"])
def test_triton_s_kernels_agree_with_transformers(name, made, model_backend, monkeypatch):
    monkeypatch.setattr("ringlet.llm.loaded_model.open_backend", lambda config: model_backend)
    (model, folder), documents = made(name), TEXTS[:2]
    expected = [encoders.expected_score(name, model, "cat", text, "") for text in documents]
    with ringlet.load(folder / "ours.gguf") as loaded:
        assert loaded.rerank("cat", documents) == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize("key", ["is_causal", "use_bidirectional_attention"])
def test_a_decoder_s_layers_may_attend_both_ways(key, tmp_path, load):
    model = save_encoder("qwen3-embedding", tmp_path)
    update_json(tmp_path / "config.json", **{key: key != "is_causal"})
    convert(tmp_path, path := tmp_path / "model.gguf", type="F32")
    ids = torch.tensor([tokenizer_of("qwen3-embedding").encode(TEXTS[0]).ids])
    with torch.no_grad():
        states = model(ids, torch.zeros(1, 1, ids.numel(), ids.numel())).last_hidden_state
    embedded = load(path, pooling="mean").embed(TEXTS[:1], normalize=False)
    assert relative_error(states.mean(1), embedded) < FLOAT_TOLERANCE / 4


@pytest.mark.parametrize(("name", "pooling"), [("lfm2", 1), ("qwen35", 1), ("gemma4", 1), ("qwen3", None)])
def test_recurrent_layers_windows_and_generation_are_only_causal(name, pooling, tmp_path, load):
    keys = {f"{name}.attention.causal": False, f"{name}.pooling_type": pooling}
    with pytest.raises(ModelError, match=r"attention\.causal"):
        load(rewritten(Converted(name).write(tmp_path), tmp_path / "both-ways.gguf", keys))


def test_an_encoder_s_texts_are_never_cut_between_steps(made, load):
    model = load(made("bert")[1] / "ours.gguf", max_prefill_tokens=128, context=4096)
    texts = ["cat no " * count for count in (40, 39, 1, 30, 45, 2, 7) * 8]
    alone = {text: model.embed(text) for text in set(texts)}
    torch.testing.assert_close(model.embed(texts), torch.stack([*map(alone.get, texts)]), atol=1e-3, rtol=0)
    assert model._model.context == CONTEXT
    assert model._model.driver.open_engine().occupancy().pages_in_use == 0


@pytest.mark.parametrize("pooling", ["last", "mean", "cls"])
def test_a_decoder_s_text_is_pooled_across_steps(pooling, made, load):
    model, folder = made("qwen3-embedding")
    ids = np.random.RandomState(0).randint(256, size=300).tolist()
    states = model(torch.tensor([ids])).last_hidden_state[0].detach()
    expected = {"last": states[-1], "mean": states.mean(0), "cls": states[0]}[pooling]
    loaded = load(folder / "ours.gguf", max_prefill_tokens=128, pooling=pooling)
    assert relative_error(expected, loaded.embed([[1, 2], ids], normalize=False)[1]) < FLOAT_TOLERANCE


def test_a_long_text_is_refused_or_cut_before_its_closing_token(made, load):
    model = load(made("bert")[1] / "ours.gguf")
    with pytest.raises(ContextError, match=f"Input 1 has 202 tokens, and the context is {CONTEXT}"):
        model.embed(["cat", "cat " * 200])
    fitting = model.embed("cat " * (CONTEXT - 2))
    for given in "cat " * 200, "cat " * 10**6, " " * 5000 + "cat " * 200, [2, *[5] * 200, 3]:
        torch.testing.assert_close(model.embed([given], truncate=True)[0], fitting)
    reranker = load(made("bert-reranker")[1] / "ours.gguf")
    with pytest.raises(ContextError, match="Document 0, with the query, has 204 tokens"):
        reranker.rerank("no", ["cat " * 200])
    assert reranker.rerank("no", ["cat " * 200], truncate=True) == reranker.rerank("no", ["cat " * 92])


def test_dimensions_are_cut_before_the_vector_is_normalized(made, load):
    model = load(made("bert")[1] / "ours.gguf")
    whole = model.embed("cat", normalize=False)
    torch.testing.assert_close(model.embed("cat", dimensions=8), whole[:8] / whole[:8].norm())
    assert model.embed([]).shape == (0, 64)
    with pytest.raises(InputError, match="from 1 to 64"):
        model.embed("cat", dimensions=65)


def test_a_model_says_what_it_can_do(made, load):
    embedder, reranker = (load(made(name)[1] / "ours.gguf") for name in ("bert", "bert-reranker"))
    for call in embedder.generate, lambda text: embedder.rerank(text, [text]):
        with pytest.raises(InputError, match="It can embed texts"):
            call("cat")
    with pytest.raises(InputError, match="It can rerank documents"):
        reranker.embed("cat")


@pytest.mark.parametrize("text", ["the cat  sat at that", "é北 京?cat", "catsat,yesno"])
def test_unigram_splits_as_the_checkpoint_does(text, made):
    tokenizer = Tokenizer(GGUFFile(made("xlm-r")[1] / "ours.gguf").metadata)
    assert tokenizer.encode(text) + tokenizer.eos_ids == tokenizer_of("xlm-r").encode(text).ids
    assert tokenizer.encode(f"  {text} ") == tokenizer.encode(text)
    assert 2 not in tokenizer.encode_without_bos("a </s> b", controls=False)


def test_a_pooling_that_gguf_cannot_hold_is_refused(tmp_path):
    save_encoder("bert", tmp_path)
    update_json(tmp_path / "1_Pooling/config.json", pooling_mode_max_tokens=True)
    with pytest.raises(ModelError, match=r"mean_tokens \+ max_tokens"):
        convert(tmp_path, tmp_path / "out.gguf", type="F32")
