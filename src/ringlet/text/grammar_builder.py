"""Builds the llguidance matcher for a request's tools, JSON schema or GBNF. It runs in a subprocess."""

import json
import re
from collections.abc import Collection
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from ringlet.errors import InputError
from ringlet.text.grammar.enforceable import LIMITS, compile_error, enforceable
from ringlet.text.grammar.gbnf import parse_gbnf
from ringlet.text.grammar.gbnf_rules import gbnf_rules
from ringlet.text.grammar.json_rules import json_rules
from ringlet.text.grammar.lark import json_value, literal
from ringlet.text.grammar.schema_graph import SchemaGraph
from ringlet.text.grammar.schemas import Schema, Tools, as_arguments
from ringlet.text.grammar_tokenizer import GrammarTokenizer
from ringlet.text.parsers import ReplyParser, ReplyStart
from ringlet.text.tokenizer import Tokenizer

_LARK = re.compile(r"(?m)^[ \t]*(%llguidance\b|start[ \t]*:(?!:=))")
_LARGE_CONSTANT = re.compile(r'"enum": \[[^]]*\d{16}')  # llguidance would round it to a float
_MAX_NOTED = 8  # keywords named in one note


class GrammarSpec(NamedTuple):
    """All that a grammar depends on. It covers the whole answer if that is constrained, else a call."""

    parser: ReplyParser
    start: ReplyStart
    tools: Tools
    tool_required: bool
    parallel_tool_calls: bool
    schema: Schema | None
    gbnf: str | None


class GrammarBuilder:
    def __init__(self, tokenizer: Tokenizer, controls: Collection[str], ends: Collection[int]) -> None:
        self._vocab = GrammarTokenizer(tokenizer, controls, ends)
        self._tokenizer = LLTokenizer(TokenizerWrapper(self._vocab), eos_token=self._vocab.ends)

    def build(self, spec: GrammarSpec) -> tuple[LLMatcher, list[str]]:
        """Return the matcher, and notes on what it does not enforce."""
        for check_each_tool in (False, True)[: 1 + bool(spec.tools)]:  # The checks double the time.
            notes: list[str] = []
            try:
                grammar = self._grammar(spec, notes, check_each_tool)
            except RecursionError:
                raise InputError("The grammar or schema is nested too deeply. Simplify it.") from None
            if not (matcher := LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)).is_error():
                return matcher, notes
        raise InputError(f"The grammar or schema cannot be enforced ({first_line(matcher)}). Simplify it.")

    def _grammar(self, spec: GrammarSpec, notes: list[str], check_each_tool: bool) -> str:
        parser, answers, rules, others = spec.parser, [], [], []
        has_format = spec.schema is not None or spec.gbnf is not None
        constrains_answer = has_format or spec.tool_required
        if spec.tools:
            for i, (name, parameters) in enumerate(spec.tools.items()):
                rules.append(_tool_rules(parser, f"tool{i}", name, parameters, notes, check_each_tool))
            rules.append(f"call: {' | '.join(f'tool{i}' for i in range(len(spec.tools)))}")
            opening = _sequence(parser.call_header + parser.call_start) if constrains_answer else ""
            repeats = spec.parallel_tool_calls and not parser.single_call
            answers.append(f"{opening} {parser.calls_rule(repeats)}")
        if has_format and not spec.tool_required:
            answers.append(f"{_sequence('' if spec.start == 'continuing' else parser.answer_header)} @own")
            others.append({"name": "own", "lark_grammar": self._format_rules(spec, notes)})
        gap = _sequence(parser.gap) if constrains_answer and spec.start == "thinking" else ""
        lines = dict.fromkeys(line for each in rules for line in each.split("\n"))  # tools share rules
        lark = "\n".join([f"start: {gap} ({' | '.join(answers)})", *lines])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *others]})

    def _format_rules(self, spec: GrammarSpec, notes: list[str]) -> str:
        if spec.gbnf is not None:
            return (
                spec.gbnf
                if _LARK.search(spec.gbnf)
                else gbnf_rules(parse_gbnf(spec.gbnf, self._vocab.id_of), notes)
            )
        dropped: list[str] = []
        schema = enforceable(spec.schema or {}, dropped, strict=True)
        rules = f"start: {json_value(schema)}"
        if _LARGE_CONSTANT.search(rules) or compile_error(rules):
            graph = SchemaGraph(schema, dropped)
            if not graph.admits(graph.root):
                raise InputError("No value fits the schema. Correct it.")
            rules = json_rules("start", graph)
        notes += _note("The response's schema", dropped)
        return rules


def _tool_rules(
    parser: ReplyParser, rule: str, name: str, parameters: Schema, notes: list[str], check: bool
) -> str:
    for solvable in False, True:  # A tool is never refused: one flawed schema would end an agent's session.
        dropped: list[str] = []
        graph = SchemaGraph(
            enforceable(as_arguments(parameters), dropped, root=parameters, solvable=solvable), dropped
        )
        error = "no value fits them"
        if graph.admits(graph.root):
            rules = parser.call_rules(rule, name, graph)
            if not (check and (error := compile_error(f"start: {rule}\n{rules}"))):
                break
    else:
        dropped = [f"its parameters ({error})"]
        rules = parser.call_rules(rule, name, SchemaGraph({"type": "object"}, []))
    notes += _note(f"The tool {name[:80]!r}", dropped)
    return rules


def _note(subject: str, dropped: list[str]) -> list[str]:
    named = list(dict.fromkeys(dropped))
    more = f", and {len(named) - _MAX_NOTED} more" * (len(named) > _MAX_NOTED)
    return [f"{subject} is enforced without {', '.join(named[:_MAX_NOTED])}{more}."] if named else []


def first_line(matcher: LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0][:300]


def _sequence(text: str) -> str:
    return literal(text) if text else ""
