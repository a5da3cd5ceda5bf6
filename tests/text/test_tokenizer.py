import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringlet.errors import InputError, ModelError
from ringlet.gguf import Metadata
from ringlet.text import Tokenizer
from ringlet.text.special_tokens import SpecialTokens
from tests.support.vocabularies import END, END_THINK, FIRST_WORD, START, THINK, UNUSED, spelled, vocabulary


def tokenizer(**parts):
    return Tokenizer(Metadata(vocabulary(**parts)))


def words(rule, text):
    """With every run of bytes merged to the full, the tokens are the words that the rule cuts."""
    letters = spelled(text)
    runs = {letters[start:end] for end in range(len(letters) + 1) for start in range(end - 1)}
    runs = sorted(runs, key=lambda run: (len(run), run))
    tokens = [*vocabulary()["tokenizer.ggml.tokens"], *runs]
    metadata = vocabulary(pre=rule, tokens=tokens, token_type=np.ones(len(tokens), int), add_bos_token=False)
    metadata["tokenizer.ggml.merges"] = [
        f"{run[:cut]} {run[cut:]}" for run in runs for cut in range(1, len(run))
    ]
    built = Tokenizer(Metadata(metadata))
    return [built.decode([token]) for token in built.encode(text)]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("llama-bpe", ["I", "'M", " ", "123", "45", " ", " ok", "!\n\n", "(x"]),
        ("qwen2", ["I", "'M", " ", "1", "2", "3", "4", "5", " ", " ok", "!\n\n", "(x"]),
        ("smollm", ["I", "'", "M", " ", "1", "2", "3", "4", "5", " ", " ok", "!", "\n", "\n", "(", "x"]),
        ("gpt-2", ["I", "'", "M", " 12345", " ", " ok", "!", "\n", "\n", "(", "x"]),
        ("gpt-4o", ["I'M", " get", "HTTPCode", " ", "123", "45", "!\n/", "x", " Été", "Ça"]),
        ("tekken", ["I", "'M", " get", "HTTPCode", " ", "1", "2", "!\n/", "x", " नमस्ते"]),
        ("dbrx", ["I", "'M", " ", "123", "45"]),
        ("default", ["I", "'", "M", " ", "123", "45", " ", "+=", " x", " `", "y"]),
        ("falcon", ["I", "'", "M", " ", "123", "45", " ", "+=", " x", "!", "\n", "\n", "y"]),
        ("deepseek-coder", ["I", "'", "M", " ", "1", "2", " +", " x", " (!", "\n", "\n", " ", "中文", "é"]),
        ("deepseek-llm", ["I", "'", "M", " ", "12345", " +(", " Да", "中文", "。", " ا ا", "  ", "\n"]),
        ("deepseek-v3", ["I", "'M", " ", "123", "45", " x", ".py", " +(", "中文かな", "abc", "\n\n"]),
        ("kimi-k2", ["I'M", " ", "123", "45", " camel", "Case", "中文", "かな", ".\n", "/", "1"]),
        ("qwen2", ["नमस", "्त", "े"]),
        ("qwen35", ["नमस्ते"]),
        ("qwen35", ["สวัสดี", " ", "4", "2"]),
    ],
)
def test_each_rule_cuts_its_own_words(rule, expected):
    assert words(rule, "".join(expected)) == expected


def test_merges_apply_by_rank():
    built = tokenizer(words=["bc", "ab"], merges=[("b", "c"), ("a", "b")])
    assert built.encode("abc ab") == [ord("a"), FIRST_WORD, ord(" "), FIRST_WORD + 1]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("llama3", [FIRST_WORD]),
        ("pixtral", [FIRST_WORD]),
        ("glm4", [FIRST_WORD]),
        ("chatglm-bpe", [*b"cat"]),
        ("joyai-llm", [*b"cat"]),
        ("deepseek-r1-qwen", [*b"cat"]),
        ("llama4", [*b"cat"]),
        ("dbrx", [*b"cat"]),
        ("smaug-bpe", [*b"cat"]),
    ],
)
def test_only_some_rules_take_a_known_word_without_merging(rule, expected):
    assert tokenizer(pre=rule, words=["cat"], add_bos_token=False).encode("cat") == expected


@pytest.mark.parametrize(
    ("keys", "opening"),
    [
        ({"pre": "qwen2"}, []),
        ({"pre": "qwen2", "add_bos_token": True}, [START]),
        ({"pre": "llama-bpe"}, [START]),
        ({"pre": "llama-bpe", "add_bos_token": False}, []),
    ],
)
def test_bos_follows_the_file_and_then_the_rule(keys, opening):
    built = tokenizer(**keys)
    assert built.encode("hi") == [*opening, *b"hi"]
    assert built.decode(built.encode("hi")) == "hi"
    assert built.encode("<|im_start|>hi") == [START, *b"hi"]


