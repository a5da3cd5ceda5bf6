import json

import pytest
import sentencepiece
import transformers
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2 import tokenization_qwen2
from transformers.models.qwen3_5 import tokenization_qwen3_5

from ringlet.convert import convert
from ringlet.errors import ModelError
from ringlet.gguf import GGUFFile
from ringlet.text import Tokenizer as OurTokenizer
from tests.support.checkpoints import (
    END_OF_TEXT,
    IM_END,
    IM_START,
    TEMPLATE,
    THINK,
    VOCABULARY,
    byte_tokenizer,
    save_checkpoint,
    tiny_model,
    update_json,
)


@pytest.fixture
def folder(tmp_path):
    return save_checkpoint(tiny_model("llama", num_hidden_layers=1), tmp_path)


def keys(folder, prefix="tokenizer.ggml.", tokenizer=None):
    if tokenizer:
        tokenizer.save(str(folder / "tokenizer.json"))
    convert(folder, folder / "out.gguf", type="F16")
    return GGUFFile(folder / "out.gguf").metadata.under(prefix)


def test_the_vocabulary_fills_the_embedding(folder):
    found = keys(folder)
    assert found["tokens"][256:262] == [
        "th",
        "<|im_start|>",
        "<|im_end|>",
        "<think>",
        "<|endoftext|>",
        "[PAD261]",
    ]
    assert found["token_type"].tolist() == [1] * 257 + [3, 3, 4, 4] + [5] * (VOCABULARY - 261)
    assert (found["model"], found["merges"]) == ("gpt2", ["t h"])
    assert (found["eos_token_id"], found["add_bos_token"]) == (IM_END, False)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("qwen2", tokenization_qwen2.PRETOKENIZE_REGEX),
        ("qwen35", tokenization_qwen3_5.PRETOKENIZE_REGEX),
        ("llama-bpe", TikTokenConverter().pattern),
    ],
)
def test_rules_are_known_by_their_patterns(folder, name, pattern):
    assert keys(folder, tokenizer=byte_tokenizer(pattern))["pre"] == name


def test_smollm_isolates_digits_before_gpt2s_rule(folder):
    tokenizer = byte_tokenizer()
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    assert keys(folder, tokenizer=tokenizer)["pre"] == "smollm"


@pytest.mark.parametrize(
    ("rule", "named"),
    [
        (pre_tokenizers.Metaspace(), "Metaspace"),
        (pre_tokenizers.ByteLevel(add_prefix_space=True), "ByteLevel"),
        (byte_tokenizer(r"\w+|\W").pre_tokenizer, r"Split \+ ByteLevel"),
    ],
)
def test_other_rules_are_refused(folder, rule, named):
    tokenizer = byte_tokenizer()
    tokenizer.pre_tokenizer = rule
    with pytest.raises(ModelError, match=f"split by {named}"):
        keys(folder, tokenizer=tokenizer)


@pytest.mark.parametrize("prefixed", [True, False])
def test_sentencepiece_keeps_its_ids(folder, prefixed):
    """The pieces' ids are not in the order of their merges, and that order decides "abc"."""
    merges = [("b", "c"), ("a", "b"), ("▁", "a"), ("▁a", "bc")]
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abc", "ab", "▁a", "▁abc", "bc"]
    ids = {text: token for token, text in enumerate(pieces)}
    theirs = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    theirs.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * prefixed + [normalizers.Replace(" ", "▁")]
    )
    theirs.add_special_tokens(["<|im_end|>"])
    ours, text = OurTokenizer(keys(folder, "", theirs)), "abc ab cabc é abc"
    assert ours.encode(text) == theirs.encode(text).ids


def test_gemma4_keeps_its_merges_its_visible_tags_and_its_suppressed_ids(tmp_path):
    folder, merges = save_checkpoint(tiny_model("gemma4"), tmp_path / "gemma4"), [("b", "c"), ("a", "b")]
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {text: token for token, text in enumerate([*pieces, *"▁abc\n", "ab", "bc"])}
    theirs = transformers.GemmaTokenizer(vocab=vocab, merges=merges)
    theirs.add_tokens(["<|turn>", "<|tool_call>"], special_tokens=True)
    theirs.save_pretrained(folder)
    update_json(folder / "generation_config.json", suppress_tokens=[4])
    ours, text = OurTokenizer(written := keys(folder, "")), "abc ab\né c"
    assert written["tokenizer.ggml.model"] == "gemma4"
    assert ours.encode(text) == [theirs.bos_token_id, *theirs.encode(text)]
    vocabulary = ours.vocabulary
    assert [vocabulary.is_control(vocabulary.special_tokens[x]) for x in ("<|turn>", "<|tool_call>")] == [
        1,
        0,
    ]
    assert vocabulary.allowed_token_mask()[3:6] == [True, False, True]


def test_more_tokens_than_rows_are_refused(folder):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([f"<{n}>" for n in range(60)])
    with pytest.raises(ModelError, match="has the id 320, but vocab_size is 320"):
        keys(folder, tokenizer=tokenizer)


def test_bos_comes_from_the_post_processor(folder):
    update_json(folder / "tokenizer_config.json", bos_token={"content": "<|im_start|>"})
    assert keys(folder)["add_bos_token"] is False
    tokenizer = byte_tokenizer()
    prefix = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", IM_START)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), prefix])
    found = keys(folder, tokenizer=tokenizer)
    assert (found["bos_token_id"], found["add_bos_token"]) == (IM_START, True)


def test_every_configured_end_token_is_kept(folder):
    update_json(folder / "generation_config.json", eos_token_id=[END_OF_TEXT, IM_END, THINK])
    found = keys(folder)
    assert [found[f"{role}_token_id"] for role in ("eos", "eot", "eom")] == [IM_END, END_OF_TEXT, THINK]


