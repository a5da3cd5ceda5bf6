"""The rules that cut text into words before merging, by their names in `tokenizer.ggml.pre`."""

from dataclasses import dataclass

from ringlet.errors import ModelError


@dataclass(frozen=True)
class SplittingRule:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is in the vocabulary skips merging
    adds_bos: bool = False  # unless the file says otherwise


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # the space or sign that a word may start with
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"  # the second leaves the last space to the next word
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(*, letters: str, number: str) -> str:
    """The pattern that Llama 3 and Qwen share, given what each counts as a letter and as one number."""
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_LEAD}[{letters}]+", number, signs, _SPACES])


def _cased_words(*, ending: str, number: str) -> str:
    """The pattern that cuts camelCase apart. A letter with no case, or a mark, counts as either."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = [f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}"]
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_RULES_BY_NAMES = {
    ("llama-bpe", "llama3", "llama-v3", "falcon3"): SplittingRule(
        (_words(letters=r"\p{L}", number=_THREE_DIGITS),), whole_words=True, adds_bos=True
    ),
    ("qwen2", "deepseek-r1-qwen"): SplittingRule((_words(letters=r"\p{L}", number=_DIGIT),)),
    ("qwen35",): SplittingRule((_words(letters=r"\p{L}\p{M}", number=_DIGIT),)),
    ("gpt-4o", "llama4"): SplittingRule((_cased_words(ending=f"{_CONTRACTION}?", number=_THREE_DIGITS),)),
    ("tekken", "pixtral"): SplittingRule(
        (_cased_words(ending="", number=_DIGIT),), whole_words=True, adds_bos=True
    ),
    ("gpt-2", "phi-2", "mpt"): SplittingRule((_GPT2_WORDS,)),
    ("smollm", "starcoder", "refact", "command-r"): SplittingRule((_DIGIT, _GPT2_WORDS)),
}
RULES = {name: rule for names, rule in _RULES_BY_NAMES.items() for name in names}


def splitting_rule(name: str) -> SplittingRule:
    if name not in RULES:
        raise ModelError(
            f"The tokenizer's splitting rule {name[:80]!r} is not supported. "
            f"Use a model with one of: {', '.join(RULES)}."
        )
    return RULES[name]
