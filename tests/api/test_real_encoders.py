"""Real embedding models and a real reranker from the hub, by name, beside `transformers`."""

import pytest
import torch
import transformers

import ringlet
from ringlet.hub import locate_checkpoint

pytestmark = pytest.mark.targets

TEXTS = ["query: How many people live in Berlin?", "Café naïve, 北京 한국어!", "Cats sleep a lot. " * 30]


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
@torch.no_grad()
def test_embeddings_are_those_of_transformers(name):
    folder = locate_checkpoint(name)
    encode, oracle = (x.from_pretrained(folder) for x in (transformers.AutoTokenizer, transformers.AutoModel))
    expected = [oracle(**encode(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in TEXTS]
    with ringlet.load(name) as model:
        assert torch.cosine_similarity(model.embed(TEXTS), torch.stack(expected)).min() > 0.999


@torch.no_grad()
def test_the_cross_encoder_s_scores_are_those_of_transformers():
    folder = locate_checkpoint(name := "cross-encoder/ms-marco-MiniLM-L6-v2")
    query, documents = TEXTS[0], ["Berlin has 3,520,031 inhabitants.", "Berlin has museums.", TEXTS[2]]
    encode = transformers.AutoTokenizer.from_pretrained(folder)
    oracle = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    expected = oracle(**encode([query] * 3, documents, padding=True, return_tensors="pt")).logits[:, 0]
    with ringlet.load(name) as model:
        assert model.rerank(query, documents) == pytest.approx(expected.tolist(), abs=0.01)
