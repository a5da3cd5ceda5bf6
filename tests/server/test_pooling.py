"""The routes that embed and rerank, on tiny random BERTs."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ringlet.convert import convert
from tests.support.encoders import CONTEXT, expected_embedding, expected_score, save_encoder
from tests.support.serving import HELLO, serving, wait_until

TEXTS = ["The cat sat.", "no", "yes, at the cat?"]


def converted(name, factory):
    model = save_encoder(name, folder := factory.mktemp("pooling"))
    convert(folder, folder / "model.gguf", type="F32")
    return model, folder


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    model, folder = converted("bert", tmp_path_factory)
    with serving(folder / "model.gguf", warm_up=True) as served:
        served.path = folder / "model.gguf"
        served.raw = np.stack([expected_embedding("bert", model, folder, text) for text in TEXTS])
        yield served


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    model, folder = converted("bert-reranker", tmp_path_factory)
    with serving(folder / "model.gguf") as served:
        served.scores = [expected_score("bert-reranker", model, "cat", text, "") for text in TEXTS]
        yield served


def unit(vectors, order=2):
    return vectors / np.linalg.norm(vectors, order, axis=-1, keepdims=True)


def assert_close(given, expected):
    np.testing.assert_allclose(given, expected, rtol=0, atol=3e-3 * np.abs(expected).max())


def test_the_official_client_gets_vectors_in_both_encodings(embedder):
    client = embedder.openai.with_options(_extra_kwargs={"_strict_response_validation": False})
    for options in {}, {"encoding_format": "float"}:  # Left alone, the client asks for base64.
        reply = client.embeddings.create(model="any", input=TEXTS, dimensions=40, **options)
        assert_close([each.embedding for each in reply.data], unit(embedder.raw[:, :40]))
        assert ([each.index for each in reply.data], reply.usage.prompt_tokens) == ([0, 1, 2], 17)


def test_ids_are_taken_as_they_are(embedder):
    ids = embedder.post("/tokenize", content=TEXTS[0], add_special=True).json()["tokens"]
    for given in TEXTS[0], ids, [ids]:
        (only,) = embedder.post("/v1/embeddings", input=given).json()["data"]
        assert_close(only["embedding"], unit(embedder.raw[0]))


def test_llama_server_s_route_has_its_shape_and_norms(embedder):
    raw = embedder.raw
    for norm, expected in {-1: raw, 0: 32760 * unit(raw, np.inf), 1: unit(raw, 1)}.items():
        reply = embedder.post("/embedding", content=TEXTS, embd_normalize=norm).json()
        assert_close([each["embedding"] for each in reply], expected[:, None])


def test_ollama_s_client_gets_vectors_and_cuts_long_texts(embedder):
    client = embedder.ollama
    reply = client.embed("any", [*TEXTS, "cat " * 200])
    assert_close(reply.embeddings[:3], unit(embedder.raw))
    assert reply.prompt_eval_count == 17 + CONTEXT
    assert_close(client.embeddings("any", TEXTS[0]).embedding, embedder.raw[0])
    assert (client.embed("any").embeddings, client.show("any").capabilities) == ([], ["embedding"])


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (
            "/v1/embeddings",
            {"input": ["a", "cat " * 99]},
            f"Input 1 has 101 tokens, and the context is {CONTEXT}",
        ),
        ("/v1/embeddings", {"input": []}, "has 0 texts"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "from 1 to 2,048"),
        ("/v1/embeddings", {"input": [[5], []]}, "Input 1 is empty"),
        ("/v1/embeddings", {"input": [5, 90_000]}, "id outside 0 to 319"),
        ("/v1/embeddings", {"input": [5, -1]}, "id outside 0 to 319"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "from 1 to 64"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/api/embed", {"input": "cat " * 99, "truncate": False}, "Input 0 has 101 tokens"),
        ("/v1/rerank", {"query": "a", "documents": ["a"]}, "It can embed texts"),
        ("/v1/chat/completions", {"messages": HELLO}, "It can embed texts"),
    ],
)
def test_bad_requests_are_refused_with_their_cause(embedder, path, body, cause):
    reply = embedder.post(path, **body)
    assert reply.status_code == 400
    assert cause in reply.text


def test_a_model_that_generates_does_not_embed(served):
    reply = served.post("/v1/embeddings", input="a")
    assert (reply.status_code, "It can generate text" in reply.text) == (400, True)


def test_requests_that_overlap_get_their_own_vectors(embedder):
    def ask(index):
        reply = embedder.post("/v1/embeddings", input=[TEXTS[index], "cat " * 99] * 30, truncate=True)
        return [each["embedding"] for each in reply.json()["data"][::2]]

    with ThreadPoolExecutor(3) as threads:
        assert_close([*threads.map(ask, range(3))], unit(embedder.raw)[:, None].repeat(30, 1))
    embedder.wait_until_idle()


def test_a_sleeping_model_wakes_to_embed(embedder):
    with serving(embedder.path, idle_seconds=0.01) as served:
        wait_until(lambda: served.service.worker.asleep)
        assert_close(served.post("/embedding", content="no").json()[0]["embedding"][0], unit(embedder.raw[1]))


def test_reranking_gives_the_best_first(reranker):
    documents = [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]]
    reply = reranker.post("/v1/rerank", query="cat", documents=documents, top_n=2, return_documents=True)
    assert reply.json()["results"] == [
        {
            "index": index,
            "relevance_score": pytest.approx(reranker.scores[index], abs=2e-3),
            "document": {"text": TEXTS[index]},
        }
        for index in np.argsort(reranker.scores)[:0:-1]
    ]


def test_tei_s_form_gives_probabilities(reranker):
    assert reranker.post("/rerank", query="cat", texts=TEXTS).json() == [
        {"index": index, "score": pytest.approx(1 / (1 + math.exp(-reranker.scores[index])), abs=1e-3)}
        for index in np.argsort(reranker.scores)[::-1]
    ]
