"""Tool-call and reasoning parsers for each model family, detected from what the chat template writes."""

from ringlet.text.parsers.base import ReplyParser, ReplyStart
from ringlet.text.parsers.harmony import HarmonyParser
from ringlet.text.parsers.json_calls import HermesParser, Llama3Parser
from ringlet.text.parsers.xml_calls import GlmParser, QwenXmlParser

__all__ = ["FALLBACK", "PARSERS", "THINKING_TAGS", "ReplyParser", "ReplyStart", "detect_parser"]

FALLBACK = HermesParser()  # for templates with no tool support
PARSERS = [
    QwenXmlParser(),
    GlmParser("\n"),
    GlmParser(""),
    HarmonyParser(),
    Llama3Parser(),
    FALLBACK,
]  # in order
THINKING_TAGS = [
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
    ("<think>", "</think>"),
]


def detect_parser(rendered: str) -> ReplyParser | None:
    """Choose by what a template writes for a chat with a tool, a call to it, and a plain answer."""
    return next((parser for parser in PARSERS if parser.signature.search(rendered)), None)
