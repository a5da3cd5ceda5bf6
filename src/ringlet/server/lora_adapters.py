"""llama-server's /lora-adapters, which lists the adapters and sets their scales for later requests."""

from pydantic import TypeAdapter

from ringlet.llm.options import resolve_lora_scales
from ringlet.server.body import parse_json
from ringlet.server.dialects.errors import HttpError
from ringlet.server.dialects.request import Items, Json, LoraChoice, scales_by_id
from ringlet.server.service import ModelService

LORA_ROUTE = "/lora-adapters"
SET_SCALES = f"POST {LORA_ROUTE}"  # its name for `EngineClient.query`, where the path alone is the GET

_CHOICES = TypeAdapter(Items[LoraChoice])


def list_adapters(service: ModelService) -> list[Json]:
    adapters = zip(service.model.adapter_paths, service.model.lora_scales, strict=True)
    return [
        {"id": id, "path": path.name.encode(errors="replace").decode(), "scale": scale}
        for id, (path, scale) in enumerate(adapters)
    ]


def set_scales(service: ModelService, body: bytes) -> Json:
    if service.is_replica:
        raise HttpError(501, f"{SET_SCALES} would reach only one replica; send lora with each request.")
    chosen = scales_by_id(_CHOICES.validate_python(parse_json(body)))
    service.model.lora_scales = resolve_lora_scales(chosen, len(service.model.lora_scales))
    return {"success": True}
