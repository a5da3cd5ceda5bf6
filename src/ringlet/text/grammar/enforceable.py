"""Rewrites a JSON schema into the keywords that llguidance enforces. Each other keyword is dropped alone.

In the result every `$ref` is `#/$defs/NAME`, a `const` is an `enum`, a `oneOf` is an `anyOf`, and there are
no annotations. Dropping a keyword only ever admits more values.
"""

import json
import re
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from ringlet.errors import InputError
from ringlet.text.grammar import schemas
from ringlet.text.grammar.identifiers import resolve_identifiers
from ringlet.text.grammar.lark import json_value
from ringlet.text.grammar.schemas import Schema

MAX_REFERENCES = 1000  # in a chain, each inside the target of the last
# The limits on the process's time and memory take the place of llguidance's own, which refuse sound grammars.
LIMITS = LLParserLimits(
    max_items_in_row=1 << 20, initial_lexer_fuel=1 << 32, step_lexer_fuel=1 << 32, step_max_items=1 << 28,
    max_lexer_states=1 << 20, max_grammar_size=1 << 22, verbose_errors=False,
)  # fmt: skip

_SCHEMA, _NUMBER = (dict, bool), (int, float)
# Each keyword's JSON types. Where some keywords do not compile together, the earlier one stays.
_KEYWORDS: dict[str, tuple[type, ...]] = {
    "$ref": (str,), "allOf": (list,), "anyOf": (list,), "oneOf": (list,), "type": (str, list),
    "enum": (list,), "required": (list,), "properties": (dict,), "patternProperties": (dict,),
    "additionalProperties": _SCHEMA, "prefixItems": (list,), "items": _SCHEMA,
    "pattern": (str,), "format": (str,),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"], _NUMBER),
    **{end + what: _NUMBER for what in ("Length", "Items", "Properties") for end in ("min", "max")},
}  # fmt: skip
_UNENFORCED = {
    "not", "if", "contains", "uniqueItems", "propertyNames", "dependencies", "dependentRequired",
    "dependentSchemas", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef",
}  # fmt: skip
_ALWAYS_TRUE: dict[str, list[Any]] = {
    "not": [False], "uniqueItems": [False], "propertyNames": [True, {}, {"type": "string"}],
    "unevaluatedItems": [True, {}], "unevaluatedProperties": [True, {}],
}  # fmt: skip
_APPLICATORS = {"$ref", "allOf", "anyOf"}
_INT64_MAXIMUM = ("maximum", 2**63 - 1, "integer")  # It is rounded, but the cast restores it.
_MAX_CHECKED = 8  # definitions that one search for a contradiction follows


