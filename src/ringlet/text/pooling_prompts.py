"""Encodes the inputs of embedding and reranking models, with the special tokens that go around them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ringlet.errors import ContextError, InputError, ModelError
from ringlet.text.token_limit import TokenLimit
from ringlet.text.tokenizer import Tokenizer

RERANK_TEMPLATE = "tokenizer.chat_template.rerank"  # plain text, with {query} and {document}
_CHARS_PER_TOKEN = 16  # a generous guess, by which a text that is to be cut is read only in part


class PoolingPrompt(NamedTuple):
    ids: list[int]
    second_segment: int = 0  # the position at which a pair's second text starts


class PoolingPromptBuilder:
    """Refuses an input longer than `context`, or with `truncate` cuts its text and keeps the closing tokens.

    A control token such as [SEP] that is spelt in a text is encoded as plain text.
    """

    def __init__(self, tokenizer: Tokenizer, context: int, *, truncate: bool = False) -> None:
        self._tokenizer, self._context, self._truncate = tokenizer, context, truncate

    def texts(self, inputs: Sequence[str | Sequence[int]]) -> list[PoolingPrompt]:
        """Encode texts. A list of ids is taken as it is, with no token added."""
        bos, eos, prompts = self._tokenizer.bos_ids, self._tokenizer.eos_ids, []
        for index, given in enumerate(inputs):
            name = f"Input {index}"
            if isinstance(given, str):
                ids = self._fitted(name, bos, self._encode(name, given), eos)
            else:
                closing = eos if list(given[-1:]) == eos else []
                ids = self._fitted(name, [], list(given[: len(given) - len(closing)]), closing)
            prompts.append(PoolingPrompt(ids))
        return prompts

    def pairs(self, query: str, documents: Sequence[str], *, templated: bool) -> list[PoolingPrompt]:
        """Encode the query with each document, in the file's template if the reranker is a decoder."""
        opening, middle, closing, lead = self._template() if templated else self._separators()
        asked = self._encode("The query", lead + query)
        if self._truncate:  # The documents keep at least half of the room.
            asked = asked[: max(self._context - len(opening + middle + closing), 0) // 2]
        head, prompts = opening + asked + middle, []
        for index, document in enumerate(documents):
            name = f"Document {index}, with the query,"
            ids = self._fitted(name, head, self._encode(name, lead + document), closing)
            prompts.append(PoolingPrompt(ids, len(head)))
        return prompts

    def _separators(self) -> tuple[list[int], list[int], list[int], str]:
        """BERT has [CLS] q [SEP] d [SEP], and RoBERTa <s> q </s> </s> d </s>."""
        tokenizer, eos = self._tokenizer, self._tokenizer.eos_ids
        doubled = [tokenizer.vocabulary.tokens[token] for token in eos] == ["</s>"]
        return tokenizer.bos_ids, eos * (1 + doubled), eos, ""

    def _template(self) -> tuple[list[int], list[int], list[int], str]:
        """Encode the template's three parts. A space before a text belongs to that text's first token."""
        template = self._tokenizer.metadata.text(RERANK_TEMPLATE, "")
        if not (found := re.fullmatch(r"(.*?)( ?)\{query\}(.*?)\2\{document\}(.*)", template, re.DOTALL)):
            raise ModelError("The file has no template for a query and a document. Convert the model again.")
        opening, middle, closing = (
            self._tokenizer.encode_without_bos(part, controls=True) for part in found.group(1, 3, 4)
        )
        return opening, middle, closing, found[2]

    def _encode(self, name: str, text: str) -> list[int]:
        encode, size = self._tokenizer.encode_without_bos, self._context * _CHARS_PER_TOKEN
        try:
            while self._truncate and size < len(text):
                if len(ids := encode(text[:size], controls=False)) > 2 * self._context:
                    return ids
                size *= 2
            limit = None if self._truncate else TokenLimit.of_context(self._context)
            return encode(text, controls=False, limit=limit)
        except ContextError as error:
            raise self._too_long(name, error.tokens or 0, "at least ") from None

    def _fitted(self, name: str, opening: list[int], ids: list[int], closing: list[int]) -> list[int]:
        room = self._context - len(opening) - len(closing)
        if len(ids) > room and (room < 1 or not self._truncate):
            raise self._too_long(name, len(opening) + len(ids) + len(closing))
        if not (whole := opening + ids[:room] + closing):
            raise InputError(f"{name} is empty; give it at least one token.")
        return whole

    def _too_long(self, name: str, tokens: int, bound: str = "") -> ContextError:
        error = ContextError(
            f"{name} has {bound}{tokens} tokens, and the context is {self._context}; "
            "shorten it, or set truncate to cut it."
        )
        error.tokens, error.context = tokens, self._context
        return error
