"""Gemma 4's tokenizer, and WordPiece."""

import random

import numpy as np
import pytest

from ringlet.errors import ModelError
from ringlet.gguf import Metadata
from ringlet.text import Tokenizer, TokenLimit, tokenizer
from tests.support.vocabularies import sentencepiece

PIECES = ["▁", "a", "b", "\n", "ab", "▁a", "▁ab", "\n\n", "\n\n\n", "b\n"]
WORDS = ["[UNK]", "[CLS]", "[SEP]", "▁cafe", "▁Café", "▁ca", "s", "▁s", "▁!", "▁#"]


def gemma4():
    merges = ["b \n", "▁ a", "a b", "▁ ab", "\n \n"]
    return Tokenizer(Metadata(sentencepiece(dict.fromkeys(PIECES, 0), model="gemma4", merges=merges)))


def bert(**changes):
    keys = {"model": "bert", "tokens": WORDS, "token_type": np.array([3, 3, 3] + [1] * 7)}
    keys |= {"unknown_token_id": 0, "cls_token_id": 1, "seperator_token_id": 2} | changes
    return Tokenizer(Metadata({f"tokenizer.ggml.{key}": value for key, value in keys.items()}))


def spelled(built, text):
    return [built.vocabulary.tokens[token] for token in built.encode_without_bos(text, controls=True)]


def test_gemma4_merges_by_rank_within_a_line_and_takes_a_gap_whole():
    built, text = gemma4(), "ab ab\n\n\né\n\n\n\n"
    assert spelled(built, text) == ["ab", "▁a", "b", "\n\n\n", "<0xC3>", "<0xA9>", "\n\n", "\n\n"]
    assert built.decode(built.encode(text)) == text


def test_gemma4_starts_with_bos_although_early_files_deny_it():
    keys = sentencepiece({"a": 0}, model="gemma4", merges=[], bos_token_id=1, add_bos_token=False)
    assert Tokenizer(Metadata(keys)).bos_ids == [1]


def test_gemma4_must_be_able_to_spell_every_byte():
    keys = sentencepiece({"a": 0}, model="gemma4", merges=[])
    keys["tokenizer.ggml.tokens"] = [text.replace("0xC3", "none") for text in keys["tokenizer.ggml.tokens"]]
    with pytest.raises(ModelError, match="lacks some of its byte tokens"):
        Tokenizer(Metadata(keys))


def test_wordpiece_takes_the_longest_tokens_of_each_normalized_word():
    built = bert()
    assert spelled(built, "CAFÉS!s\n cas cat ##") == [
        "▁cafe",
        "s",
        "▁!",
        "▁s",
        "▁ca",
        "s",
        "[UNK]",
        "▁#",
        "▁#",
    ]
    assert (built.bos_ids, built.eos_ids, built.decode(built.encode("Cafés  s"))) == ([1], [2], "cafes s")
    assert spelled(bert(**{"normalizer.lowercase": False}), "Café") == ["▁Café"]
    with pytest.raises(ModelError, match="no token for unknown words"):
        bert(unknown_token_id=99)


@pytest.mark.parametrize("make", [gemma4, bert])
def test_the_ids_are_the_same_in_parts(make, monkeypatch):
    monkeypatch.setattr(tokenizer, "_CHUNK", 20)
    text = "".join(random.Random(0).choices(["a", "b", " ", "\n", "ca", "s", "é"], k=3000))
    assert make().encode(text, TokenLimit(10**6)) == make().encode(text)
