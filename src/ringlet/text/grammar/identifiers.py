"""Resolves a schema's references to an `$id` or an `$anchor`, which may stand at any depth."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urldefrag, urljoin

from ringlet.text.grammar.schemas import referent

_DATA = ("const", "default", "enum", "examples")  # These hold values, not schemas.
_NAMED = ("$defs", "definitions", "patternProperties", "properties")  # Their keys are names, not keywords.


def resolve_identifiers(root: Any) -> None:
    """Rewrite each such `$ref`, in place, as a JSON pointer from `root`."""
    found = list(_subschemas(root, "", "#"))
    pointers: dict[str, str] = {}
    for schema, base, pointer in found:
        pointers.setdefault(base, pointer)
        for anchor in schema.get("$anchor"), urldefrag(_joined(base, schema.get("$id"))).fragment:
            if anchor:
                pointers.setdefault(f"{base}#{anchor}", pointer)
    for schema, base, _ in found:
        if isinstance(reference := schema.get("$ref"), str):
            address, fragment = urldefrag(target := _joined(base, reference))
            if fragment[:1] not in ("", "/"):
                schema["$ref"] = pointers.get(target, reference)
            elif address in pointers and referent({"$ref": pointers[address] + fragment}, root) is not None:
                schema["$ref"] = pointers[address] + fragment


def _subschemas(value: Any, base: str, pointer: str) -> Iterator[tuple[dict[str, Any], str, str]]:
    """Yield each schema, before those inside it, with its base URI and its pointer."""
    if isinstance(value, list):
        for index, each in enumerate(value):
            yield from _subschemas(each, base, f"{pointer}/{index}")
    elif isinstance(value, dict):
        base = urldefrag(_joined(base, value.get("$id"))).url
        yield value, base, pointer
        for word, inner in value.items():
            if word in _NAMED and isinstance(inner, dict):
                for name, each in inner.items():
                    yield from _subschemas(each, base, f"{pointer}/{word}/{_escaped(name)}")
            elif word not in _DATA and isinstance(inner, dict | list):
                yield from _subschemas(inner, base, f"{pointer}/{_escaped(word)}")


def _joined(base: str, reference: object) -> str:
    if isinstance(reference, str):
        with suppress(ValueError):
            return base + reference if reference.startswith("#") else urljoin(base, reference)
    return base


def _escaped(name: str) -> str:
    return quote(name.replace("~", "~0").replace("/", "~1"), errors="surrogatepass")
