"""Where encoding gives up, so that a huge text costs little more than one that fits."""

from typing import NamedTuple, Self

from ringlet.errors import ContextError, InputError

MAX_UNBROKEN_CHARACTERS = 1 << 20  # characters that cannot be encoded in parts
_MARGIN = 1 << 16  # so far beyond the context the count stays exact, for agents shorten their history by it


class TokenLimit(NamedTuple):
    tokens: int
    context: int | None = None  # that the text is meant for

    @classmethod
    def of_context(cls, context: int) -> Self:
        return cls(context + _MARGIN, context)

    def check(self, min_tokens: int) -> None:
        """The text is known to have at least so many tokens."""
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
