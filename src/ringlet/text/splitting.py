"""The rules that cut text into words before merging, by their names in `tokenizer.ggml.pre`."""

from dataclasses import dataclass

from ringlet.errors import ModelError


@dataclass(frozen=True)
class SplittingRule:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is in the vocabulary skips merging
    adds_bos: bool = False  # unless the file says otherwise


def _words(*, letters: str, number: str) -> str:
    """The pattern that Llama 3 and Qwen share, given what each counts as a letter and as one number."""
    return "|".join(
        [
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
            rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+",
            number,
            rf" ?[^\s{letters}\p{{N}}]+[\r\n]*",
            r"\s*[\r\n]+",
            r"\s+(?!\S)",  # leaves the last space to the next word
            r"\s+",
        ]
    )


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = SplittingRule((_words(letters=r"\p{L}", number=r"\p{N}{1,3}"),), whole_words=True, adds_bos=True)
_QWEN2 = SplittingRule((_words(letters=r"\p{L}", number=r"\p{N}"),))

RULES = {
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "falcon3": _LLAMA3,
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "qwen35": SplittingRule((_words(letters=r"\p{L}\p{M}", number=r"\p{N}"),)),
    "smollm": SplittingRule((r"\p{N}", _GPT2_WORDS)),
}


def splitting_rule(name: str) -> SplittingRule:
    if name not in RULES:
        raise ModelError(
            f"The tokenizer's splitting rule {name!r} is not supported. "
            f"Use a model with one of: {', '.join(RULES)}."
        )
    return RULES[name]
