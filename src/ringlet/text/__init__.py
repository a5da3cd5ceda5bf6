"""Tokenizers, chat templates, grammars for structured output, and reply parsers. Private."""

from ringlet.text.chat import ChatFormat, Message
from ringlet.text.chat_params import ChatOptions, resolve_chat_params
from ringlet.text.detokenizer import IncrementalDetokenizer
from ringlet.text.parsers.blocks import Block
from ringlet.text.prompt import Prompt
from ringlet.text.prompt_builder import PromptBuilder
from ringlet.text.token_limit import TokenLimit
from ringlet.text.tokenizer import Tokenizer
from ringlet.text.vocabulary import Vocabulary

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
