"""The routes that embed and rerank: OpenAI's, llama-server's, Ollama's, Jina's and Cohere's, and TEI's."""

import time
from base64 import b64encode
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import AliasChoices, Field
from pydantic_core import to_json
from starlette.responses import Response

from ringlet.errors import ContextError, InputError
from ringlet.llm.pooling import PoolingBatch, check_dimensions, normalized, relevance
from ringlet.server.dialects.errors import HttpError
from ringlet.server.dialects.request import Integer, Items, Json, StrictModel
from ringlet.server.service import ModelService

MAX_INPUTS = 2048  # in one request, as OpenAI allows
Inputs = str | Items[str] | Items[Integer] | Items[Items[Integer]]


class PoolingCall(NamedTuple):
    batch: PoolingBatch
    answer: Callable[[np.ndarray], Any]  # makes the response's JSON from the batch's outputs

    def response(self) -> Response:
        """Write the JSON with pydantic, which formats floats many times as fast as `json`."""
        return Response(
            to_json(self.answer(self.batch.outputs), inf_nan_mode="null"), media_type="application/json"
        )


class EmbeddingsBody(StrictModel):
    input: Annotated[Inputs, Field(validation_alias=AliasChoices("input", "content"))]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Integer | None = None
    truncate: bool | None = None
    embd_normalize: Annotated[Integer, Field(ge=-1, le=64)] = 2

    def call(self, service: ModelService, answer: Callable[[np.ndarray, int], Any]) -> PoolingCall:
        """`answer` gets the finished vectors, and the number of tokens."""
        given: Any = self.input
        is_one = isinstance(given, str) or (given and isinstance(given[0], int))
        inputs = _counted([given] if is_one else given)
        batch = service.model.embedding_batch(inputs, truncate=bool(self.truncate))
        check_dimensions(self.dimensions, service.model.output_width)
        return PoolingCall(batch, lambda rows: answer(self._scaled(rows[:, : self.dimensions]), batch.tokens))

    def _scaled(self, vectors: np.ndarray) -> np.ndarray:
        """Apply llama-server's norms: none for -1, the range of an int16 for 0, and else that p-norm."""
        if self.embd_normalize == 0:
            return np.asarray(normalized(vectors, np.inf) * 32760)
        return normalized(vectors, self.embd_normalize) if self.embd_normalize > 0 else vectors


class OllamaPrompt(StrictModel):
    prompt: str


class Document(StrictModel):
    text: str


class RerankBody(StrictModel):
    query: str
    documents: Annotated[Items[str | Document], Field(validation_alias=AliasChoices("documents", "texts"))]
    top_n: Annotated[Integer, Field(ge=0)] | None = None
    return_documents: Annotated[
        bool | None, Field(validation_alias=AliasChoices("return_documents", "return_text"))
    ] = None
    raw_scores: bool | None = None
    truncate: bool | None = None


def openai_embeddings(service: ModelService, body: Json) -> PoolingCall:
    request = EmbeddingsBody.model_validate(body)

    def encoded(vector: np.ndarray) -> object:
        as_text = request.encoding_format == "base64"
        return b64encode(vector.astype("<f4").tobytes()).decode() if as_text else vector.tolist()

    def answer(vectors: np.ndarray, tokens: int) -> Json:
        data = [{"object": "embedding", "index": i, "embedding": encoded(x)} for i, x in enumerate(vectors)]
        return _listing(service, tokens) | {"data": data}

    return request.call(service, answer)


def llama_embeddings(service: ModelService, body: Json) -> PoolingCall:
    def answer(vectors: np.ndarray, tokens: int) -> list[Json]:
        return [{"index": index, "embedding": [vector]} for index, vector in enumerate(vectors.tolist())]

    return EmbeddingsBody.model_validate(body).call(service, answer)


def ollama_embed(service: ModelService, body: Json) -> PoolingCall:
    started = time.monotonic_ns()

    def answer(vectors: np.ndarray, tokens: int) -> Json:
        times = {"total_duration": time.monotonic_ns() - started, "load_duration": 0}
        return {"model": service.name, "embeddings": vectors.tolist(), "prompt_eval_count": tokens, **times}

    if not body.get("input"):  # Clients send no input to have a model loaded.
        return PoolingCall(service.model.embedding_batch([], truncate=False), lambda none: answer(none, 0))
    return _ollama_body(body).call(service, answer)


def ollama_embeddings(service: ModelService, body: Json) -> PoolingCall:
    request = _ollama_body(body | {"input": OllamaPrompt.model_validate(body).prompt, "embd_normalize": -1})
    return request.call(service, lambda vectors, tokens: {"embedding": vectors[0].tolist()})


def _ollama_body(body: Json) -> EmbeddingsBody:
    return EmbeddingsBody.model_validate(body | {"truncate": body.get("truncate") is not False})


def rerank(service: ModelService, body: Json) -> PoolingCall:
    """Answer as TEI does if the body has `texts`, and else as Jina and Cohere do."""
    request, is_tei = RerankBody.model_validate(body), "documents" not in body
    texts = [each if isinstance(each, str) else each.text for each in _counted(request.documents)]
    batch = service.model.reranking_batch(request.query, texts, truncate=bool(request.truncate))
    raw = not is_tei if request.raw_scores is None else request.raw_scores

    def result(index: int, score: float) -> Json:
        text = {"text": texts[index]} if request.return_documents else {}
        if is_tei:
            return {"index": index, "score": score, **text}
        return {"index": index, "relevance_score": score} | ({"document": text} if text else {})

    def answer(logits: np.ndarray) -> Json | list[Json]:
        ranked = sorted(enumerate(relevance(logits, probabilities=not raw)), key=lambda each: -each[1])
        results = [result(*each) for each in ranked[: request.top_n]]
        return results if is_tei else _listing(service, batch.tokens) | {"results": results}

    return PoolingCall(batch, answer)


def _counted(inputs: Sequence[Any]) -> Sequence[Any]:
    if not 0 < len(inputs) <= MAX_INPUTS:
        raise InputError(f"The request has {len(inputs):,} texts; send from 1 to {MAX_INPUTS:,}.")
    return inputs


def _listing(service: ModelService, tokens: int) -> Json:
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": service.name, "usage": usage}


OLLAMA_EMBEDDING_ROUTES = {"/api/embed": ollama_embed, "/api/embeddings": ollama_embeddings}
POOLING_ROUTES: dict[str, Callable[[ModelService, Json], PoolingCall]] = {
    "/v1/embeddings": openai_embeddings,
    **dict.fromkeys(("/embedding", "/embeddings"), llama_embeddings),
    **dict.fromkeys(("/v1/rerank", "/rerank", "/v1/reranking", "/reranking"), rerank),
    **OLLAMA_EMBEDDING_ROUTES,
}


def prepare(route: str, service: ModelService, body: Json) -> PoolingCall:
    """Check and tokenize a request; call it off the event loop."""
    try:
        return POOLING_ROUTES[route](service, body)
    except ContextError as error:  # The usual wording, by which agents compact a chat, names no input.
        raise HttpError(400, str(error)) from None
