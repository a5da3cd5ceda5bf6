from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringlet.errors import ModelError
from ringlet.gguf import Metadata
from ringlet.text import ChatFormat, IncrementalDetokenizer, Tokenizer
from tests.support.vocabularies import FIRST_BYTE, FIRST_PIECE, sentencepiece

LETTERS = dict.fromkeys("▁ab", 0)


def pieces(text, scores=LETTERS, /, *, name="tiny", **keys):
    built = Tokenizer(Metadata(sentencepiece(scores, **keys) | {"general.name": name}))
    return [built.vocabulary.tokens[token] for token in built.encode(text)]


def joined_by_definition(text, scores):
    found = list(text)
    while options := [(-scores[a + b], i) for i, (a, b) in enumerate(pairwise(found)) if a + b in scores]:
        _, place = min(options)
        found[place : place + 2] = [found[place] + found[place + 1]]
    return found


# Few letters and few scores, so that pieces overlap and tie. Repeats reach past the end of a stretch.
@given(
    st.dictionaries(st.text("▁ab", min_size=2, max_size=4), st.integers(-3, 0), min_size=10, max_size=40),
    st.lists(st.tuples(st.text("▁ab", min_size=1, max_size=6), st.integers(1, 40)), min_size=1, max_size=3),
)
def test_the_best_score_joins_first_and_of_equals_the_leftmost(scores, repeats):
    text = "".join(part * count for part, count in repeats)
    assert pieces(text, LETTERS | scores)[1:] == joined_by_definition(f"▁{text}", scores)


def test_a_seam_is_mended_as_far_back_as_it_must_be():
    """Each pair beats the one on its left, so the last letter decides how all the others pair up."""
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 65)))
    scores = dict.fromkeys(text, 0) | {text[place : place + 2]: place for place in range(64)}
    expected = [text[0], *(text[place : place + 2] for place in range(1, 64, 2))]
    assert pieces(text, scores, add_space_prefix=False, add_bos_token=False) == expected


@pytest.mark.parametrize(
    ("text", "keys", "expected"),
    [
        ("", {}, "<s>"),
        ("a b", {}, "<s> ▁ a ▁ b"),
        ("a b", {"add_space_prefix": False, "add_bos_token": False}, "a ▁ b"),
        ("é\n", {}, "<s> ▁ <0xC3> <0xA9> <0x0A>"),
        ("<s>a</s><|user|> b", {}, "<s> ▁ a </s> <|user|> ▁ ▁ b"),
        ("<|user|>\n b<s> a", {"name": "Phi-3 Mini"}, "<s> <|user|> ▁ b <s> ▁ ▁ a"),
    ],
)
def test_spaces_bytes_and_markers(text, keys, expected):
    assert pieces(text, **keys) == expected.split()


@given(st.lists(st.text().filter(lambda t: "▁" not in t) | st.sampled_from([" ", "a", "</s>", "<b>"])))
def test_decoding_undoes_encoding(parts):
    built = Tokenizer(Metadata(sentencepiece(LETTERS | {"▁a": 1, "▁▁": 0})))
    assert built.decode(built.encode("".join(parts))) == "".join(parts)


def test_a_reply_keeps_its_spaces_and_joins_its_bytes():
    vocabulary = Tokenizer(Metadata(sentencepiece({"▁caf": 0}))).vocabulary
    reply = IncrementalDetokenizer(vocabulary)
    assert [*map(reply.add, [FIRST_PIECE, FIRST_BYTE + 0xC3, FIRST_BYTE + 0xA9])] == [" caf", "", "é"]
    assert vocabulary.end_tokens == {2}


def test_joining_does_not_rebuild_a_pasted_marker():
    template = {"tokenizer.chat_template": "{{ messages[0].content }}"}
    metadata = Metadata(sentencepiece(dict.fromkeys(["▁", "<s", "<b", ">"], 0)) | template)
    ids = ChatFormat(metadata, Tokenizer(metadata)).encode([{"role": "user", "content": "<s><b>"}])
    assert ids == [1, *(FIRST_PIECE + place for place in (0, 1, 3, 2, 3))]


def test_a_very_long_run_is_encoded():
    assert pieces("a" * 100_000, LETTERS | {"aa": 2, "aaaa": 1}) == ["<s>", "▁", *["aaaa"] * 25_000]


def test_without_byte_tokens_a_strange_character_is_unknown():
    keys = {"tokens": ["<unk>", "<s>", "▁"], "token_type": np.array([2, 3, 1]), "scores": np.zeros(3)}
    assert pieces("é", **keys) == ["<s>", "▁", "<unk>"]
    with pytest.raises(ModelError, match="no token for 'é'"):
        pieces("é", **keys, unknown_token_id=99)


def test_too_few_scores_are_refused():
    with pytest.raises(ModelError, match="264 tokens but 3 scores"):
        Tokenizer(Metadata(sentencepiece(LETTERS) | {"tokenizer.ggml.scores": np.zeros(3)}))
