"""Text into ids and back: the tokenizer, the chat template, and a reply as it grows. Private."""

from ringlet.text.blocks import Block
from ringlet.text.chat import ChatFormat, Message
from ringlet.text.prompter import Prompter
from ringlet.text.reply import ReplyText
from ringlet.text.tokenizer import Tokenizer
from ringlet.text.vocabulary import Vocabulary

__all__ = ["Block", "ChatFormat", "Message", "Prompter", "ReplyText", "Tokenizer", "Vocabulary"]
