"""How each family of models writes thinking and calls. The template's source tells which it is."""

from ringlet.text.parsers.base import ReplyParser, ReplyStart
from ringlet.text.parsers.harmony import HarmonyParser
from ringlet.text.parsers.json_calls import HermesParser, Llama3Parser
from ringlet.text.parsers.xml_calls import QwenXmlParser

__all__ = ["FALLBACK", "PARSERS", "ReplyParser", "ReplyStart", "syntax_of"]

FALLBACK = HermesParser()  # taught to models whose template knows no tools
PARSERS = [QwenXmlParser(), HarmonyParser(), Llama3Parser(), FALLBACK]  # the first that fits


def detect_parser(template: str) -> ReplyParser | None:
    return next((parser for parser in PARSERS if all(part in template for part in parser.signature)), None)