def test_the_template_from_each_place_that_may_hold_it(folder):
    def templates():
        return dict(keys(folder, "tokenizer.chat_template"))

    assert templates() == {"": TEMPLATE}
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    update_json(folder / "tokenizer_config.json", chat_template=named)
    assert templates() == {"": "plain", "s": ["tool_use"], ".tool_use": "tools"}
    (folder / "chat_template.jinja").write_text("é\n", encoding="utf-8-sig", newline="\r\n")
    assert templates() == {"": "é\n"}
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "rag-v2.jinja").write_text("documents")
    assert templates() == {"": "é\n", "s": ["rag_v2"], ".rag_v2": "documents"}


def test_sampling_defaults(folder):
    assert not keys(folder, "general.sampling.")
    update_json(
        folder / "generation_config.json", temperature=1, top_k=20, top_p=0.75, repetition_penalty=1.25
    )
    found = keys(folder, "general.sampling.")
    assert dict(found) == {"temp": 1.0, "top_k": 20, "top_p": 0.75, "penalty_repeat": 1.25}
    assert (type(found["temp"]), type(found["top_k"])) == (float, int)


def test_greedy_defaults_and_those_that_gguf_drops(folder, capsys):
    update_json(folder / "generation_config.json", do_sample=False, temperature=0.5, no_repeat_ngram_size=3)
    assert keys(folder, "general.sampling.")["temp"] == 0
    assert "cannot hold the checkpoint's no_repeat_ngram_size" in capsys.readouterr().err
    (folder / "generation_config.json").unlink()
    update_json(folder / "config.json", top_k=7)
    assert dict(keys(folder, "general.sampling.")) == {"top_k": 7}


TEXTS = [
    "Pier  42 opened in 1987.",
    " the cafe\u0301 ﬁ",
    "a \u2003<|x|> \n b<|im_end|>a b<|im_end|> <y> c",
    "th he",
]


def assert_same_ids(folder):
    ours, theirs = OurTokenizer(keys(folder, "")), transformers.AutoTokenizer.from_pretrained(folder)
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]
    return ours


def rich_tokenizer():
    merges = [("t", "h"), ("Ġ", "Ġ"), ("Ġ", "4"), ("1", "9")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges), "Ġhe"]
    tokenizer = Tokenizer(models.BPE({text: token for token, text in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = byte_tokenizer().pre_tokenizer
    return tokenizer


@pytest.mark.parametrize(
    "change",
    [
        lambda t: setattr(t, "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=False)),
        lambda t: setattr(t, "normalizer", normalizers.NFC()),
        lambda t: setattr(t, "normalizer", normalizers.Sequence([normalizers.NFKC()])),
        lambda t: setattr(t.model, "ignore_merges", True),
        lambda t: t.add_tokens(
            [AddedToken("<|x|>", lstrip=True, rstrip=True), AddedToken("<y>", lstrip=True)]
        ),
    ],
    ids=["ByteLevel alone", "NFC", "NFKC", "ignore_merges", "stripping"],
)
def test_the_ids_are_the_checkpoints(folder, change):
    change(tokenizer := rich_tokenizer())
    tokenizer.save(str(folder / "tokenizer.json"))
    update_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    assert_same_ids(folder)


@pytest.mark.parametrize("legacy", [True, False])
def test_sentencepiece_as_transformers_saves_it(folder, legacy):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abc", "▁a", "▁b"]
    vocab, merges = {text: token for token, text in enumerate(pieces)}, [("▁", "a"), ("▁", "b")]
    theirs = transformers.LlamaTokenizer(vocab=vocab, merges=merges, legacy=legacy, add_bos_token=True)
    theirs.add_tokens(["<|im_end|>"], special_tokens=True)
    theirs.save_pretrained(folder)
    update_json(folder / "tokenizer_config.json", legacy=legacy)
    assert_same_ids(folder)


@pytest.mark.parametrize("settings", [{"add_bos_token": True}, {"legacy": True}, {"add_prefix_space": False}])
def test_a_sentencepiece_model_alone(folder, settings):
    (folder / "tokenizer.json").unlink()
    options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 315, "user_defined_symbols": ["<y>"]}
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS), model_writer=file, normalization_rule_name="identity", **options
        )
    update_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", **settings)
    assert_same_ids(folder)


def test_vocabulary_and_merges_in_files_of_their_own(folder):
    (folder / "tokenizer.json").unlink()
    rich_tokenizer().model.save(str(folder))
    (folder / "added_tokens.json").write_text(
        json.dumps({"<|im_end|>": 262, "<y>": 261, "<|endoftext|>": 263})
    )
    update_json(folder / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    assert_same_ids(folder)


def test_an_added_token_is_shown_unless_it_is_special_or_marks_turns(folder):
    added = {"<|x|>": False, "<y>": True, "<|turn|>": False}
    listed = {
        261 + i: {"content": text, "special": special} for i, (text, special) in enumerate(added.items())
    }
    update_json(folder / "tokenizer_config.json", added_tokens_decoder=listed, chat_template="<|turn|>")
    update_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    vocabulary = assert_same_ids(folder).vocabulary
    assert [vocabulary.is_control(token) for token in listed] == [False, True, True]


def test_a_normalizer_that_gguf_cannot_hold_is_refused(folder):
    tokenizer = byte_tokenizer()
    tokenizer.normalizer = normalizers.Lowercase()
    with pytest.raises(ModelError, match="the normalizer Lowercase"):
        keys(folder, tokenizer=tokenizer)
