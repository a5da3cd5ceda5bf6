"""Tool-call and reasoning parsers for each model family, detected from the chat template's source."""

from ringlet.text.parsers.base import ReplyParser, ReplyStart
from ringlet.text.parsers.harmony import HarmonyParser
from ringlet.text.parsers.json_calls import HermesParser, Llama3Parser
from ringlet.text.parsers.xml_calls import QwenXmlParser

__all__ = ["FALLBACK", "PARSERS", "ReplyParser", "ReplyStart", "syntax_of"]

FALLBACK = HermesParser()  # for templates with no tool support
PARSERS = [QwenXmlParser(), HarmonyParser(), Llama3Parser(), FALLBACK]  # tried in order


def detect_parser(template: str) -> ReplyParser | None:
    return next((parser for parser in PARSERS if all(part in template for part in parser.signature)), None)
