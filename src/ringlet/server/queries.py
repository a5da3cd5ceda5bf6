"""The routes that answer without running the model."""

from collections.abc import Callable
from dataclasses import asdict
from functools import cache

from ringlet.hub.catalog import Entry
from ringlet.server import ollama_models
from ringlet.server.dialects import Chat, Dialect, Messages
from ringlet.server.dialects.request import Integer, Items, Json, StrictModel
from ringlet.server.lora_adapters import LORA_ROUTE, list_adapters
from ringlet.server.service import ModelService
from ringlet.text import TokenLimit

COUNTING_LIMIT = TokenLimit(1 << 21)  # not the context: clients count tokens to decide what to truncate


class TokenizeBody(StrictModel):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(StrictModel):
    tokens: Items[Integer]


def tokenize(service: ModelService, body: Json) -> Json:
    request, tokenizer = TokenizeBody.model_validate(body), service.model.tokenizer
    ids = tokenizer.encode_without_bos(request.content, controls=request.parse_special, limit=COUNTING_LIMIT)
    if request.add_special:
        ids = (ids if ids[:1] == tokenizer.bos_ids else tokenizer.bos_ids + ids) + tokenizer.eos_ids

    @cache
    def with_piece(token: int) -> Json:
        spelling = tokenizer.vocabulary.bytes_of(token)
        try:
            return {"id": token, "piece": spelling.decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(spelling)}

    return {"tokens": [*map(with_piece, ids)] if request.with_pieces else ids}


def detokenize(service: ModelService, body: Json) -> Json:
    return {"content": service.model.tokenizer.decode(DetokenizeBody.model_validate(body).tokens)}


def apply_template(service: ModelService, body: Json) -> Json:
    return {"prompt": service.model.tokenizer.decode(_prompt(service, Chat, body))}


def count_tokens(service: ModelService, body: Json) -> Json:
    return {"input_tokens": len(_prompt(service, Messages, body))}


def _prompt(service: ModelService, dialect: type[Dialect], body: Json) -> list[int]:
    return list(service.tasks(dialect(body, service.name).to_request(), COUNTING_LIMIT)[0].prompt.ids)


def health(service: ModelService) -> Json:
    return {"status": "ok"}


def model(service: ModelService) -> Json:
    """Describe the model. The context length appears under each name that clients look for."""
    context = service.model.context
    meta = {"n_ctx": context, "n_vocab": len(service.model.tokenizer.vocabulary)}
    sizes = {"context_length": context, "max_model_len": context, "meta": meta}
    return {"id": service.name, "object": "model", "created": service.started, "owned_by": "ringlet", **sizes}


def models(service: ModelService) -> Json:
    return {"object": "list", "data": [model(service)]}


def props(service: ModelService) -> Json:
    model = service.model
    sampling = asdict(model.generation_params(service.config.options).sampling)
    return {
        "default_generation_settings": {"n_ctx": model.context, "params": sampling},
        "total_slots": service.slots,
        "model_alias": service.name,
        "model_path": model.path.name.encode(errors="replace").decode(),
        "hardware": model.hardware,
        "chat_template": model.chat_format.source,
        "modalities": {"vision": model.sees_pictures, "audio": False},
        "is_sleeping": service.worker.asleep,
    }


def slots(service: ModelService) -> list[Json]:
    """Requests share one KV cache and own no slot, so the first slots stand for those that are running."""
    running, context = service.occupancy().requests_running, service.model.context
    return [{"id": id, "n_ctx": context, "is_processing": id < running} for id in range(service.slots)]


def ollama_version(service: ModelService) -> Json:
    return {"version": ollama_models.API_VERSION}


def ollama_tags(service: ModelService) -> Json:
    return {"models": [ollama_models.listing(_entry(service))]}


def ollama_ps(service: ModelService) -> Json:
    running = ollama_models.running(_entry(service), service.model.context, service.model.gpu_layers)
    return {"models": [] if service.worker.asleep else [running]}


def ollama_show(service: ModelService, body: Json) -> Json:
    return ollama_models.show(_entry(service), service.model.context)


def _entry(service: ModelService) -> Entry:
    projector = service.model.projector
    flag = f"--mmproj={projector.path}" if projector else "--no-mmproj"
    return Entry(service.name, "preset", service.model.path, (flag,))


HEALTH_ROUTES = "/health", "/v1/health"
GETS: dict[str, Callable[[ModelService], Json | list[Json]]] = {
    **dict.fromkeys(HEALTH_ROUTES, health),
    "/v1/models": models,
    "/models": models,
    "/v1/models/{name:path}": model,
    "/props": props,
    "/slots": slots,
    LORA_ROUTE: list_adapters,
    "/api/version": ollama_version,
    "/api/tags": ollama_tags,
    "/api/ps": ollama_ps,
}
POSTS: dict[str, Callable[[ModelService, Json], Json]] = {
    "/tokenize": tokenize,
    "/detokenize": detokenize,
    "/apply-template": apply_template,
    "/api/show": ollama_show,
    "/v1/messages/count_tokens": count_tokens,
}
