import numpy as np
import pytest
import torch

import ringlet
from ringlet import InputError, Reply
from tests.support.scripted import SENTENCE, SENTENCE_IDS, VOCABULARY, write_scripted
from tests.support.vocabularies import END, START

HELLO = [{"role": "user", "content": "Hello"}]


def test_the_public_names_are_these_and_no_others(model):
    errors = {"RingletError", "ModelError", "InputError", "DeviceError"}
    others = {"load_tokenizer", "Tokenizer", "nn", "ops", "quantize", "PackedTensor"}
    assert set(ringlet.__all__) == {"load", "Model", "Reply", "__version__", *errors, *others}
    assert all(getattr(ringlet, name) for name in ringlet.__all__)
    methods = {"generate", "chat", "stream", "tokenize", "detokenize", "logits", "embed", "rerank", "close"}
    assert {name for name in dir(model) if not name.startswith("_")} == methods


@pytest.mark.parametrize("prompt", ["Hi\n", [72, 10], (10,), np.array([72, 10]), torch.tensor([72, 10])])
def test_text_or_ids_are_continued_to_the_end_token(model, prompt):
    assert model.generate(prompt) == Reply(SENTENCE, SENTENCE_IDS, "stop")


def test_a_list_of_prompts_gives_a_list_in_order(model):
    assert model.generate(["a", list(b"b"), "!"], max_tokens=3) == [
        Reply("bab", list(b"bab"), "length"),
        Reply("aba", list(b"aba"), "length"),
        Reply(".", list(b"."), "stop"),
    ]
    assert model.generate([]) == []


def test_chat_applies_the_template(model):
    assert model.chat([{"role": "user", "content": "a"}]) == Reply(SENTENCE, SENTENCE_IDS, "stop")


@pytest.mark.parametrize("prompt", ["\n", [10], HELLO])
def test_a_stream_yields_whole_characters(model, prompt):
    assert list(model.stream(prompt)) == ["[bold]The", " quick", " brown", " :fox: ", "🦊", "."]


@pytest.mark.parametrize("stop", ["ck bro", ["never", "ck bro"]])
def test_a_stop_string_ends_the_reply_before_itself(model, stop):
    assert model.chat(HELLO, stop=stop) == Reply("[bold]The qui", SENTENCE_IDS[:3], "stop")
    assert list(model.stream(HELLO, stop=stop)) == ["[bold]The", " qui"]


def test_text_held_for_a_stop_string_arrives_at_the_limit(model):
    assert model.chat(HELLO, stop="ck bro", max_tokens=2).text == "[bold]The quick"


def test_a_limit_of_zero_gives_an_empty_reply(model):
    assert model.generate("a", max_tokens=0) == Reply("", [], "length")


def test_an_unused_token_is_never_drawn(model):
    assert model.generate("!", temperature=0).tokens == list(b".")


def test_the_context_bounds_prompt_and_reply(scripted_file):
    with ringlet.load(scripted_file, device="cpu", context=16) as model:
        reply = model.generate("a" * 12)
        assert reply == Reply("baba", list(b"baba"), "length")
        with pytest.raises(InputError, match=r"17.*16"):
            model.stream("a" * 17)


def test_a_seed_repeats_a_reply(model):
    first, again, other = (model.generate("?", seed=seed, max_tokens=24).text for seed in (1, 1, 2))
    assert set(first) == {"x", "y"}
    assert first == again != other


@pytest.mark.parametrize(
    ("key", "value", "override"),
    [
        ("temp", 0.0, {"temperature": 1}),
        ("top_k", 1, {"top_k": 0}),
        ("top_p", 0.1, {"top_p": 1}),
        ("min_p", 0.9, {"min_p": 0}),
    ],
)
def test_the_call_beats_the_file_which_beats_the_defaults(tmp_path, key, value, override):
    path = write_scripted(tmp_path / "greedy.gguf", {f"general.sampling.{key}": value})
    with ringlet.load(path, device="cpu") as model:
        assert model.generate("?", seed=1, max_tokens=24, **dict.fromkeys(override)).text == "x" * 24
        assert "y" in model.generate("?", seed=1, max_tokens=24, **override).text


def test_a_file_may_switch_settings_off_with_minus_one(tmp_path):
    keys = {f"general.sampling.{key}": np.int32(-1) for key in ("top_k", "penalty_last_n")}
    with ringlet.load(write_scripted(tmp_path / "off.gguf", keys), device="cpu") as model:
        assert model.generate("!").text == "."


def test_tokenize_and_detokenize_are_inverses(model):
    assert model.tokenize("<|im_start|>é<|im_end|>") == [START, 0xC3, 0xA9, END]
    assert model.detokenize(np.array([START, 0xC3, 0xA9, END])) == "<|im_start|>é<|im_end|>"


def test_logits_score_the_token_after_each(model):
    logits = model.logits(list(b"a?"))
    expected = torch.zeros(2, VOCABULARY)
    expected[0, ord("b")], expected[1, ord("x")], expected[1, ord("y")] = 40, 40, 39.5
    torch.testing.assert_close(logits, expected, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "empty"),
        ([VOCABULARY], {}, str(VOCABULARY)),
        ([1.5], {}, "not token ids"),
        (b"bytes", {}, "not token ids"),
        (None, {}, "not token ids"),
        (HELLO, {}, r"messages to chat\(\)"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"max_tokens": 1.5}, "max_tokens"),
        ("a", {"stop": ""}, "stop"),
        ("a", {"stop": [10]}, "stop"),
        ("a", {"temperature": -1}, "temperature"),
    ],
)
def test_bad_calls_are_refused(model, prompt, options, cause):
    with pytest.raises(InputError, match=cause):
        model.generate(prompt, **options)


def test_options_are_keywords_and_a_typo_is_named(model):
    with pytest.raises(TypeError):
        model.generate("a", 5)
    with pytest.raises(TypeError, match=r"'temp'.*temperature"):
        model.generate("a", temp=0)
