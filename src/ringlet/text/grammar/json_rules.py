"""Writes Lark rules for a `SchemaGraph`'s JSON, which accept an object's keys in any order.

llguidance's `%json` enforces the schema's order, so a model that skips a key can never return to it.
"""

import json
from collections.abc import Iterable

from ringlet.text.grammar.lark import MAX_TRACKED, Item, all_but, any_order, json_value, literal
from ringlet.text.grammar.schema_graph import Array, Choice, Constants, Leaf, Object, SchemaGraph

_GAP = r"( |\r?\n[ \t]{0,40})"  # allows indentation, but not endless whitespace
SPACE, COMMA, COLON = f"/{_GAP}/?", f"/,{_GAP}?/", "/ ?: ?/"
_OPEN, CLOSE = rf"/\{{{_GAP}?/", rf"/{_GAP}?\}}/"
_OPEN_LIST, _CLOSE_LIST = rf"/\[{_GAP}?/", rf"/{_GAP}?\]/"
# A key has one spelling, that of `json.dumps`, or an escape could pass a listed key off as another.
_KEY = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u000[0-7bef]|\\u001[0-9a-f])*"/'


def json_rules(rule: str, graph: SchemaGraph) -> str:
    """Return Lark that defines `rule` as the graph's root."""
    return f"{rule}: {graph.rule(graph.root)}\n{definitions(graph, [graph.root])}"


def definitions(graph: SchemaGraph, nodes: Iterable[str]) -> str:
    """Return the rules of `nodes`, and of all that they use."""
    used = list(dict.fromkeys(nodes))
    seen = set(used)

    def use(node: str) -> str:
        if node not in seen:
            seen.add(node)
            used.append(node)
        return graph.rule(node)

    lines = []
    for node in used:
        rule = graph.rule(node)
        match graph.forms[node]:
            case Choice():
                lines.append(f"{rule}: {' | '.join(map(use, graph.alternatives(node)))}")
            case Leaf(schema=schema):
                lines.append(f"{rule}: {json_value(schema)}")
            case Constants(values):
                texts = (literal(json.dumps(value, ensure_ascii=False)) for value in values)
                lines += [f"{rule}: {rule.upper()}", f"{rule.upper()}: {' | '.join(texts)}"]
            case Array(item, low, high):
                items = ""
                if high != 0 and graph.admits(item):
                    further = f"({COMMA} {use(item)}){{{max(low - 1, 0)},{high - 1 if high else ''}}}"
                    items = f"({use(item)} {further * (high != 1)}){'?' * (not low)}"
                lines.append(f"{rule}: {_OPEN_LIST} {items} {_CLOSE_LIST}")
            case Object(members, required, others):
                keys = {key: json.dumps(key, ensure_ascii=False) for key in members}
                once = [
                    Item(f"{literal(keys[k])} {COLON} {use(v)}")
                    for k, v in members.items()
                    if graph.admits(v)
                ]
                repeatable = []
                if graph.admits(others):
                    lines.append(f"{rule.upper()}_KEY: {all_but(_KEY, keys.values())}")
                    repeatable.append(Item(f"{rule.upper()}_KEY {COLON} {use(others)}"))
                lines.append(f"{rule}: {_OPEN} {rule}_keys")
                needed = tracked(graph, required)
                lines.append(
                    any_order(f"{rule}_keys", once, repeatable, needed=needed, between=COMMA, end=CLOSE)
                )
    return "\n".join(lines)


def tracked(graph: SchemaGraph, required: int) -> int:
    """Return how many of an object's required keys `any_order` can enforce."""
    if required > MAX_TRACKED:
        graph.dropped.append(f"the required keys after an object's first {MAX_TRACKED}")
    return min(required, MAX_TRACKED)