def test_markers_in_a_raw_prompt_are_tokens():
    assert tokenizer().encode("<think>a</think><|im_end|>") == [THINK, ord("a"), END_THINK, END]


def test_generation_ends_at_named_ids_and_at_known_markers():
    built = tokenizer(words=["</s>"], eos_token_id=7, eot_token_id=8, padding_token_id=9)
    assert built.vocabulary.end_tokens == {7, 8, END}  # and not at "</s>", which is a plain word here


@pytest.mark.parametrize("marker", ["[EOT]", "[EOS]"])
def test_kimis_markers_end_generation(marker):
    built = tokenizer(words=[marker], token_type=np.array([1] * FIRST_WORD + [3]))
    assert FIRST_WORD in built.vocabulary.end_tokens


def test_gpt_oss_goes_on_after_the_end_of_a_message():
    def ends(*special_tokens):
        kinds = np.array([1] * 261 + [3] * len(special_tokens))
        return tokenizer(words=special_tokens, token_type=kinds).vocabulary.end_tokens - {END}

    assert ends("<|end|>") == {FIRST_WORD}
    assert ends("<|end|>", "<|return|>", "<|call|>") == {FIRST_WORD + 1, FIRST_WORD + 2}


@given(st.sets(st.text("a(", min_size=1, max_size=24)), st.lists(st.text("a(b", max_size=3)), st.randoms())
def test_the_longest_marker_at_the_first_place_wins(special_tokens, others, random):
    special_tokens |= {"a" * 17, "a" * 18, "a" * 20}
    parts = [*sorted(special_tokens), *others]
    text = "".join(random.sample(parts, len(parts)))
    longest_first = "|".join(map(re.escape, sorted(special_tokens, key=len, reverse=True)))
    assert [*SpecialTokens(special_tokens).split(text)] == re.split(f"({longest_first})", text)


def test_only_unused_ids_cannot_be_drawn():
    drawable = tokenizer(words=["cat"]).vocabulary.allowed_token_mask()
    assert [token for token, allowed in enumerate(drawable) if not allowed] == [UNUSED]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text() | st.sampled_from(["<think>", "<|im_end|>", "<|im_", "\r\n"])).map("".join))
def test_decoding_undoes_encoding(text):
    built = tokenizer(pre="qwen35")
    assert built.decode(built.encode(text)) == text


@pytest.mark.parametrize("character", "a \n1")
def test_a_very_long_run_is_encoded(character):
    built = tokenizer(words=["aa"], merges=[("a", "a")])
    assert built.encode(character * 100_000) == (
        [FIRST_WORD] * 50_000 if character == "a" else [ord(character)] * 100_000
    )


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pre": "viking"}, "'viking' is not supported.*qwen35"),
        ({"model": "rwkv"}, "'rwkv' is not supported"),
        ({"tokens": np.arange(261)}, "tokens, which must be an array of strings"),
        ({"token_type": ["normal"] * 261}, "token_type, which must be an array of numbers"),
        ({"merges": [("<|im_start|>", "<|im_start|>")]}, "merges do not fit"),
        ({"merges": [("no", "such")]}, "merges do not fit"),
        ({"token_type": np.ones(3, int)}, "261 tokens but 3 token types"),
    ],
)
def test_a_tokenizer_that_cannot_be_built_is_refused(keys, cause):
    with pytest.raises(ModelError, match=cause):
        tokenizer(**keys)


def test_bad_text_and_bad_ids_are_refused():
    with pytest.raises(InputError, match="not valid Unicode at character 3"):
        tokenizer().encode("caf\udce9")
    for token in (-1, 261):
        with pytest.raises(InputError, match=f"no token {token}"):
            tokenizer().decode([token])


@pytest.mark.parametrize(("rule", "expected"), [("qwen2", "é"), ("qwen35", "é"), ("smollm", "e\u0301")])
def test_qwens_rules_compose_characters_as_its_checkpoints_do(rule, expected):
    assert tokenizer(pre=rule).encode("e\u0301") == [*expected.encode()]


@pytest.mark.parametrize(
    ("architecture", "last", "rule"),
    [("llama", None, "default"), ("qwen3", None, "qwen2"), ("llama", "<|eot_id|>", "llama-bpe")],
)
def test_a_file_that_names_no_rule_gets_its_familys(architecture, last, rule, capsys):
    metadata = vocabulary(words=[*map(str, range(1000, 129_009 - FIRST_WORD)), last] if last else ())
    del metadata["tokenizer.ggml.pre"]
    assert f"({rule})" in str(Tokenizer(Metadata(metadata | {"general.architecture": architecture})))
    assert f"takes {rule!r}" in capsys.readouterr().err
