"""For random grammars and schemas, the masks allow what is valid and nothing else."""

import json
import random
from itertools import product

import pytest
from jsonschema import Draft202012Validator

from ringlet.errors import InputError
from ringlet.text.parsers import FALLBACK, GlmParser, QwenXmlParser
from ringlet.text.parsers.blocks import BlockWriter
from ringlet.text.parsers.scanner import Scanner
from tests.support.grammars import (
    LETTERS,
    LONGEST,
    SCALARS,
    babble,
    build,
    orderings,
    random_gbnf,
    random_root,
    random_value,
    reaches,
    sentences_of,
)


def check_gbnf(seed):
    chance = random.Random(seed)
    text, sentences = random_gbnf(chance)
    matcher, _ = build(gbnf=text)
    assert sentences_of(matcher) == sentences, text
    for sentence in chance.sample(sorted(sentences), min(len(sentences), 4)):
        assert reaches(matcher, sentence), (text, sentence)
    if (said := babble(matcher, chance, LETTERS.encode(), 12)) is not None:
        assert said in sentences or len(said) > LONGEST or set(said) - set(LETTERS), (text, said)


def check_response_format(seed):
    chance = random.Random(seed)
    validator = Draft202012Validator(schema := random_root(chance))
    valid = list(filter(validator.is_valid, [*SCALARS, *(random_value(chance) for _ in range(30))]))
    try:
        matcher, notes = build(schema=schema)
    except InputError:
        assert not valid, schema
        return
    assert not notes, schema
    for value in valid[::-1][:12]:
        assert any(reaches(matcher, json.dumps(each, ensure_ascii=False)) for each in orderings(value)), (
            schema,
            value,
        )
    for said in filter(None, (babble(matcher, chance, b"abc") for _ in range(3))):
        assert validator.is_valid(json.loads(said)), (schema, said)


def _bare(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


SYNTAXES = {
    "hermes": (
        FALLBACK,
        lambda given: (
            f'\n{{"name": "f", "arguments": {json.dumps(given, ensure_ascii=False)}}}\n</tool_call>'
        ),
    ),
    "xml": (
        QwenXmlParser(),
        lambda given: (
            "\n<function=f>\n"
            + "".join(f"<parameter={key}>\n{_bare(value)}\n</parameter>\n" for key, value in given.items())
            + "</function>\n</tool_call>"
        ),
    ),
    "glm": (
        GlmParser(""),
        lambda given: (
            "f"
            + "".join(
                f"<arg_key>{key}</arg_key><arg_value>{_bare(value)}</arg_value>"
                for key, value in given.items()
            )
            + "</tool_call>"
        ),
    ),
}


def check_tool(seed, syntax):
    chance, (parser, spelled) = random.Random(seed), SYNTAXES[syntax]
    validator = Draft202012Validator(schema := random_root(chance, "o"))

    def read(text):
        next(parser.parse_call({"f": schema}, Scanner(text, ended=True), out := BlockWriter()), None)
        return json.loads(out.blocks[0].text)

    matcher, notes = build(parser=parser, parameters=schema)
    candidates = [
        {key: random_value(chance, 1) for key in chance.sample("abc", chance.randint(0, 3))}
        for _ in range(40)
    ]
    valid = list(filter(validator.is_valid, candidates))
    if notes:  # Only a schema that nothing fits is loosened.
        assert not valid, (schema, notes)
        return
    for given in valid[:8]:
        # Inside a value that has `prefixItems`, keys come in the schema's order.
        texts = map(spelled, orderings(given) if "prefixItems" in json.dumps(schema) else [given])
        assert any(reaches(matcher, text) for text in texts), (schema, given)
        assert read(spelled(given)) == given, (schema, given)
    for given in valid[:2]:  # One argument changes, which may make the call invalid.
        for key, value in product(given, [[], [1], [[]] * 4, {}, -9, 0.5, "b", "ababab"]):
            if reaches(matcher, text := spelled(given | {key: value})):
                # A bare -9 may be allowed only as a string, yet is read as a number if the type allows one.
                readings = [read(text), *[given | {key: _bare(value)}] * (syntax != "hermes")]
                assert any(map(validator.is_valid, readings)), (schema, text)
    for said in filter(None, (babble(matcher, chance, b"abc>/") for _ in range(3))):
        assert validator.is_valid(read(said)), (schema, said)


def test_gbnf():
    for seed in range(100):
        check_gbnf(seed)


def test_response_format():
    for seed in range(80):
        check_response_format(seed)


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_tool(syntax):
    for seed in range(40):
        check_tool(seed, syntax)
