"""Translates a tool's JSON schema into Lark rules that accept an object's keys in any order.

llguidance's `%json` enforces the schema's order, so a model that skips a key can never return to it.
Objects and arrays are therefore expanded here, and only their leaves use `%json`.
"""

import hashlib
import json
from functools import reduce
from typing import Any

from ringlet.text.grammar import schemas
from ringlet.text.grammar.lark import all_but, any_order, json_value, literal
from ringlet.text.grammar.schemas import Schema

_GAP = r"( |\r?\n[ \t]{0,40})"  # allows indentation, but not endless whitespace
SPACE, COMMA, COLON = f"/{_GAP}/?", f"/,{_GAP}?/", "/ ?: ?/"
_OPEN, CLOSE = rf"/\{{{_GAP}?/", rf"/{_GAP}?\}}/"
_OPEN_LIST, _CLOSE_LIST = rf"/\[{_GAP}?/", rf"/{_GAP}?\]/"
_KEY = r'/"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/'

_SCALARS = ["string", "number", "boolean", "null"]
_NO_CONSTRAINT = ("description", "title", "default", "examples", "$schema", "$id", "$defs", "definitions")
_REFERENCE, _ANYTHING = '"$ref"', "json_anything"
# The expansion budget, in characters of schema visited. Nested unions would otherwise grow exponentially.
_MIN_BUDGET, _MAX_GROWTH, _MAX_BUDGET = 4096, 64, 1 << 22


class JsonRules:
    """Builds Lark rules for subschemas of `root`. A rule is named by its schema's hash, so tools share it."""

    def __init__(self, root: Schema) -> None:
        self._root, text = root, json.dumps(root)
        self._scope = _digest(text)
        self._named: set[str] = set()
        self._pending: list[tuple[str, Schema]] = []
        self._budget = min(_MIN_BUDGET + _MAX_GROWTH * len(text), _MAX_BUDGET)

    def name(self, schema: Any) -> str:
        """Return the name of the rule for `schema`. Once the budget is spent, the rule accepts any value."""
        if self._budget < 0:
            return _ANYTHING
        given = schema if isinstance(schema, dict) else {}
        own = {word: value for word, value in given.items() if word not in _NO_CONSTRAINT}
        text = json.dumps(own)
        self._budget -= len(text)
        if (rule := f"json_{_digest(text + self._scope * (_REFERENCE in text))}") not in self._named:
            self._named.add(rule)
            self._pending.append((rule, own))
        return rule

    def definitions(self) -> str:
        """Return the Lark definitions of all rules that `name` has returned."""
        rules = []
        while self._pending:
            rules.append(self._define(*self._pending.pop(0)))
        return "\n".join(rules + [f"{_ANYTHING}: {json_value({})}"] * (self._budget < 0))

    def _define(self, rule: str, schema: Schema) -> str:
        if choices := self._choices(schema):
            return f"{rule}: {' | '.join(dict.fromkeys(map(self.name, choices)))}"
        if not schema.keys() & {"enum", "const", "$ref", "prefixItems"}:
            counts_keys = schema.keys() & {"patternProperties", "minProperties", "maxProperties"}
            if schema.get("type") == "object" and (schemas.members(schema) or not counts_keys):
                return self._object(rule, schema)
            if schema.get("type") == "array" and isinstance(schema.get("items", {}), dict):
                return self._array(rule, schema)
        refers = _REFERENCE in json.dumps(schema)
        shared = {
            word: self._root[word] for word in ("$defs", "definitions") if refers and word in self._root
        }
        self._budget -= len(json.dumps(shared))
        return f"{rule}: {json_value({**schema, **shared}, lenient=True)}"

    def _choices(self, schema: Schema) -> list[Schema]:
        """Expand a union or reference into simpler alternatives. Return [] if the schema is simple."""

        def without(keyword: str) -> Schema:
            return {word: value for word, value in schema.items() if word != keyword}

        if "$ref" in schema:
            target = schemas.referent(schema, self._root)
            return [] if target is None else [schemas.merged(target, without("$ref"))]
        if isinstance(parts := schema.get("allOf"), list):
            resolved = [self._resolved(part) for part in parts]
            return [reduce(schemas.merged, resolved, without("allOf"))]
        for word in "anyOf", "oneOf":
            if isinstance(parts := schema.get(word), list):
                return [schemas.merged(without(word), part) for part in parts]
        if schema.keys() & {"enum", "const"}:
            return []
        kinds = schemas.own_types(schema) or [*_SCALARS, "object", "array"]
        nesting = [kind for kind in kinds if kind in ("object", "array")]
        if not nesting or isinstance(schema.get("type"), str):
            return []
        scalars = [kind for kind in kinds if kind not in nesting]
        return [{**schema, "type": kind} for kind in [*nesting, scalars] if kind]

    def _resolved(self, part: Any) -> Any:
        """Replace a `$ref` by its target, since two references cannot be merged."""
        return (self._choices(part) or [part])[0] if isinstance(part, dict) and "$ref" in part else part

    def _object(self, rule: str, schema: Schema) -> str:
        members, others = schemas.members(schema), schemas.other_values(schema)
        keys = {key: json.dumps(key, ensure_ascii=False) for key in members}
        once = [
            f"{literal(keys[key])} {COLON} {self.name(value)}"
            for key, value in members.items()
            if value is not False
        ]
        rules, repeatable = [f"{rule}: {_OPEN} {rule}_keys"], []
        if others is not False:
            rules.append(f"{rule.upper()}_KEY: {all_but(_KEY, keys.values())}")
            repeatable.append(f"{rule.upper()}_KEY {COLON} {self.name(others)}")
        needed = sum(members[key] is not False for key in schemas.required(schema))
        return "\n".join(
            [*rules, any_order(f"{rule}_keys", once, repeatable, needed=needed, between=COMMA, end=CLOSE)]
        )

    def _array(self, rule: str, schema: Schema) -> str:
        item = self.name(schema.get("items"))
        low, high = (n if type(n := schema.get(word)) is int else None for word in ("minItems", "maxItems"))
        further = f"{{{max((low or 0) - 1, 0)},{high - 1 if high else ''}}}"
        items = f"({item} ({COMMA} {item}){further})" if high != 1 else item
        return f"{rule}: {_OPEN_LIST} {'' if high == 0 else items + '?' * (not low)} {_CLOSE_LIST}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def json_arguments(rule: str, parameters: Schema | None) -> str:
    """Return Lark that defines `rule` as a tool's arguments object."""
    rules = JsonRules(parameters or {})
    return f"{rule}: {rules.name(schemas.as_arguments(parameters))}\n{rules.definitions()}"
