"""The pre-tokenizers that split text into words before BPE, keyed by `tokenizer.ggml.pre`."""

import re
from dataclasses import dataclass

from ringlet.errors import ModelError
from ringlet.gguf import Metadata
from ringlet.progress import note

NORMAL_FORMS = "none", "NFC", "NFD", "NFKC", "NFKD"

# A boundary is where a word ends whatever follows, so that the text on each side can be encoded separately.
_COMMON_BOUNDARY = r"(?<=\S\n)[^\s/]|(?<=[A-Za-z])[ -&(-@]|(?<=[0-9])[ -/:-~]|(?<=[一-龥])[\uff0c。]"
_BOUNDARY = re.compile(rf"(?<=\S) |{_COMMON_BOUNDARY}")


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # applied in order, each to the previous one's pieces
    whole_words: bool = False  # a word that is in the vocabulary skips merging
    adds_bos: bool = False  # unless the file says otherwise
    normal_form: str | None = None  # the Unicode form of the checkpoints that use this rule
    boundary: re.Pattern[str] = _BOUNDARY  # matches the character after a boundary


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # the space or sign that a word may start with
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"  # the second leaves the last space to the next word
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(*, letters: str, number: str) -> str:
    """Build the word pattern of Llama 3 and Qwen, given their patterns for letters and for a number."""
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_LEAD}[{letters}]+", number, signs, _SPACES])


def _cased_words(*, ending: str, number: str, but: str = "", after_signs: str = r"\r\n/") -> str:
    """Build a word pattern that splits camelCase. Caseless letters and marks count as either case."""
    upper, lower = (
        rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]",
        rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]",
    )
    words = [f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}"]
    return "|".join([*words, number, rf" ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*", _SPACES])


_FALCON_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_GPT2_WORDS = rf"{_FALCON_WORDS}|\s+"

# DeepSeek lists code points. As in llama.cpp, the spaces among them do not count.
_LINE_END, _EASTERN = r"[\r\n]", r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}&&\S]+"
_DEEPSEEK_SIGNS = r"\s?[!-/:-~\x{2018}-\x{201F}\x{3001}\x{3002}\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}]+"
_DEEPSEEK_LETTERS = (
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&A-\x{556}\x{10A0}-\x{10C5}\x{13A0}-\x{13FD}\x{1C90}-\x{2CF3}\x{A640}-\x{A78E}"
    r"\x{AB70}-\x{104FB}\x{10C80}-\x{10CF2}\x{118A0}-\x{118DF}\x{1E900}-\x{1E943}]+"
)
_DEEPSEEK3_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
)
_KIMI_WORDS = _cased_words(
    ending=f"{_CONTRACTION}?", number=_THREE_DIGITS, but=r"&&[^\p{Han}]", after_signs=r"\r\n"
)
_DEEPSEEK_BOUNDARY = re.compile(_COMMON_BOUNDARY)  # not at spaces: unmatched text stays in one piece

_BY_NAMES = {
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2"): PreTokenizer(
        (_words(letters=r"\p{L}", number=_THREE_DIGITS),), whole_words=True, adds_bos=True
    ),
    ("glm4",): PreTokenizer((_words(letters=r"\p{L}", number=_THREE_DIGITS),), whole_words=True),
    ("dbrx", "smaug-bpe", "chatglm-bpe"): PreTokenizer((_words(letters=r"\p{L}", number=_THREE_DIGITS),)),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer(
        (_words(letters=r"\p{L}", number=_DIGIT),), normal_form="NFC"
    ),
    ("stablelm2", "hunyuan", "megrez", "solar-open"): PreTokenizer(
        (_words(letters=r"\p{L}", number=_DIGIT),)
    ),
    ("qwen35",): PreTokenizer((_words(letters=r"\p{L}\p{M}", number=_DIGIT),), normal_form="NFC"),
    ("gpt-4o", "llama4", "kanana2", "minimax-m2"): PreTokenizer(
        (_cased_words(ending=f"{_CONTRACTION}?", number=_THREE_DIGITS),)
    ),
    ("tekken", "pixtral"): PreTokenizer(
        (_cased_words(ending="", number=_DIGIT),), whole_words=True, adds_bos=True
    ),
    (
        "gpt-2",
        "phi-2",
        "mpt",
        "olmo",
        "gigachat",
        "mellum",
        "a.x-4.0",
        "trillion",
        "granite-docling",
    ): PreTokenizer((_GPT2_WORDS,)),
    ("roberta-bpe",): PreTokenizer((_GPT2_WORDS,)),
    ("modern-bert",): PreTokenizer((_GPT2_WORDS,), normal_form="NFC"),
    ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"): PreTokenizer(
        (_DIGIT, _GPT2_WORDS)
    ),
    ("default",): PreTokenizer((r"[\p{P}$+<=>^~|]+", _FALCON_WORDS, r"\p{N}+", "[0-9]{3}")),
    ("falcon",): PreTokenizer((r"[\p{P}$+<=>^~|`]+", _FALCON_WORDS, "[0-9]{3}")),
    ("deepseek-coder",): PreTokenizer(
        (_LINE_END, r"\s?\p{L}+", r"\s?\p{P}+", _EASTERN, _DIGIT), boundary=_DEEPSEEK_BOUNDARY
    ),
    ("deepseek-v3", "joyai-llm"): PreTokenizer(
        (_THREE_DIGITS, "[一-龥\u3040-ゟ\u30a0-ヿ]+", _DEEPSEEK3_WORDS), boundary=_DEEPSEEK_BOUNDARY
    ),
    ("kimi-k2",): PreTokenizer((rf"[\p{{Han}}]+|{_KIMI_WORDS}",)),
    ("deepseek-llm",): PreTokenizer(
        (_LINE_END, _DEEPSEEK_LETTERS, _DEEPSEEK_SIGNS, r"\s+\z", _EASTERN, r"\p{N}+"),
        boundary=_DEEPSEEK_BOUNDARY,
    ),
}
PRE_TOKENIZERS = {name: rule for names, rule in _BY_NAMES.items() for name in names}


# Ollama's converter names no rule for these architectures, since its engine knows theirs.
_BY_ARCHITECTURE = {
    "gptoss": "gpt-4o",
    "gpt-oss": "gpt-4o",
    **dict.fromkeys(("qwen2", "qwen3", "qwen3moe"), "qwen2"),
    **dict.fromkeys(("qwen35", "qwen35moe"), "qwen35"),
}
_LLAMA3_EOT = 128_009


def pre_tokenizer_name(metadata: Metadata) -> str:
    """Return the file's rule. If it names none, take its family's as Ollama does, or llama.cpp's default."""
    name, architecture = metadata.text("tokenizer.ggml.pre", ""), metadata.text("general.architecture", "")
    if name in ("", "default") or (architecture == "gptoss" and name != "gpt-4o"):
        is_llama3 = metadata.texts("tokenizer.ggml.tokens")[_LLAMA3_EOT : _LLAMA3_EOT + 1] == ["<|eot_id|>"]
        name = "llama-bpe" if is_llama3 else _BY_ARCHITECTURE.get(architecture, "default")
        doubt = " That may lower the replies' quality; convert the model again." * (name == "default")
        note(f"The file does not name its model's pre-tokenizer, so Ringlet takes {name!r}.{doubt}")
    if name not in PRE_TOKENIZERS:
        raise ModelError(
            f"The pre-tokenizer {name[:80]!r} is not supported. "
            f"Use a model with one of: {', '.join(PRE_TOKENIZERS)}."
        )
    return name
