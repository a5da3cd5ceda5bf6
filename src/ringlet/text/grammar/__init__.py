"""Turns JSON schemas into Lark grammars for llguidance."""
