"""Random GBNF grammars and JSON schemas, with what is needed to judge a matcher for them independently."""

import itertools
import json
from functools import cache

import numpy as np

from ringlet.gguf import Metadata
from ringlet.text import Tokenizer
from ringlet.text.grammar_builder import GrammarBuilder, GrammarSpec
from ringlet.text.parsers import FALLBACK
from tests.support.vocabularies import END, vocabulary

LETTERS, LONGEST = "abé", 5
WORDS = ["ab", "ba", "aa", "éab", '":', '",', '"}', "</parameter>", "\n</parameter>\n"]
TOKENIZER = Tokenizer(Metadata(vocabulary(words=WORDS)))


@cache
def _builder():
    return GrammarBuilder(TOKENIZER, (), ())


def build(*, gbnf=None, schema=None, parser=FALLBACK, parameters=None):
    """Return a matcher in this process, and its notes. With `parameters` it starts inside a call of `f`."""
    tools = {} if parameters is None else {"f": parameters}
    return _builder().build(GrammarSpec(parser, "continuing", tools, False, False, schema, gbnf))


def allowed(matcher):
    mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
    assert not matcher.is_error(), matcher.get_error()
    return mask > 0


def reaches(matcher, text):
    """Whether the masks let a model write `text`, in the longest tokens that they allow, and then end."""
    matcher, rest, vocabulary = matcher.deep_copy(), text.encode(), TOKENIZER.vocabulary
    words = [
        (vocabulary.bytes_of(token), token) for token in range(len(vocabulary) - len(WORDS), len(vocabulary))
    ]
    while rest:
        mask = allowed(matcher)
        options = [
            (data, token)
            for data, token in [*words, (rest[:1], rest[0])]
            if rest.startswith(data) and mask[token]
        ]
        if not options:
            return False
        data, token = max(options)
        matcher.consume_token(token)
        rest = rest[len(data) :]
    return bool(allowed(matcher)[END])


def babble(matcher, chance, liked=b"", tokens=300):
    """Return a random text that the masks allow, or None if it has not ended after so many `tokens`."""
    matcher, vocabulary, text = matcher.deep_copy(), TOKENIZER.vocabulary, b""
    weights = np.full(len(vocabulary), 0.05)
    weights[[*liked, *b"0123456789", *range(len(vocabulary) - len(WORDS), len(vocabulary))]] = 1
    weights[[END, *b'"}]<\n']] = 8
    for _ in range(tokens):
        (token,) = chance.choices(range(len(weights)), (weights * allowed(matcher)).tolist())
        if token == END:
            return text.decode()
        matcher.consume_token(token)
        text += vocabulary.bytes_of(token)
    return None


def random_gbnf(chance):
    """Return a grammar's text, and all its sentences of up to LONGEST characters, found by a fixed point."""
    names = ["root", "x", "y-1"][: chance.randint(1, 3)]
    sentences = {name: set() for name in names}

    def joined(left, right):
        return {a + b for a in left for b in right if len(a + b) <= LONGEST}

    def repeated(item, low, high):
        total, power = set(), {""}
        for count in range((low + LONGEST if high is None else high) + 1):
            total |= power if count >= low else set()
            power = joined(power, item)
        return total

    def expression(depth):
        match chance.choice("tcrr" if not depth else "tcrssaapp"):
            case "t":
                word = "".join(chance.choices(LETTERS, k=chance.choice([0, 1, 1, 2, 3])))
                return json.dumps(word), lambda: {word}
            case "c":
                text, members = chance.choice(
                    [("[ab]", "ab"), ("[^a]", "bé"), (".", LETTERS), ("[b-\\xe9]", "bé")]
                )
                return text, lambda: set(members)
            case "r":
                name = chance.choice(names)
                return name, lambda: sentences[name]
            case "s":
                (a, first), (b, second) = expression(depth - 1), expression(depth - 1)
                return f"{a} {b}", lambda: joined(first(), second())
            case "a":
                (a, first), (b, second) = expression(depth - 1), expression(depth - 1)
                return f"({a} |\n{b})", lambda: first() | second()
        a, item = expression(depth - 1)
        sign, *bounds = chance.choice(
            [("*", 0, None), ("+", 1, None), ("?", 0, 1), ("{2}", 2, 2), ("{1,3}", 1, 3), ("{2,}", 2, None)]
        )
        return f"({a}){sign}", lambda: repeated(item(), *bounds)

    bodies = {name: expression(3) for name in names}
    while (grown := {name: body() for name, (_, body) in bodies.items()}) != sentences:
        sentences |= grown
    if not all(sentences.values()):  # A rule that never ends leads a model into a dead end.
        return random_gbnf(chance)
    return "".join(f"{name} ::= {text} # note\n" for name, (text, _) in bodies.items()), sentences["root"]


