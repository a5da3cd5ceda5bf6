"""How each family of models writes thinking and calls. The template's source tells which it is."""

from ringlet.text.syntaxes.base import Start, Syntax
from ringlet.text.syntaxes.harmony import Harmony
from ringlet.text.syntaxes.json_calls import Hermes, Llama3
from ringlet.text.syntaxes.xml_calls import QwenXml

__all__ = ["FALLBACK", "SYNTAXES", "Start", "Syntax", "syntax_of"]

FALLBACK = Hermes()  # taught to models whose template knows no tools
SYNTAXES = [QwenXml(), Harmony(), Llama3(), FALLBACK]  # the first that fits


def syntax_of(template: str) -> Syntax | None:
    return next((syntax for syntax in SYNTAXES if all(sign in template for sign in syntax.signs)), None)
