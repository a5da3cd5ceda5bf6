"""Feeds the reply parsers damaged calls and tags. None may raise, or depend on how the text was cut.

python -m tests.fuzz.replies [SECONDS [SEED]]
"""

import random

from ringlet.text.parsers import PARSERS
from ringlet.text.parsers.blocks import BlockWriter
from ringlet.text.parsers.scanner import Scanner
from tests.fuzz.caps import fuzz
from tests.support.grammars import random_root
from tests.text.test_tools_and_thinking import CALLS, SCRAPS, WEATHER

GLM = "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Paris</arg_value>\n</tool_call>"
PIECES = [
    *SCRAPS, GLM, GLM.replace("\n", ""), CALLS["xml"].removeprefix("<tool_call>\n"),
    *(marker for parser in PARSERS for marker in parser.markers),
    "<function=", "<parameter=a>\n", "</parameter>\n", "</function>",
    "[" * 2000, "9" * 5000, "NaN", "None", "\\", "😎",
]  # fmt: skip


def parsed(parser, start, tools, pieces):
    scanner, out = Scanner(), BlockWriter(["xt<"], calls_may_follow=bool(tools))
    parsing = parser.parse(start, tools, scanner, out)
    for piece in [*pieces, ""]:
        scanner.text, scanner.ended = scanner.text + piece, not piece
        next(parsing, None)
    out.finish()
    return [(block.kind, block.name, block.text) for block in out.blocks]


def check(seed):
    chance, text = random.Random(seed), ""
    for piece in chance.choices(PIECES, k=chance.randint(1, 8)):
        at = len(text) if chance.random() < 0.7 else chance.randint(0, len(text))
        text = text[:at] + piece[: chance.choice([None, None, chance.randint(0, len(piece))])] + text[at:]
    tools = chance.choice(
        [{}, {"weather": WEATHER["function"]["parameters"]}, {"weather": random_root(chance)}]
    )
    start, size = chance.choice(["thinking", "either", "answer", "continuing"]), chance.randint(1, 9)
    for parser in PARSERS:
        cut = parsed(parser, start, tools, [text[at : at + size] for at in range(0, len(text), size)])
        assert cut == parsed(parser, start, tools, [text] if text else []), (parser, start, text)


if __name__ == "__main__":
    fuzz(check)
