"""Reads JSON schemas defensively: they come from clients and may be malformed in any way."""

from collections.abc import Iterator, Mapping
from typing import Any

Schema = Mapping[str, Any]
Tools = Mapping[str, Schema]  # each tool's parameter schema, by its name

TYPE_NAMES = {
    str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object",
    type(None): "null",
}  # fmt: skip
_ADDS_KEYS = {"anyOf", "oneOf", "allOf", "$ref", "patternProperties"}


def as_arguments(parameters: Schema | None) -> Schema:
    """Return a tool's argument schema. If it lists properties, additional ones are off by default."""
    own = parameters or {}
    closed = isinstance(own.get("properties"), dict) and not own.keys() & _ADDS_KEYS
    return {"additionalProperties": not closed, **own, "type": "object"}


def properties(schema: Schema) -> dict[str, Any]:
    return listed if isinstance(listed := schema.get("properties"), dict) else {}


def required(schema: Schema) -> list[str]:
    listed = schema.get("required")
    return [*dict.fromkeys(key for key in listed if isinstance(key, str))] if isinstance(listed, list) else []


def other_values(schema: Schema) -> Any:
    """Return the schema for an object's unlisted keys, or False if it allows none."""
    return True if schema.get("patternProperties") else schema.get("additionalProperties", True)


def members(schema: Schema) -> dict[str, Any]:
    """Return the schema of each key that an object names, required keys first."""
    return {key: other_values(schema) or True for key in required(schema)} | properties(schema)


def merged(first: Any, second: Any) -> Schema:
    """Approximate the intersection of two schemas. Where they share a keyword, `second` wins."""
    first, second = (each if isinstance(each, dict) else {} for each in (first, second))
    both: dict[str, Any] = first | second
    if (ours := properties(first)) and (theirs := properties(second)):
        shared = {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
        both["properties"] = ours | theirs | shared
    if required(first):
        both["required"] = required(first) + required(second)
    return both


def referent(schema: Schema, root: Any) -> Any:
    """Return the target of the schema's `$ref`, or None if it does not point into `root`."""
    start, *path = str(schema.get("$ref")).split("/")
    for key in path:
        if isinstance(root, list):
            root = {str(index): item for index, item in enumerate(root)}
        root = root.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root if start == "#" else None


def types(schema: Any, root: Schema) -> set[str]:
    """Return the JSON types that a schema allows, or an empty set if it names none."""
    return {kind for each in _alternatives(schema, root, set()) for kind in own_types(each)}


def allows(schema: Any, root: Schema, value: bool | None) -> bool:
    return any(
        TYPE_NAMES[type(value)] in own_types(each)
        and each.get("const", value) is value
        and (not isinstance(each.get("enum"), list) or value in each["enum"])
        for each in _alternatives(schema, root, set())
    )


def own_types(schema: Schema) -> list[str]:
    match schema:
        case {"type": str(kind)}:
            return [kind]
        case {"type": list(kinds)}:
            return list(map(str, kinds))
        case {"enum": list(values)}:
            return [TYPE_NAMES[type(value)] for value in values]
        case {"const": value}:
            return [TYPE_NAMES[type(value)]]
    return []


def _alternatives(schema: Any, root: Schema, seen: set[int]) -> Iterator[Schema]:
    if isinstance(schema, dict) and id(schema) not in seen and len(seen) < 200:
        seen.add(id(schema))
        yield schema
        inner = [schema.get(word) for word in ("anyOf", "oneOf", "allOf")]
        for each in [referent(schema, root), *(s for some in inner if isinstance(some, list) for s in some)]:
            yield from _alternatives(each, root, seen)
