"""The small BPE models of short texts, and the memory of vocabularies that were checked."""

import random

import pytest

from ringlet.errors import ModelError
from ringlet.gguf import Metadata
from ringlet.text import merges
from ringlet.text.merges import Bpe

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def random_keys(seed):
    """A token may come from several merges, in any order. `?` has no token, and its byte takes part."""
    rng, tokens, pairs = random.Random(seed), ["a", "b", "c", "<0x3F>"], []
    for _ in range(60):
        pairs.append(pair := rng.choices(tokens[: rng.choice([4, 12, 99])], k=2))
        tokens.append("".join(pair))
    rng.shuffle(pairs)
    tokens = [*dict.fromkeys([*tokens, *BYTES, "a?b", "cccc"])]
    return Metadata({"tokens": tokens, "merges": [" ".join(pair) for pair in pairs]})


@pytest.mark.parametrize("options", [{}, {"whole_words": True}, {"byte_tokens": True}])
@pytest.mark.parametrize("seed", range(5))
def test_a_short_text_gets_the_ids_of_the_whole_model(seed, options):
    short, whole = (Bpe(random_keys(seed), **options) for _ in range(2))
    whole.encode(["a" * (merges.MAX_SHORT_WORD + 1)])
    rng = random.Random(seed)
    for text in ["a?b", "cccc", *("".join(rng.choices("aabbc?", k=rng.randrange(30))) for _ in range(100))]:
        assert short.encode([text]) == whole.encode([text])
    assert "_whole" in vars(whole) and "_whole" not in vars(short)


def test_only_the_very_vocabulary_that_passed_is_not_checked_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(merges, "MIN_REMEMBERED_MERGES", 1)
    Bpe(good := Metadata({"tokens": ["a", "b", "ab"], "merges": ["a b"]}))
    for bad in [good.amended(tokens=["a", "b", "ba"]), good.amended(merges=["b a"])] * 2:
        with pytest.raises(ModelError, match="merges do not fit"):
            Bpe(bad)
    monkeypatch.setattr(merges, "_halves", None)
    Bpe(good)
