import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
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
    assert found["token_type"].tolist() == [1] * 257 + [3, 3, 4, 3] + [5] * (VOCABULARY - 261)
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
        (pre_tokenizers.ByteLevel(add_prefix_space=False), "ByteLevel"),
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
    assert keys(folder, "tokenizer.")["chat_template"] == TEMPLATE
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    update_json(folder / "tokenizer_config.json", chat_template=named)
    assert keys(folder, "tokenizer.")["chat_template"] == "plain"
    (folder / "chat_template.jinja").write_text("é", encoding="utf-8")
    assert keys(folder, "tokenizer.")["chat_template"] == "é"


def test_sampling_defaults(folder):
    assert not keys(folder, "general.sampling.")
    update_json(
        folder / "generation_config.json", temperature=1, top_k=20, top_p=0.75, repetition_penalty=1.25
    )
    found = keys(folder, "general.sampling.")
    assert dict(found) == {"temp": 1.0, "top_k": 20, "top_p": 0.75, "penalty_repeat": 1.25}
    assert (type(found["temp"]), type(found["top_k"])) == (float, int)
