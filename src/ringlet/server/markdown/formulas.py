r"""Finds the LaTeX that models write between `$`, `$$`, `\(` or `\[`, and converts it to MathML."""

import html
import re
from xml.etree import ElementTree

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

from ringlet.server.markdown.nodes import Element

MAX_LINES, MAX_DEPTH = 100, 64  # of one formula
_CLOSERS = {"$$": "$$", r"\[": r"\]"}
_INLINE = re.compile(
    r"""\$\$([^$`]{1,2000})\$\$
    # With no sign of mathematics between them, these are escaped brackets.
    | \\\[(?=[^\]]{0,200}[\\^_=+](?!\]))([^`]{1,2000}?)\\\]
    | \\\(([^`]{1,2000}?)\\\)
    # This matches neither prices, as in "$5 or $6", nor variables, as in "$HOME/$USER".
    | (?<![a-zA-Z0-9])\$(?!\s)([^$`\n]{1,2000})(?<![\s\\])\$(?![a-zA-Z0-9{(])
    """,
    re.VERBOSE,
)
_ATTRIBUTES = re.compile(
    "display(style)?|accent(under)?|columnalign|fence|form|largeop|linethickness|mathvariant|m(in|ax)size"
    "|movablelimits|notation|[lr]space|scriptlevel|separator|stretchy|width"
)


def formulas(parser: MarkdownIt) -> None:
    """A plug-in that adds tokens of the type `math`, whose `block` says whether they stand apart."""
    parser.block.ruler.before("fence", "math", _block_rule, {"alt": ["paragraph", "list", "blockquote"]})
    parser.inline.ruler.before("escape", "math", _inline_rule)


def formula(latex: str, *, block: bool) -> Element:
    """Return MathML, or the source if it is no valid LaTeX."""
    # The converter knows these environments only as align*.
    known = re.sub(r"(\\(?:begin|end))\{(?:aligned|align|gathered|split)\}", r"\1{align*}", latex)
    try:
        return _element(convert_to_element(known, display="block" if block else "inline"))
    except Exception:  # Its errors have no common base.
        return Element("code", {}, [latex])


def _element(source: ElementTree.Element, depth: int = 0) -> Element:
    if depth > MAX_DEPTH:
        raise RecursionError
    attributes = {name: value for name, value in source.items() if _ATTRIBUTES.fullmatch(name)}
    element = Element(source.tag, attributes, [_element(child, depth + 1) for child in source])
    element.add(html.unescape(source.text or ""))
    return element


def _inline_rule(state: StateInline, silent: bool) -> bool:
    if not (found := _INLINE.match(state.src, state.pos, state.posMax)):
        return False
    assert found.lastindex
    if not silent:
        token = state.push("math", "math", 0)
        token.content, token.block = found[found.lastindex], found.lastindex <= 2
    state.pos = found.end()
    return True


def _block_rule(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Take a formula whose opener has a line to itself. Its lines could pass for a list or a heading."""

    def line(number: int) -> str:
        return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()

    if not (closer := _CLOSERS.get(line(first))) or state.is_code_block(first):
        return False
    for last in range(first + 1, min(end, first + MAX_LINES)):
        if line(last).endswith(closer):
            if not silent:
                token = state.push("math", "math", 0)
                token.content = "\n".join(map(line, range(first + 1, last + 1))).removesuffix(closer)
                token.map, state.line = [first, last + 1], last + 1
            return True
        if not line(last):
            break
    return False
