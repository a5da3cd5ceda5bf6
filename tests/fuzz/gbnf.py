"""Damages random GBNF grammars. Each must compile, or be refused in one line. Sound ones must be exact.

python -m tests.fuzz.gbnf [SECONDS [SEED]]
"""

import random

from ringlet.errors import InputError
from tests.fuzz.caps import fuzz
from tests.support.grammars import build, random_gbnf
from tests.text.test_grammar_properties import check_gbnf

SCRAPS = [
    *'()[]{}|*+?."\\-^#<>!,\n\r\t \0é😎\ud800', "::=", "root",
    "{99999999999}", "{0}", "{,}", "{²}", "[]", "[^]", "[z-a]",
    "\\x", "\\u00", "\\ud800", "\\UFFFFFFFF", "<think>", "!<[3]>", "<[999999]>",
    "(" * 300, "?" * 300, "%json",
]  # fmt: skip


def check(seed):
    check_gbnf(seed)
    chance = random.Random(seed)
    sound, _ = random_gbnf(chance)
    for _ in range(10):
        text = sound
        for _ in range(chance.randint(1, 3)):
            at, other = chance.randint(0, len(text)), chance.randint(0, len(text))
            junk = chance.choice([chance.choice(SCRAPS), text[other : other + chance.randrange(20)], ""])
            text = text[:at] + junk + text[at + chance.choice([0, 0, 1, 5]) :]
        try:
            build(gbnf=text)[0].compute_bitmask()
        except InputError as error:
            assert len(str(error).splitlines()) == 1 and len(str(error)) < 500, (text, error)


if __name__ == "__main__":
    fuzz(check)
