"""Tokenizers, chat templates, grammars for structured output, and reply parsers. Private."""

from typing import TYPE_CHECKING

from ringlet.lazy import lazy_exports
from ringlet.text.token_limit import TokenLimit
from ringlet.text.tokenizer import Tokenizer
from ringlet.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from ringlet.text.chat import ChatFormat, Message
    from ringlet.text.chat_params import ChatOptions, resolve_chat_params
    from ringlet.text.detokenizer import IncrementalDetokenizer
    from ringlet.text.parsers.blocks import Block
    from ringlet.text.prompt import Prompt
    from ringlet.text.prompt_builder import PromptBuilder
else:  # A tokenizer alone needs no template, parser or grammar.
    __getattr__ = lazy_exports(
        __name__,
        dict.fromkeys(("ChatFormat", "Message"), "chat")
        | dict.fromkeys(("ChatOptions", "resolve_chat_params"), "chat_params")
        | {"IncrementalDetokenizer": "detokenizer", "Block": "parsers.blocks"}
        | {"Prompt": "prompt", "PromptBuilder": "prompt_builder"},
    )

__all__ = [
    "Block",
    "ChatFormat",
    "ChatOptions",
    "IncrementalDetokenizer",
    "Message",
    "Prompt",
    "PromptBuilder",
    "TokenLimit",
    "Tokenizer",
    "Vocabulary",
    "resolve_chat_params",
]
