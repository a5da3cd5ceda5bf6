"""Tool-call and reasoning parsers for each model family, detected from what the chat template writes."""

from ringlet.text.parsers.atem import AtemParser
from ringlet.text.parsers.base import ReplyParser, ReplyStart
from ringlet.text.parsers.call_lists import CallListParser, NemotronParser
from ringlet.text.parsers.deepseek import DeepSeekParser, DeepSeekR1Parser, DsmlParser
from ringlet.text.parsers.gemma import GemmaParser
from ringlet.text.parsers.harmony import HarmonyParser
from ringlet.text.parsers.json_calls import HermesParser, Llama3Parser
from ringlet.text.parsers.mistral import GraniteParser, MistralParser, NemoParser
from ringlet.text.parsers.pythonic import PythonicParser
from ringlet.text.parsers.xml_calls import GlmParser, QwenXmlParser

__all__ = [
    "CALL_TAGS",
    "FALLBACK",
    "PARSERS",
    "THINKING_TAGS",
    "CallListParser",
    "ReplyParser",
    "ReplyStart",
    "detect_parser",
]

FALLBACK = HermesParser()  # for templates with no tool support
PARSERS = [
    AtemParser(),
    QwenXmlParser(),
    GlmParser("\n"),
    GlmParser(""),
    HarmonyParser(),
    Llama3Parser(),
    DeepSeekR1Parser(),
    DeepSeekParser(),
    DsmlParser("function_calls"),
    DsmlParser("tool_calls"),
    PythonicParser(),
    NemotronParser(),
    GemmaParser(),
    MistralParser(with_ids=True),
    MistralParser(with_ids=False),
    NemoParser(),
    GraniteParser(),
    FALLBACK,
]  # in order
# Some vocabularies make controls of these. They start no turn, so they are tags as <tool_call> is.
CALL_TAGS = {tag for parser in PARSERS if isinstance(parser, CallListParser) for tag in parser.markers[2:]}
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
