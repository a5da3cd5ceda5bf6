"""Builds the tokenizer of a checkpoint that has no tokenizer.json, as its class in `transformers` does."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from ringlet.convert.checkpoint import Checkpoint
from ringlet.convert.files import read_text
from ringlet.errors import ModelError
from ringlet.text.pre_tokenizers import PRE_TOKENIZERS
from ringlet.text.sentencepiece import SPACE

_RULES = {"gpt2": "gpt-2", "qwen3_5": "qwen35", "qwen": "qwen2"}  # by the start of the class's name


def from_merges(checkpoint: Checkpoint, settings: dict[str, Any]) -> Tokenizer:
    """Build a byte-level BPE from vocab.json and merges.txt. Only its class says how it splits words."""
    lines = read_text(checkpoint.folder / "merges.txt").split("\n")
    merges = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
    tokenizer = Tokenizer(models.BPE(checkpoint.json("vocab.json"), merges))
    kind = str(settings.get("tokenizer_class") or checkpoint.config.text("model_type")).lower()
    if not (name := next((_RULES[start] for start in _RULES if kind.startswith(start)), None)):
        raise _needs_json(checkpoint)
    rule = PRE_TOKENIZERS[name]
    if rule.normal_form:
        tokenizer.normalizer = getattr(normalizers, rule.normal_form)()
    to_alphabet = pre_tokenizers.ByteLevel(bool(settings.get("add_prefix_space")), use_regex=False)
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_alphabet])
    return tokenizer


def from_sentencepiece(checkpoint: Checkpoint, settings: dict[str, Any]) -> Tokenizer:
    """Build a BPE from tokenizer.model, with a merge for each way to cut a piece, the best scores first."""
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(model_proto=(checkpoint.folder / "tokenizer.model").read_bytes())
    ids = {model.id_to_piece(token): token for token in range(len(model))}
    if "<0x00>" not in ids:
        raise _needs_json(checkpoint)
    best_first = sorted(ids, key=lambda text: -model.get_score(ids[text]))
    cuts = ((text[:cut], text[cut:]) for text in best_first for cut in range(1, len(text)))
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    unknown = model.id_to_piece(model.unk_id())
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    tokenizer.add_special_tokens([text for text, token in ids.items() if model.is_control(token)])
    # The library does not say which pieces are user-defined, but such a tag has no score.
    plain = model.is_control, model.is_byte, model.is_unknown, model.get_score
    whole = [text for text, token in ids.items() if not any(test(token) for test in plain)]
    tokenizer.add_tokens([AddedToken(x, normalized=False) for x in whole if x[0] + x[-1] in ("<>", "[]")])

    prefixes = settings.get("add_prefix_space") is not False and model.normalize("a").startswith(SPACE)
    scheme = ("always" if settings.get("legacy") else "first") if prefixes else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    if settings.get("add_bos_token") and model.bos_id() >= 0:
        bos = [("bos", model.bos_id())]
        tokenizer.post_processor = processors.TemplateProcessing("bos $A", special_tokens=bos)
    return tokenizer


def _needs_json(checkpoint: Checkpoint) -> ModelError:
    return ModelError(
        f"{checkpoint.folder} has no tokenizer.json, which its kind of tokenizer needs; write one with "
        "transformers' AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)."
    )
