"""Plainer ways to show tools, for templates that fail on a valid schema. Calls are held to the original."""

import json
from collections.abc import Callable
from typing import Any

from ringlet.text.grammar import schemas
from ringlet.text.grammar.schemas import Schema

Listing = list[dict[str, Any]]


def simplified_tools(tools: Listing) -> list[Listing]:
    """The one that loses least comes first."""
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
    """gpt-oss's template takes the default of a choice for a string."""
    if (schema.get("enum") or schema.get("oneOf")) and not isinstance(schema.get("default", ""), str):
        return {**schema, "default": json.dumps(schema["default"], ensure_ascii=False)}
    return schema


def _described(schema: Schema) -> Schema:
    """One type, and all else in words."""
    kind = next((kind for kind in schemas.own_types(schema) if kind != "null"), "string")
    rest = {word: value for word, value in schema.items() if word != "description"}
    said = "" if rest == {"type": kind} else f" {json.dumps(rest, ensure_ascii=False)}"
    return {"type": kind, "description": f"{schema.get('description') or ''}{said}".strip()}
