"""Writes Lark rules for a `SchemaGraph`'s JSON, which accept an object's keys in any order.

llguidance's `%json` enforces the schema's order, so a model that skips a key can never return to it.
"""

import json
from collections.abc import Iterable
from typing import Any

from ringlet.text.grammar.lark import MAX_TRACKED, Item, all_but, any_order, json_value, literal
from ringlet.text.grammar.schema_graph import Array, Choice, Constants, Leaf, Object, SchemaGraph

_GAP = r"( |\r?\n[ \t]{0,40})"  # allows indentation, but not endless whitespace
SPACE, COMMA, COLON = f"/{_GAP}/?", f"/,{_GAP}?/", "/ ?: ?/"
_OPEN, CLOSE = rf"/\{{{_GAP}?/", rf"/{_GAP}?\}}/"
_OPEN_LIST, _CLOSE_LIST = rf"/\[{_GAP}?/", rf"/{_GAP}?\]/"
# A key has one spelling, that of `json.dumps`, or an escape could pass a listed key off as another.
_KEY = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u000[0-7bef]|\\u001[0-9a-f])*"/'


class Spelling:
    """How values are written. This is JSON's way, and its attributes are Lark."""

    open, close, open_list, close_list, comma, colon = _OPEN, CLOSE, _OPEN_LIST, _CLOSE_LIST, COMMA, COLON
    any_key = _KEY

    def key(self, name: str) -> str:
        return self.constant(name)

    def constant(self, value: Any) -> str:
        return json.dumps(value, ensure_ascii=False)

    def leaf(self, rule: str, leaf: Leaf, graph: SchemaGraph) -> list[str]:
        return [f"{rule}: {json_value(leaf.schema)}"]


JSON = Spelling()


def json_rules(rule: str, graph: SchemaGraph) -> str:
    """Return Lark that defines `rule` as the graph's root."""
    return f"{rule}: {graph.rule(graph.root)}\n{definitions(graph, [graph.root])}"


def definitions(graph: SchemaGraph, nodes: Iterable[str], signs: Spelling = JSON) -> str:
    """Return the rules of `nodes`, and of all that they use."""
    used = list(dict.fromkeys(nodes))
    seen = set(used)

    def use(node: str) -> str:
        if node not in seen:
            seen.add(node)
            used.append(node)
        return graph.rule(node)

    lines: list[str] = []
    for node in used:
        rule = graph.rule(node)
        match graph.forms[node]:
            case Choice():
                lines.append(f"{rule}: {' | '.join(map(use, graph.alternatives(node)))}")
            case Leaf() as leaf:
                lines += signs.leaf(rule, leaf, graph)
            case Constants(values):
                texts = (literal(signs.constant(value)) for value in values)
                lines += [f"{rule}: {rule.upper()}", f"{rule.upper()}: {' | '.join(texts)}"]
            case Array(item, low, high):
                items = ""
                if high != 0 and graph.admits(item):
                    further = f"({signs.comma} {use(item)}){{{max(low - 1, 0)},{high - 1 if high else ''}}}"
                    items = f"({use(item)} {further * (high != 1)}){'?' * (not low)}"
                lines.append(f"{rule}: {signs.open_list} {items} {signs.close_list}")
            case Object(members, required, others):
                keys = {key: signs.key(key) for key in members}
                once = [
                    Item(f"{literal(keys[k])} {signs.colon} {use(v)}")
                    for k, v in members.items()
                    if graph.admits(v)
                ]
                repeatable = []
                if graph.admits(others):
                    lines.append(f"{rule.upper()}_KEY: {all_but(signs.any_key, keys.values())}")
                    repeatable.append(Item(f"{rule.upper()}_KEY {signs.colon} {use(others)}"))
                lines.append(f"{rule}: {signs.open} {rule}_keys")
                needed = tracked(graph, required)
                lines.append(
                    any_order(
                        f"{rule}_keys", once, repeatable, needed=needed, between=signs.comma, end=signs.close
                    )
                )
    return "\n".join(lines)


def tracked(graph: SchemaGraph, required: int) -> int:
    """Return how many of an object's required keys `any_order` can enforce."""
    if required > MAX_TRACKED:
        graph.dropped.append(f"the required keys after an object's first {MAX_TRACKED}")
    return min(required, MAX_TRACKED)
