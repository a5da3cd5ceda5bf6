"""A token limit that stops encoding early, so that a huge text costs little more than one that fits."""

from typing import NamedTuple, Self

from ringlet.errors import ContextError, InputError

MAX_WORD_CHARS = 1 << 20  # the longest text with no word boundary at which to chunk it
_MARGIN = 1 << 16  # tokens counted exactly past the context, since agents truncate by that count


class TokenLimit(NamedTuple):
    tokens: int
    context: int | None = None  # the context length to report, if the text is a prompt

    @classmethod
    def of_context(cls, context: int) -> Self:
        return cls(context + _MARGIN, context)

    def check(self, min_tokens: int) -> None:
        """Raise if `min_tokens`, a lower bound on the text's length, exceeds the limit."""
        if min_tokens > self.tokens:
            raise self._error(min_tokens)

    def _error(self, min_tokens: int) -> InputError:
        if self.context is None:
            return InputError(f"The text has over {self.tokens:,} tokens. Split it.")
        error = ContextError(
            f"The prompt has at least {min_tokens} tokens, and the context is {self.context}; "
            "shorten it, or ask for a larger context (-c)."
        )
        error.tokens, error.context = min_tokens, self.context
        return error
