"""Parses CommonMark with tables, strikethrough and formulas. As a program, it answers lines of JSON."""

import faulthandler
import json
import re
import sys
from bisect import bisect_left
from collections.abc import Iterable
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token

from ringlet.server.markdown.code import code_block
from ringlet.server.markdown.formulas import formula, formulas
from ringlet.server.markdown.nodes import Element

MAX_DEPTH = 64  # Text that nests deeper is shown as it is.
_PARSER = MarkdownIt("js-default").use(formulas)  # This preset reads HTML as text.
_LINK = re.compile("https?://|mailto:", re.IGNORECASE)


def render(text: str) -> dict[str, Any]:
    """Return the text's blocks as `nodes`.

    More text cannot change the first `settled` of them, so a stream need only be parsed again from `line`.
    """
    tokens, root = _PARSER.parse(text), Element("", {}, [])
    if any(each.level > MAX_DEPTH for token in tokens for each in (token, *(token.children or ()))):
        return {"nodes": [code_block(text, "")], "settled": 0, "line": 0}
    _build(root, tokens)
    starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
    # A block that starts in the unfinished last line may yet turn out to continue the one before it.
    settled = max(bisect_left(starts, text.count("\n")) - 1, 0)
    return {"nodes": root.children, "settled": settled, "line": starts[settled] if settled else 0}


def _build(root: Element, tokens: Iterable[Token]) -> None:
    path = [root]
    for token in tokens:
        if token.nesting > 0:
            path[-1].add(element := _container(token))
            path.append(element)
        elif token.nesting < 0:
            path.pop()
        elif token.type == "inline":
            _build(path[-1], token.children or ())
        elif token.type == "text" and root.tag in ("td", "th"):  # A cell has no other way to break a line.
            for index, part in enumerate(re.split(r"(<br ?/?>)", token.content)):
                path[-1].add(Element("br", {}, []) if index % 2 else part)
        else:
            path[-1].add(_leaf(token))


def _container(token: Token) -> Element:
    if token.tag == "a":
        return _link(str(token.attrs["href"]))
    attributes = {"start": str(token.attrs["start"])} if "start" in token.attrs else {}
    if "style" in token.attrs:
        attributes["class"] = str(token.attrs["style"]).removeprefix("text-align:")
    return Element(token.tag, attributes, [])


def _leaf(token: Token) -> Element | str:
    match token.type:
        case "fence" | "code_block":
            return code_block(token.content, "".join(token.info.split()[:1]))
        case "code_inline":
            return Element("code", {}, [token.content])
        case "math":
            return formula(token.content, block=token.block)
        case "softbreak" | "hardbreak" | "hr":
            return Element(token.tag, {}, [])
        case "image":  # Loading it would tell its host whatever the model put in its address.
            link = _link(address := str(token.attrs["src"]))
            link.add(token.content or address)
            return link
    return token.content


def _link(address: str) -> Element:
    if not _LINK.match(address):
        return Element("span", {"title": address}, [])
    return Element("a", {"href": address, "target": "_blank", "rel": "noreferrer"}, [])


if __name__ == "__main__":
    for request in sys.stdin:
        seconds, texts = json.loads(request)
        faulthandler.dump_traceback_later(seconds, exit=True)  # Its thread needs no GIL.
        answer = json.dumps([*map(render, texts)], separators=(",", ":"))
        faulthandler.cancel_dump_traceback_later()
        print(answer, flush=True)