def sentences_of(matcher, prefix=""):
    """Return all texts of up to LONGEST letters that the matcher takes."""
    found = {prefix} if matcher.is_accepting() else set()
    for letter in LETTERS if len(prefix) < LONGEST else ():
        if matcher.validate_tokens(tokens := list(letter.encode())) == len(tokens):
            (longer := matcher.deep_copy()).consume_tokens(tokens)
            found |= sentences_of(longer, prefix + letter)
    return found


SCALARS = [None, True, False, -3, 0, 1, 2, 12, 2.5, "", "a", "ab", "ba", "abab", 'é"\n']


def random_value(chance, depth=2):
    match chance.choice("sssao" if depth else "s"):
        case "a":
            return [random_value(chance, depth - 1) for _ in range(chance.randint(0, 3))]
        case "o":
            return {
                key: random_value(chance, depth - 1) for key in chance.sample("abc", chance.randint(0, 3))
            }
    return chance.choice(SCALARS)


def random_schema(chance, depth=2, kind=None, refers=True):
    """Return a schema of keywords that can all be enforced. It may refer to `#/$defs/d`."""

    def inner():
        return random_schema(chance, depth - 1, refers=refers)

    def some(**keywords):
        return {word: value for word, value in keywords.items() if chance.random() < 0.4}

    low, high = chance.randint(0, 2), chance.randint(1, 3)
    match kind or chance.choice("nnssetr" + "ooaauui" * bool(depth)):
        case "n":
            bounds = some(minimum=low - 2, maximum=4 * high, exclusiveMinimum=low, multipleOf=high)
            return {"type": chance.choice(["integer", ["integer", "null"]])} | bounds
        case "s":
            pattern = chance.choice(["^a", "b$", "^(ab)+$", "^a$|ba"])
            return {"type": "string"} | some(minLength=low, maxLength=high + 1, pattern=pattern)
        case "e":
            return chance.choice([{"enum": chance.sample(SCALARS, high)}, {"const": chance.choice(SCALARS)}])
        case "r" if refers:
            return {"$ref": "#/$defs/d"}
        case "o":
            properties = {key: inner() for key in chance.sample("abc", high)}
            others = chance.choice([False, False, True, inner()])
            return {"type": "object", "properties": properties, "additionalProperties": others} | some(
                required=list(properties)[:low]
            )
        case "a":
            return {"type": "array", "items": inner()} | some(
                minItems=low, maxItems=high, prefixItems=[inner()]
            )
        case "u":
            return {"anyOf": [inner(), inner()]}
        case "i":
            shared = chance.choice("nsoa")
            return {
                "allOf": [
                    random_schema(chance, depth - 1, shared, refers)
                    if depth > 1 or shared in "ns"
                    else inner()
                    for _ in "12"
                ]
            }
    return chance.choice([True, {}, {"type": "boolean"}, {"type": "number"}, {"not": {}}, {"type": "string"}])


def random_root(chance, kind=None):
    definition = random_schema(chance, 1, refers=chance.random() < 0.3)
    if "$ref" in json.dumps(definition):  # A validator needs each cycle to pass through a value.
        definition = {"anyOf": [{"type": "null"}, {"type": "array", "items": definition}]}
    schema = random_schema(chance, 2, kind)
    return (schema if isinstance(schema, dict) else {}) | {"$defs": {"d": definition}}


def orderings(value):
    """Yield `value` with its objects' keys in every order."""
    if isinstance(value, dict):
        for keys in itertools.permutations(value):
            for items in itertools.product(*(orderings(value[key]) for key in keys)):
                yield dict(zip(keys, items, strict=True))
    elif isinstance(value, list):
        yield from map(list, itertools.product(*map(orderings, value)))
    else:
        yield value