@lru_cache(maxsize=4096)
def compile_error(lark: str) -> str:
    """Return why llguidance refuses a grammar, or "" if it takes it."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(lark, limits=LIMITS)
    return messages[0].partition("\n")[0][:300] if failed else ""


def schema_error(schema: Any) -> str:
    return compile_error(f"start: {json_value(schema)}")


def is_contradiction(error: str) -> bool:
    return "Unsatisfiable" in error


def enforceable(
    schema: Schema,
    dropped: list[str],
    *,
    root: Schema | None = None,
    strict: bool = False,
    solvable: bool = False,
) -> Schema:
    """Return the rewritten schema, and add what was lost to `dropped`. References point into `root`.

    A malformed keyword is an error if `strict`. If `solvable`, a keyword that contradicts others is dropped.
    """
    try:
        schema, root = json.loads(text := json.dumps([schema, root]))
    except (TypeError, ValueError):
        raise InputError("The schema is not JSON. Use only strings, numbers, lists and dicts.") from None
    if '"$id"' in text or '"$anchor"' in text:
        resolve_identifiers(schema)
        resolve_identifiers(root)
    return _Rewriter(root or schema, dropped, strict, solvable).whole(schema)


class _Rewriter:
    def __init__(self, root: Schema, dropped: list[str], strict: bool, solvable: bool) -> None:
        self._root, self._dropped, self._strict, self._solvable = root, dropped, strict, solvable
        self._names: dict[int, str] = {}  # by the `id` of a reference's target
        self._definitions: dict[str, Any] = {}
        self._one_ofs: list[tuple[Schema, list[Any], str]] = []
        self._depth = self._intersections = 0

    def whole(self, schema: Schema) -> Schema:
        result = self._rewrite(schema, "#")
        shared = {"$defs": self._definitions} if self._definitions else {}
        for own, options, path in self._one_ofs:
            if schema_error({"type": own.get("type", schemas.TYPES), "oneOf": options} | shared):
                self._dropped.append(f"the exclusiveness of {_place(path, 'oneOf')}")
        return (result if isinstance(result, dict) else {"allOf": [result]}) | shared

    def _rewrite(self, schema: Any, path: str) -> Any:
        if not isinstance(schema, dict):
            return schema if isinstance(schema, bool) else self._malformed(path, "")
        given = _modern(schema, self._root)
        if given.get("not") in (True, {}):
            return False
        for word in sorted(_UNENFORCED & given.keys()):
            if given[word] not in _ALWAYS_TRUE.get(word, []):
                self._dropped.append(_place(path, word))
        own = {}
        for word in filter(given.__contains__, _KEYWORDS):
            if not _well_formed(word, value := given[word]):
                if schema_error({key: given[key] for key in ("type", word) if key in given}):
                    self._malformed(path, word)
                else:  # It belongs to another type, as does a date's `minimum`.
                    self._dropped.append(_place(path, word))
            elif _would_be_rounded(value) and (word, value, given.get("type")) != _INT64_MAXIMUM:
                self._dropped.append(_place(path, word))
            else:
                own[word] = self._value(word, value, path)
        if "oneOf" in own:
            self._one_ofs.append((own, options := own.pop("oneOf"), path))
            own["allOf"] = [*own.get("allOf", []), {"anyOf": options} if any(options) else False]
        if own.get("$ref") is True:
            del own["$ref"]
        if False in [own.get("$ref"), *own.get("allOf", [])] or not any(own.get("anyOf", [True])):
            return False
        self._intersections += "allOf" in own or (len(own) > 1 and bool(own.keys() & _APPLICATORS))
        return self._compilable(own, path)

    def _value(self, word: str, value: Any, path: str) -> Any:
        match word:
            case "$ref":
                return self._reference(value, path)
            case "allOf" | "anyOf" | "oneOf" | "prefixItems":
                return [self._rewrite(each, f"{path}/{word}/{i}") for i, each in enumerate(value)]
            case "properties" | "patternProperties":
                return {key: self._rewrite(each, f"{path}/{word}/{key}") for key, each in value.items()}
            case "additionalProperties" | "items":
                return self._rewrite(value, f"{path}/{word}")
        return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value

    def _reference(self, reference: str, path: str) -> str | bool:
        """Return the new reference, or a boolean if that is all that its target says."""
        target = schemas.referent({"$ref": reference}, self._root)
        if not isinstance(target, dict):
            return target if isinstance(target, bool) else self._malformed(path, "$ref")
        if (name := self._names.get(id(target))) is None:
            if self._depth == MAX_REFERENCES:
                raise InputError(f"The schema has a chain of over {MAX_REFERENCES:,} references. Flatten it.")
            name = self._names[id(target)] = f"d{len(self._names)}"
            self._depth, intersections = self._depth + 1, self._intersections
            self._definitions[name] = self._rewrite(target, reference)
            self._depth -= 1
            if self._intersections > intersections and self._contradicts_itself(name):
                self._definitions[name] = False  # llguidance would refuse every schema that refers to it.
        return known if isinstance(known := self._definitions.get(name), bool) else f"#/$defs/{name}"

    def _contradicts_itself(self, name: str) -> bool:
        used: dict[str, Any] = {}
        pending = [name]
        while pending and len(used) < _MAX_CHECKED:
            if (each := pending.pop()) not in used:
                used[each] = self._definitions.get(each, True)
                pending += re.findall(r'"#/\$defs/(d\d+)"', json.dumps(used[each]))
        whole = {"$ref": f"#/$defs/{name}", "$defs": dict.fromkeys(pending, True) | used}
        return is_contradiction(schema_error(whole))

    def _compilable(self, own: dict[str, Any], path: str) -> Any:
        """Keep as many of a schema's own keywords as llguidance takes, whatever its subschemas are."""
        shallow = {word: _shallow(word, value) for word, value in own.items() if word not in _APPLICATORS}
        error = "" if _is_plain(shallow) else schema_error(shallow)
        if is_contradiction(error) and not self._solvable:
            return False
        kept: dict[str, Any] = {}
        for word in shallow if error else ():
            failure = schema_error(kept | {word: shallow[word]})
            if not failure or (is_contradiction(failure) and not self._solvable):
                kept[word] = shallow[word]
                continue
            self._dropped.append(_place(path, word))
            lost = own.pop(word)
            if word == "patternProperties" and "additionalProperties" in own:
                own["additionalProperties"] = {"anyOf": [own["additionalProperties"], *lost.values()]}
                shallow["additionalProperties"] = True
        return own or True

    def _malformed(self, path: str, word: str) -> bool:
        """Refuse or drop a keyword. Return the schema that admits anything."""
        if self._strict:
            raise InputError(f"The schema is not valid at {_place(path, word)}. Correct it.")
        self._dropped.append(_place(path, word))
        return True


