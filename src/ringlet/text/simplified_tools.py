"""Simplifies tool schemas for templates that fail on valid ones. The grammar still enforces the original."""

import json
from collections.abc import Callable
from typing import Any

from ringlet.text.grammar import schemas
from ringlet.text.grammar.schemas import Schema

Listing = list[dict[str, Any]]


def simplified_tools(tools: Listing) -> list[Listing]:
    """Return simplified versions of `tools`, the least lossy first."""
    return [[_with_parameters(tool, change) for tool in tools] for change in (_default_as_text, _described)]


def _with_parameters(tool: dict[str, Any], change: Callable[[Schema], Schema]) -> dict[str, Any]:
    root = tool["function"]["parameters"]
    changed = {
        key: change(schema if isinstance(schema, dict) else {})
        for key, schema in schemas.properties(root).items()
    }
    parameters = root | {"properties": changed, "required": schemas.required(root)}
    return tool | {"function": tool["function"] | {"parameters": parameters}}


def _default_as_text(schema: Schema) -> Schema:
    """Turn an enum's default into a string, which gpt-oss's template assumes it is."""
    if (schema.get("enum") or schema.get("oneOf")) and not isinstance(schema.get("default", ""), str):
        return {**schema, "default": json.dumps(schema["default"], ensure_ascii=False)}
    return schema


def _described(schema: Schema) -> Schema:
    """Reduce a schema to one type, and move its other keywords into the description."""
    kind = next((kind for kind in schemas.own_types(schema) if kind != "null"), "string")
    rest = {word: value for word, value in schema.items() if word != "description"}
    said = "" if rest == {"type": kind} else f" {json.dumps(rest, ensure_ascii=False)}"
    return {"type": kind, "description": f"{schema.get('description') or ''}{said}".strip()}
