"""Text into ids and back: the tokenizer, the chat template, and a reply as it grows. Private."""

from ringlet.text.blocks import Block
from ringlet.text.chat import ChatFormat, Message
from ringlet.text.limit import Limit
from ringlet.text.prompt import Prompt
from ringlet.text.prompter import Prompter
from ringlet.text.reply import ReplyText
from ringlet.text.tokenizer import Tokenizer
from ringlet.text.vocabulary import Vocabulary
from ringlet.text.wishes import ChatOptions, settle_wishes

__all__ = [
    "Block",
    "ChatFormat",
    "ChatOptions",
    "Limit",
    "Message",
    "Prompt",
    "Prompter",
    "ReplyText",
    "Tokenizer",
    "Vocabulary",
    "settle_wishes",
]
