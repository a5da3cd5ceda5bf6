"""What a model is for, and how one that does not generate makes one vector of its tokens."""

from enum import IntEnum, StrEnum, auto

from ringlet.errors import InputError


class Pooling(IntEnum):
    """The values of GGUF's `pooling_type`."""

    NONE = 0
    MEAN = 1
    FIRST = 2
    LAST = 3
    RANK = 4  # A classifier follows, and the architecture says which pooling comes before it.

    def positions(self, length: int) -> range:
        """Return the positions whose hidden states are averaged."""
        return range(length - 1 if self == Pooling.LAST else 0, 1 if self == Pooling.FIRST else length)


class Task(StrEnum):
    GENERATE = auto()
    EMBED = auto()
    RERANK = auto()

    def require(self, wanted: "Task") -> None:
        """Refuse a request for another task, and say what this model does."""
        if self != wanted:
            raise InputError(
                f"This model cannot {_USES[wanted][0]}. It can {_USES[self][0]}; use {_USES[self][1]}."
            )


_USES = {
    Task.GENERATE: ("generate text", "ringlet run, model.chat or /v1/chat/completions"),
    Task.EMBED: ("embed texts", "ringlet embed, model.embed or /v1/embeddings"),
    Task.RERANK: ("rerank documents", "model.rerank or /v1/rerank"),
}
