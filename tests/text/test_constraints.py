"""Particular schemas and grammars: what is accepted, what is enforced, and what is said to be dropped."""

import json

import numpy as np
import pytest

from ringlet.errors import InputError
from ringlet.text.parsers import FALLBACK, GlmParser, QwenXmlParser
from tests.support.grammars import allowed, build, reaches
from tests.support.vocabularies import THINK

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
INT64 = INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}


def holding(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


# Each row has a schema, a value that fits, one that does not, and the keywords that are dropped.
FIELDS = [
    ({"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}, {"k": 1}, {"k": "x"}, []),
    ({"type": "object", "propertyNames": {"enum": ["k"]}}, {"k": 1}, {"j": 1}, []),
    ({"type": "object", "propertyNames": STRING | {"pattern": "^k"}}, {"kk": 1}, {"j": 1}, []),
    ({"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 2], ["x"], ["uniqueItems"]),
    (STRING | {"format": "path", "maxLength": 2}, "/a", "/ab", ["format"]),
    (STRING | {"pattern": "^(?!x)", "minLength": 2}, "ab", "a", ["pattern"]),
    (STRING | {"minLength": 2.0, "maxLength": 2**53}, "ab", "a", ["maxLength"]),
    ({"anyOf": [{"not": {}}, STRING]}, "a", 1, []),
    (INT64, 2**63 - 1, 2**63, ["minimum"]),
    (INT64, -(2**63), "7", ["minimum"]),
    (INTEGER | {"minimum": 0, "maximum": 2**64 - 1}, 7, -7, ["maximum"]),
    (INTEGER | {"minimum": 1, "exclusiveMinimum": True}, 2, 1, []),
    ({"enum": [2**60 + 1]}, 2**60 + 1, 2**60, []),
    ({"type": "array", "items": [INTEGER], "additionalItems": False}, [1], [1, 1], []),
    ({"allOf": [{"type": "array", "minItems": 2}, {"minItems": 1}]}, [1, 2], [1], []),
    (STRING | {"maxLength": 1, "enum": None, "format": None, "items": None}, "a", "ab", []),
    (STRING | {"format": "date", "minimum": "2020-01-01"}, "2021-01-01", "a", ["minimum"]),
    ({"$id": "Node", "type": "array", "items": {"$ref": "Node"}}, [[]], [1], []),
    ({"prefixItems": [INTEGER | {"$anchor": "n"}], "items": {"$ref": "#n"}}, [1, 2], [1, "x"], []),
    ({"$id": "own", "$defs": {"a/b": INTEGER}, "$ref": "#/$defs/a~1b"}, 1, "x", []),
    ({"$id": "urn:own", "$ref": "#/properties/unit"}, "c", "x", []),
    ({"$id": "dir/a.json", "$defs": {"b c": INTEGER | {"$id": "b.json"}}, "$ref": "b.json"}, 1, "x", []),
    ({"oneOf": [INTEGER, STRING]}, 1, None, []),
    ({"oneOf": [INTEGER, {"type": "number"}]}, 0.5, None, ["oneOf"]),
    (INTEGER | {"if": {"minimum": 3}, "then": {"maximum": 5}}, 4, 0.5, ["if"]),
    ({"allOf": [INTEGER | {"minimum": 5}, {"minimum": 1}]}, 5, 4, []),
    ({"anyOf": [INTEGER, holding(more={"$ref": "#/properties/x", "type": "integer"})]},
     {"more": 1}, {"more": "x"}, []),
    (
        {"type": "object", "patternProperties": {"a": INTEGER, "b": INTEGER}, "additionalProperties": False},
        {"ab": 1}, {"ab": "x"}, ["patternProperties"],
    ),
]  # fmt: skip


@pytest.mark.parametrize("as_tool", [False, True], ids=["response_format", "tool"])
@pytest.mark.parametrize(("field", "fitting", "wrong", "dropped"), FIELDS, ids=str)
def test_only_what_cannot_be_enforced_is_dropped_and_it_is_named(field, fitting, wrong, dropped, as_tool):
    schema = holding(x=field, unit={"enum": ["c", "f"]})
    matcher, notes = build(parameters=schema) if as_tool else build(schema=schema)

    def takes(x, unit):
        text = json.dumps({"x": x, "unit": unit})
        return reaches(matcher, f'\n{{"name": "f", "arguments": {text}}}\n</tool_call>' if as_tool else text)

    assert (takes(fitting, "c"), takes(wrong, "c"), takes(fitting, "cat")) == (True, False, False)
    assert "".join(notes).count("#/") == len(dropped)
    assert all(f"'#/properties/x/{word}'" in notes[0] for word in dropped)


@pytest.mark.parametrize(
    "flaw", [INTEGER | {"minimum": 3, "maximum": 2}, {"type": "int"}, {"$ref": "#/no"}], ids=str
)
def test_a_flaw_refuses_a_response_format_and_loosens_only_its_own_argument(flaw):
    schema = holding(x=flaw, unit={"const": "c"})
    with pytest.raises(InputError):
        build(schema=schema)
    matcher, notes = build(parser=FALLBACK, parameters=schema)
    call = '\n{"name": "f", "arguments": {"x": 3, "unit": "c"}}\n</tool_call>'
    assert (reaches(matcher, call), reaches(matcher, call.replace('"c"', '"f"')), len(notes)) == (
        True,
        False,
        1,
    )


@pytest.mark.parametrize("at_root", [True, False], ids=["inline", "by reference"])
@pytest.mark.parametrize(
    ("parser", "call"),
    [
        (QwenXmlParser(), "\n<function=f>\n<parameter=x>\n{}\n</parameter>\n</function>\n</tool_call>"),
        (GlmParser("\n"), "f\n<arg_key>x</arg_key>\n<arg_value>{}</arg_value>\n</tool_call>"),
    ],
    ids=["qwen", "glm"],
)
@pytest.mark.parametrize(
    "field",
    [
        {"$ref": "#/$defs/key"},
        {"allOf": [{"$ref": "#/$defs/key"}]},
        {"anyOf": [{"const": "k7"}, {"const": "k9"}, {"type": "null"}]},
        {"const": "k7"},
        STRING | {"pattern": "^k[79]$"},
        STRING | {"pattern": "(^k7$)|(^k9$|^x$)"},
        STRING | {"minLength": 2, "maxLength": 2},
        STRING | {"pattern": "^k[0-9]+$", "maxLength": 65536},
    ],
    ids=str,
)
def test_a_bare_string_is_bound_however_its_schema_is_written(field, parser, call, at_root):
    shared = {"key": STRING | {"enum": ["k7", "k9"]}, "all": holding(x=field)}
    root = holding(x=field) if at_root else {"$ref": "#/$defs/all"}
    matcher, notes = build(parser=parser, parameters=root | {"$defs": shared})
    assert [reaches(matcher, call.format(x)) for x in ("k7", " cat", "k7 cat", "")] == [
        True,
        False,
        False,
        False,
    ]
    assert not notes


def test_a_bound_bare_string_cannot_run_past_its_end_tag():
    matcher, _ = build(
        parser=QwenXmlParser(), parameters=holding(x=STRING | {"minLength": 3, "maxLength": 65536})
    )
    call = "\n<function=f>\n<parameter=x>\n{}\n</parameter>\n</function>"
    values = "a </parameter> b", "a", "a\n</parameter>\nb"
    assert [reaches(matcher, call.format(x)) for x in values] == [True, False, False]


@pytest.mark.parametrize(
    ("grammar", "sentence", "other"),
    [
        (r'root ::= "caf\u00e9"', "café", "cafe"),
        (r'root ::= "\[" [a-c] "\]"', "[b]", "[d]"),
        (r'root ::= "\x41\U0001F60E" [\]\-^] [+-] [^\x00-\x7f] [] "/\\"', "A😎^-é/\\", "A😎a-é/\\"),
        ("root ::= " + " | ".join(f'"w{i}"' for i in range(3000)), "w2999", "w3000"),
        ('root ::= w ("," root)?\nw ::= ' + " | ".join(f'"w{i}"' for i in range(3000)),
         "w1,w10,w2999", "w1,w3000"),
        ('root ::= num "0" "!"\nnum ::= [0-9]+', "00!", "0!"),
        ('root ::= [0-9]+ "0" root?', "1020", "12"),
        ('root ::= ("ab" | "a") "bc" root?', "abcabbc", "ac"),
        ('\ufeff# note\r\nroot ::= start Start 1st-a\r\nstart ::= "a" # note\r\n'
         'Start ::= "b"\r\n1st-a ::= | "c"\r\n', "ab", "ba"),
        ('root ::= "a"{ 2 , 3 } "b"{0} "c"*? "d"{1500}', "aaa" + "d" * 1500, "aab"),
        ('root ::= "a"\nroot ::= "b"', "b", "a"),
        ("root ::= " + "(" * 200 + '"a" root?' + ")" * 200, "aa", "b"),
        ('start: "a"+', "aa", "b"),
    ],
    ids=lambda text: text[:30],
)  # fmt: skip
def test_gbnf_is_read_as_llama_cpp_reads_it(grammar, sentence, other):
    matcher, notes = build(gbnf=grammar)
    assert (reaches(matcher, sentence), reaches(matcher, other), notes) == (True, False, [])


def test_a_grammar_too_intricate_for_lexemes_is_still_exact_and_said_to_be_slow(monkeypatch):
    monkeypatch.setattr("ringlet.text.grammar.gbnf_rules._BUDGET", 5)
    matcher, notes = build(gbnf='root ::= [0-9]+ "0" root?')
    assert (reaches(matcher, "1020"), reaches(matcher, "12"), "slow" in notes[0]) == (True, False, True)


def test_a_grammar_may_have_no_end():
    matcher, _ = build(gbnf='root ::= "a" root')
    assert np.flatnonzero(allowed(matcher))[0] == ord("a")


def test_gbnf_names_tokens():
    matcher, _ = build(gbnf=f'root ::= <think> !<[{THINK}]>* <[{THINK}]> "a"')
    assert matcher.validate_tokens([THINK, *b"xy", THINK, *b"ab"]) == 5


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('root ::= "a"\nb ::= c', "line 2.*'c' is not defined"),
        ('other ::= "a"', "no rule named root"),
        ('root ::= "a', "not closed"),
        (r'root ::= "\d"', r"escape \\d"),
        ('root ::= "a"{3,2}', "count"),
        ("root ::= *", "nothing to repeat"),
        ("root ::= <nothing>", "no token"),
        ("root ::= " + "(" * 300, "nested"),
    ],
)
def test_a_flawed_grammar_gets_its_line_and_cause(grammar, cause):
    with pytest.raises(InputError, match=cause):
        build(gbnf=grammar)
