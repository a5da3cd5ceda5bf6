"""Reads JSON schemas defensively: they come from clients and may be malformed in any way."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]
Tools = Mapping[str, Schema]  # each tool's parameter schema, by its name

TYPE_NAMES = {
    str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object",
    type(None): "null",
}  # fmt: skip
TYPES = list(TYPE_NAMES.values())
_ADDS_KEYS = {"anyOf", "oneOf", "allOf", "$ref", "patternProperties"}
_MAX_VISITS = 200  # subschemas that one question looks at, since a reply's parser asks inside a step


def as_arguments(parameters: Schema) -> Schema:
    """Return a tool's argument schema. If it lists properties, additional ones are off by default."""
    closed = isinstance(parameters.get("properties"), dict) and not parameters.keys() & _ADDS_KEYS
    own = {"additionalProperties": not closed, **parameters, "type": "object"}
    if own["additionalProperties"] is False and not parameters.keys() & _ADDS_KEYS:
        own["properties"] = dict.fromkeys(required(own), True) | properties(own)
    return own


def properties(schema: Schema) -> dict[str, Any]:
    return listed if isinstance(listed := schema.get("properties"), dict) else {}


def required(schema: Schema) -> list[str]:
    listed = schema.get("required")
    return [*dict.fromkeys(key for key in listed if isinstance(key, str))] if isinstance(listed, list) else []


def canonical(value: Any) -> Hashable:
    """Return a key that is equal for equal JSON values: 1 is 1.0, but not true."""
    if isinstance(value, dict):
        return frozenset((key, canonical(item)) for key, item in value.items())
    return tuple(map(canonical, value)) if isinstance(value, list) else (isinstance(value, bool), value)


def referent(schema: Schema, root: Any) -> Any:
    """Return the target of the schema's `$ref`, or None if it does not point into `root`."""
    if not isinstance(reference := schema.get("$ref"), str):
        return None
    start, _, fragment = reference.partition("#")
    if start and start != root.get("$id"):
        root = next((each for each in _definitions(root) if each.get("$id") == start), None)
    if root is None:
        return None
    anchor, *path = unquote(fragment).split("/")
    if anchor:
        return next(
            (d for d in _definitions(root) if d.get("$anchor") == anchor or d.get("$id") == reference), None
        )
    for key in path:
        if isinstance(root, list):
            root = {str(index): item for index, item in enumerate(root)}
        root = root.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root


def argument_types(root: Schema, key: str) -> set[str]:
    """Return the JSON types that a tool's parameters allow for the argument `key`."""
    visits = iter(range(_MAX_VISITS))

    def allowed(schema: Any, key: str | None) -> set[str]:
        """Return the types of the schema's values or, with a `key`, of that member of theirs."""
        if not isinstance(schema, dict) or next(visits, None) is None:
            return set() if schema is False else set(TYPES)
        if schema.get("not") in (True, {}):  # as zod writes `undefined`
            return set()
        if key is None:
            kinds = set(own_types(schema)) & set(TYPES) or set(TYPES)
            kinds |= {"integer"} if "number" in kinds else set()
        else:
            others = True if schema.get("patternProperties") else schema.get("additionalProperties")
            kinds = allowed(properties(schema).get(key, others), None)
        for part in [referent(schema, root), *_listed(schema, "allOf")]:
            kinds &= allowed(part, key)
        for options in filter(None, [_listed(schema, "anyOf"), _listed(schema, "oneOf")]):
            kinds &= set().union(*(allowed(option, key) for option in options[:_MAX_VISITS]))
        return kinds

    return allowed(root, key)


def own_types(schema: Schema) -> list[str]:
    match schema:
        case {"const": value}:
            return [TYPE_NAMES[type(value)]]
        case {"enum": list(values)} if not isinstance(schema.get("type"), str):
            return [TYPE_NAMES[type(value)] for value in values]
        case {"type": str(kind)}:
            return [kind]
        case {"type": list(kinds)}:
            return list(map(str, kinds))
    return []


def _listed(schema: Schema, word: str) -> list[Any]:
    return listed if isinstance(listed := schema.get(word), list) else []


def _definitions(root: Schema) -> Iterator[Schema]:
    for word in "$defs", "definitions":
        if isinstance(named := root.get(word), dict):
            yield from (each for each in named.values() if isinstance(each, dict))