def _place(path: str, word: str) -> str:
    return repr(f"{path}/{word}".removesuffix("/")[-120:])


def _well_formed(word: str, value: Any) -> bool:
    if type(value) not in _KEYWORDS[word]:
        return False
    if word == "type":
        return all(kind in schemas.TYPES for kind in ([value] if isinstance(value, str) else value))
    return word != "required" or all(isinstance(key, str) for key in value)


def _would_be_rounded(value: Any) -> bool:
    """llguidance reads a bound as a float, and an integer's as that float cast to int64."""
    return type(value) is int and (abs(value) >= 2**63 or float(value) != value)


def _is_plain(shallow: Schema) -> bool:
    """Return whether a schema surely compiles. Asking llguidance takes a millisecond."""
    if shallow.keys() <= {"type", "enum"} and shallow.get("enum"):
        return shallow.get("type", "string") == "string" and all(isinstance(v, str) for v in shallow["enum"])
    return shallow.keys() <= {"type", "properties", "required", "additionalProperties", "items"} and all(
        map(shallow.get("properties", {}).get, shallow.get("required", []))
    )


def _shallow(word: str, value: Any) -> Any:
    """Reduce each subschema to whether it admits anything."""
    if word in ("properties", "patternProperties"):
        return {key: bool(each) for key, each in value.items()}
    if word == "prefixItems":
        return list(map(bool, value))
    return bool(value) if word in ("additionalProperties", "items") else value


def _modern(schema: Schema, root: Schema) -> dict[str, Any]:
    """Respell the keywords of older drafts, and those that others can express. A null is no keyword."""
    own = {word: value for word, value in schema.items() if value is not None or word == "const"}
    if isinstance(own.get("items"), list):
        own["prefixItems"], own["items"] = own["items"], own.get("additionalItems", True)
    for bound, flag in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        if isinstance(own.get(flag), bool) and own.pop(flag) and bound in own:
            own[flag] = own.pop(bound)
    if isinstance(own.get("required"), bool):  # draft 3
        del own["required"]
    if "const" in own:
        listed = own.get("enum")
        fits = not isinstance(listed, list) or schemas.canonical(own["const"]) in map(
            schemas.canonical, listed
        )
        own["enum"] = [own["const"]] * fits
    keys = own.get("propertyNames")
    if isinstance(keys, dict) and not (own.get("properties") or own.get("patternProperties")):
        keys = schemas.referent(keys, root) if keys.keys() == {"$ref"} else keys
        values = own.get("additionalProperties", True)
        match {word: keys[word] for word in keys if word in _KEYWORDS} if isinstance(keys, dict) else {}:
            case {"enum": list(names), **rest} if rest in ({}, {"type": "string"}):
                own["properties"] = {name: values for name in names if isinstance(name, str)}
            case {"pattern": str(pattern), **rest} if rest in ({}, {"type": "string"}):
                own["patternProperties"] = {pattern: values}
            case _:
                return own
        own |= {"additionalProperties": False, "propertyNames": True}
    return own
