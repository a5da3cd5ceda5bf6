"""Under a limit, text is encoded in parts, and no further than it takes to know that it is too long."""

import random

import pytest

from ringlet.errors import ContextError, InputError
from ringlet.gguf import Metadata
from ringlet.text import ChatFormat, PromptBuilder, Tokenizer, TokenLimit, resolve_chat_params, tokenizer
from ringlet.text.byte_level import ByteLevel
from ringlet.text.pre_tokenizers import PRE_TOKENIZERS
from tests.support.vocabularies import sentencepiece, vocabulary

SCRAPS = [*"aZ09'/!+ \n\r\t中。\uff0cا²", "'s", "  ", "e\u0301", "123", "\u3000"]
MERGING = {"words": ["aa", "aaaa"], "merges": [("a", "a"), ("aa", "aa")]}


@pytest.fixture
def encoded(monkeypatch):
    """The length of each text that is merged, with parts of 100 characters and runs of 1,000."""
    lengths, encode = [], ByteLevel.encode
    monkeypatch.setattr(
        ByteLevel, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text)
    )
    monkeypatch.setattr(tokenizer, "_CHUNK", 100)
    monkeypatch.setattr(tokenizer, "MAX_WORD_CHARS", 1000)
    return lengths


@pytest.mark.parametrize("rule", {rule: name for name, rule in PRE_TOKENIZERS.items()}.values())
def test_a_cut_at_a_seam_changes_no_word(rule):
    model = ByteLevel(Metadata(vocabulary(pre=rule)).under("tokenizer.ggml."))
    text, parts, start = "".join(random.Random(0).choices(SCRAPS, k=10_000)), [], 0
    while start < len(text):
        parts.append(text[start : (start := model.boundary(text, start + 1, len(text)))])

    def words(text):
        return [word for word, _ in model._bpe.pre_tokenizer.pre_tokenize_str(text)]

    assert len(parts) > 500
    assert [word for part in parts for word in words(part)] == words(text)


def test_sentencepiece_gives_the_same_ids_in_parts(monkeypatch):
    monkeypatch.setattr(tokenizer, "_CHUNK", 3)
    pieces = ["▁", "a", "b", "▁a", "ab", "▁▁", "bb", "▁ab"]
    built = Tokenizer(Metadata(sentencepiece({piece: len(piece) for piece in pieces})))
    text = "".join(random.Random(0).choices(["a", "b", " ", "é", "<b>"], [5, 5, 5, 1, 1], k=2000))
    assert built.encode(text, TokenLimit(10**6)) == built.encode(text)


@pytest.mark.parametrize("unit", ["word is ", "a", "7", "<think>", "x<think>"])
def test_a_text_far_too_long_is_refused_before_most_of_it_is_encoded(encoded, unit):
    with pytest.raises(ContextError, match="at least") as refusal:
        Tokenizer(Metadata(vocabulary(**MERGING))).encode(unit * 100_000, TokenLimit(500, context=400))
    assert (refusal.value.context, 500 < refusal.value.tokens <= 100_000) == (400, True)
    assert sum(encoded) < 700


def test_a_chat_far_too_long_is_not_even_rendered():
    metadata = Metadata(vocabulary(template="{{ raise_exception('Rendered') }}"))
    prompter = PromptBuilder(ChatFormat(metadata, built := Tokenizer(metadata)), built)
    with pytest.raises(ContextError):
        prompter.chat(
            [{"role": "user", "content": "word " * 1000}], resolve_chat_params(), limit=TokenLimit(500, 400)
        )


def test_a_text_that_just_fits_is_whole(encoded):
    built = Tokenizer(Metadata(vocabulary(**MERGING)))
    for text in "a" * 1000, "aaaa, " * 200:
        ids = built.encode(text)
        assert built.encode(text, TokenLimit(len(ids))) == ids
        with pytest.raises(InputError, match=f"over {len(ids) - 1} tokens"):
            built.encode(text, TokenLimit(len(ids) - 1))


def test_a_run_too_long_to_encode_at_once_is_refused(encoded):
    with pytest.raises(InputError, match="1,000 characters with no break"):
        Tokenizer(Metadata(vocabulary(**MERGING))).encode("a" * 1001, TokenLimit(10**6))
    assert not encoded
