"""The pre-tokenizers that split text into words before BPE, keyed by `tokenizer.ggml.pre`."""

import re
from dataclasses import dataclass

from ringlet.errors import ModelError

# A boundary is where a word ends whatever follows, so that the text on each side can be encoded separately.
_COMMON_BOUNDARY = r"(?<=\S\n)[^\s/]|(?<=[A-Za-z])[ -&(-@]|(?<=[0-9])[ -/:-~]|(?<=[一-龥])[\uff0c。]"
_BOUNDARY = re.compile(rf"(?<=\S) |{_COMMON_BOUNDARY}")


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # applied in order, each to the previous one's pieces
    whole_words: bool = False  # a word that is in the vocabulary skips merging
    adds_bos: bool = False  # unless the file says otherwise
    boundary: re.Pattern[str] = _BOUNDARY  # matches the character after a boundary


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # the space or sign that a word may start with
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"  # the second leaves the last space to the next word
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(*, letters: str, number: str) -> str:
    """Build the word pattern of Llama 3 and Qwen, given their patterns for letters and for a number."""
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_LEAD}[{letters}]+", number, signs, _SPACES])


def _cased_words(*, ending: str, number: str) -> str:
    """Build a word pattern that splits camelCase. Caseless letters and marks count as either case."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = [f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}"]
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_FALCON_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_GPT2_WORDS = rf"{_FALCON_WORDS}|\s+"

# DeepSeek lists code points. As in llama.cpp, the spaces among them do not count.
_LINE_END, _EASTERN = r"[\r\n]", r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}&&\S]+"
_DEEPSEEK_SIGNS = r"\s?[!-/:-~\x{2018}-\x{201F}\x{3001}\x{3002}\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}]+"
_DEEPSEEK_LETTERS = (
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&A-\x{556}\x{10A0}-\x{10C5}\x{13A0}-\x{13FD}\x{1C90}-\x{2CF3}\x{A640}-\x{A78E}"
    r"\x{AB70}-\x{104FB}\x{10C80}-\x{10CF2}\x{118A0}-\x{118DF}\x{1E900}-\x{1E943}]+"
)
_DEEPSEEK_BOUNDARY = re.compile(_COMMON_BOUNDARY)  # not at spaces: unmatched text stays in one piece

_BY_NAMES = {
    ("llama-bpe", "llama3", "llama-v3", "falcon3"): PreTokenizer(
        (_words(letters=r"\p{L}", number=_THREE_DIGITS),), whole_words=True, adds_bos=True
    ),
    ("dbrx", "smaug-bpe"): PreTokenizer((_words(letters=r"\p{L}", number=_THREE_DIGITS),)),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_words(letters=r"\p{L}", number=_DIGIT),)),
    ("qwen35",): PreTokenizer((_words(letters=r"\p{L}\p{M}", number=_DIGIT),)),
    ("gpt-4o", "llama4"): PreTokenizer((_cased_words(ending=f"{_CONTRACTION}?", number=_THREE_DIGITS),)),
    ("tekken", "pixtral"): PreTokenizer(
        (_cased_words(ending="", number=_DIGIT),), whole_words=True, adds_bos=True
    ),
    ("gpt-2", "phi-2", "mpt"): PreTokenizer((_GPT2_WORDS,)),
    ("smollm", "starcoder", "refact", "command-r"): PreTokenizer((_DIGIT, _GPT2_WORDS)),
    ("falcon",): PreTokenizer((r"[\p{P}$+<=>^~|`]+", _FALCON_WORDS, "[0-9]{3}")),
    ("deepseek-coder",): PreTokenizer(
        (_LINE_END, r"\s?\p{L}+", r"\s?\p{P}+", _EASTERN, _DIGIT), boundary=_DEEPSEEK_BOUNDARY
    ),
    ("deepseek-llm",): PreTokenizer(
        (_LINE_END, _DEEPSEEK_LETTERS, _DEEPSEEK_SIGNS, r"\s+\z", _EASTERN, r"\p{N}+"),
        boundary=_DEEPSEEK_BOUNDARY,
    ),
}
PRE_TOKENIZERS = {name: rule for names, rule in _BY_NAMES.items() for name in names}


def find_pre_tokenizer(name: str) -> PreTokenizer:
    if name not in PRE_TOKENIZERS:
        raise ModelError(
            f"The pre-tokenizer {name[:80]!r} is not supported. "
            f"Use a model with one of: {', '.join(PRE_TOKENIZERS)}."
        )
    return PRE_TOKENIZERS[name]
