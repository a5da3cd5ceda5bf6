"""Resolves a schema's references, intersections and unions into a graph of simple forms.

Objects and arrays are taken apart, so that a grammar can lay them out in its own way. The rest is left to
llguidance.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ringlet.text.grammar import schemas
from ringlet.text.grammar.enforceable import is_contradiction, schema_error
from ringlet.text.grammar.schemas import Schema

_REFERENCE = '"$ref"'
_OPAQUE = {"object": {"patternProperties", "minProperties", "maxProperties"}, "array": {"prefixItems"}}
# The expansion budget, in characters of schema visited. Nested unions would otherwise grow exponentially.
_MIN_BUDGET, _MAX_GROWTH, _MAX_BUDGET = 1 << 16, 256, 1 << 25


@dataclass
class Choice:
    options: list[str]


@dataclass
class Object:
    members: dict[str, str]  # required keys first
    required: int  # how many are required
    others: str  # the values of unlisted keys


@dataclass
class Array:
    item: str
    low: int
    high: int | None


@dataclass
class Constants:
    values: list[Any]


@dataclass
class Leaf:
    kinds: list[str]
    parts: list[Schema]  # A value fits them all.
    schema: Schema  # the same, for llguidance


Form = Choice | Object | Array | Constants | Leaf


class SchemaGraph:
    """The forms of an `enforceable` schema. Each is named by its schema's hash, so tools share its rule.

    With `flat_root`, the root is taken apart even if that loses keywords. Losses are added to `dropped`.
    """

    def __init__(self, schema: Schema, dropped: list[str], *, flat_root: bool = False) -> None:
        self.schema, self.dropped, text = schema, dropped, json.dumps(schema)
        self._definitions, self._scope = schema.get("$defs", {}), _digest(text)
        self._budget = min(_MIN_BUDGET + _MAX_GROWTH * len(text), _MAX_BUDGET)
        self._pending: dict[str, tuple[list[Schema], bool]] = {}
        self.forms: dict[str, Form] = {}
        self.root = self._node([{word: schema[word] for word in schema if word != "$defs"}], flat_root)
        while self._pending:
            node = next(iter(self._pending))
            self.forms[node] = self._form(*self._pending[node])
            del self._pending[node]
        self._inhabited = self._find_inhabited()

    def rule(self, node: str) -> str:
        """Return a node's name in Lark. Past the budget its rule may differ from another tool's."""
        return f"json_{node}" + self._scope * (self._budget < 0)

    def admits(self, node: str) -> bool:
        return node in self._inhabited

    def alternatives(self, node: str) -> list[str]:
        """Return the nodes, none a `Choice`, that a value of `node` may fit."""
        seen, pending = {node: None}, [node]
        while pending:
            if isinstance(form := self.forms[pending.pop()], Choice):
                pending += (fresh := [o for o in form.options if o not in seen and self.admits(o)])
                seen |= dict.fromkeys(fresh)
        return [each for each in seen if self.admits(each) and not isinstance(self.forms[each], Choice)]

    def _node(self, parts: Sequence[Any], flat: bool = False) -> str:
        """Return the node for the intersection of `parts`."""
        distinct = {json.dumps(part): part for part in self._flattened(parts, set()) if part}
        text = "".join(distinct) + "flat" * flat
        self._budget -= len(text)
        if (node := _digest(text + self._scope * (_REFERENCE in text))) not in self.forms:
            self._pending.setdefault(node, (list(distinct.values()), flat))
        return node

    def _flattened(self, parts: Sequence[Any], seen: set[str]) -> Iterator[Schema]:
        for part in parts:
            if not isinstance(part, dict):
                yield {} if part else {"enum": []}
                continue
            yield {word: value for word, value in part.items() if word not in ("$ref", "allOf")}
            if (reference := part.get("$ref")) and reference not in seen:
                seen.add(reference)
                yield from self._flattened([self._definitions[reference.rpartition("/")[2]]], seen)
            yield from self._flattened(part.get("allOf", []), seen)

    def _form(self, parts: list[Schema], flat: bool) -> Form:
        kinds = [kind for kind in schemas.TYPES if all(_allows(part, kind) for part in parts)]
        if self._budget < 0 and not flat:
            return self._leaf(kinds, parts)
        for at, part in enumerate(parts):
            if "anyOf" in part:
                rest = [*parts[:at], {word: part[word] for word in part if word != "anyOf"}, *parts[at + 1 :]]
                if self._budget < 0:
                    self.dropped.append("a union that has too many combinations")
                    return Choice([self._node(rest, flat)])
                return Choice([self._node([*rest, option], flat) for option in part["anyOf"]])
        if not flat and any("enum" in part for part in parts):
            return Constants(self._constants(kinds, parts))
        groups: list[list[str]] = [[kind] for kind in ("string", "object", "array") if kind in kinds]
        groups += filter(None, [[kind for kind in kinds if [kind] not in groups]])
        if len(groups) != 1:
            return Choice([self._node([*parts, {"type": group}], flat) for group in groups])
        opaque = {word for part in parts for word in part} & {"enum", *_OPAQUE.get(kinds[0], ())}
        if kinds[0] not in _OPAQUE or (opaque and not flat):
            return self._leaf(kinds, parts)
        self.dropped += [f"{word} among its parameters" for word in sorted(opaque)]
        return self._object(parts) if kinds == ["object"] else self._array(parts)

    def _object(self, parts: list[Schema]) -> Object:
        def values(key: str | None) -> str:
            return self._node([part.get("properties", {}).get(key, _others(part)) for part in parts])

        required = dict.fromkeys(key for part in parts for key in part.get("required", []))
        keys = required | dict.fromkeys(key for part in parts for key in part.get("properties", {}))
        return Object({key: values(key) for key in keys}, len(required), values(None))

    def _array(self, parts: list[Schema]) -> Array:
        low = max(part.get("minItems", 0) for part in parts)
        high = min((part["maxItems"] for part in parts if "maxItems" in part), default=None)
        return Array(self._node([part.get("items", True) for part in parts]), low, high)

    def _constants(self, kinds: list[str], parts: list[Schema]) -> list[Any]:
        first, *others = ({schemas.canonical(v): v for v in part["enum"]} for part in parts if "enum" in part)
        values = [v for key, v in first.items() if _kind(v) in kinds and all(key in each for each in others)]
        if rest := [part for part in parts if part.keys() - {"enum", "type"}]:
            rest = [{word: part[word] for word in part if word != "enum"} for part in rest]
            values = [
                v for v in values if not is_contradiction(schema_error(self._whole([{"const": v}, *rest])))
            ]
        return values

    def _leaf(self, kinds: list[str], parts: list[Schema]) -> Form:
        """Leave the intersection to llguidance. If that fails, try each part in turn, then its structure."""
        typed: Schema = {"type": kinds}
        parts = [own for part in parts if (own := {word: part[word] for word in part if word != "type"})]
        error = schema_error(self._whole([typed, *parts])) if parts else ""
        if not kinds or is_contradiction(error):
            return Choice([])
        if error and kinds == ["object"] and not any("anyOf" in part for part in parts):
            self.dropped.append(f"an object's patternProperties and counts ({error})")
            return self._object(parts)
        if error:
            self.dropped.append(f"some keywords that do not compile together ({error})")
            candidates, parts = parts, []
            for part in candidates:
                parts += [part] * (not schema_error(self._whole([typed, *parts, part])))
        return Leaf(kinds, parts, self._whole([typed, *parts]))

    def _whole(self, parts: list[Schema]) -> Schema:
        refers = _REFERENCE in json.dumps(parts)
        return {"allOf": parts} | ({"$defs": self._definitions} if refers else {})

    def _find_inhabited(self) -> set[str]:
        """Return the nodes that some finite value fits. A grammar must not lead into any other."""
        missing: dict[str, int] = {}  # how many more of a node's children must be inhabited
        parents = defaultdict[str, list[str]](list)
        for node, form in self.forms.items():
            match form:
                case Choice(children):
                    missing[node] = 1
                case Object(members, required):
                    children, missing[node] = list(members.values())[:required], required
                case Array(item, low, high):
                    children, missing[node] = [item], 2 if high is not None and low > high else min(low, 1)
                case _:
                    children, missing[node] = [], int(form == Constants([]))
            for child in children:
                parents[child].append(node)
        inhabited = [node for node, count in missing.items() if not count]
        for node in inhabited:
            for parent in parents[node]:
                missing[parent] -= 1
                inhabited += [parent] * (missing[parent] == 0)
        return set(inhabited)


def _allows(part: Schema, kind: str) -> bool:
    named = [part["type"]] if isinstance(part.get("type"), str) else part.get("type", schemas.TYPES)
    return kind in named or (kind == "integer" and "number" in named)


def _kind(value: Any) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else schemas.TYPE_NAMES[type(value)]


def _others(part: Schema) -> Any:
    """Return the schema for an object's unlisted keys, whichever pattern they match."""
    others = part.get("additionalProperties", True)
    return {"anyOf": [others, *part["patternProperties"].values()]} if "patternProperties" in part else others


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
