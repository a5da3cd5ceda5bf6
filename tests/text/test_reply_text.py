import pytest

from ringlet.gguf import Metadata
from ringlet.text import IncrementalDetokenizer, Tokenizer
from tests.support.vocabularies import END_THINK, FIRST_WORD, START, vocabulary

VOCABULARY = Tokenizer(Metadata(vocabulary(words=["quick", " brown"]))).vocabulary
QUICK, BROWN = FIRST_WORD, FIRST_WORD + 1


def pieces(tokens, *stops):
    text = IncrementalDetokenizer(VOCABULARY, stops)
    return [*map(text.add, tokens), text.finish()], text.stopped


def test_a_character_waits_for_all_its_bytes():
    assert pieces("é🦊".encode()) == (["", "é", "", "", "", "🦊", ""], False)


def test_a_stray_byte_is_replaced_and_a_character_cut_short_is_dropped():
    assert "".join(pieces(b"\x80a\xf0\x9f")[0]) == "\ufffda"


def test_control_tokens_are_hidden_and_tags_are_shown():
    assert pieces([START, END_THINK])[0] == ["", "</think>", ""]


def test_no_part_of_a_stop_string_is_sent():
    assert pieces([QUICK, BROWN, QUICK], "ck bro") == (["qui", "", "", ""], True)


def test_held_text_is_sent_once_it_cannot_be_a_stop():
    assert pieces([QUICK, BROWN], "ck bra") == (["qui", "ck brown", ""], False)
    assert pieces([QUICK], "ck bro") == (["qui", "ck"], False)


@pytest.mark.parametrize(
    ("tokens", "stops", "expected"),
    [(b"aaab", ["aab"], "a"), ([BROWN], ["wn", "ro"], " b"), ("x🦊y".encode(), ["🦊"], "x")],
)
def test_text_ends_before_the_first_stop(tokens, stops, expected):
    sent, stopped = pieces(tokens, *stops)
    assert ("".join(sent), stopped) == (expected, True)
