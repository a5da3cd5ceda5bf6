"""Compiles tools, JSON schemas and GBNF into llguidance matchers, which flag errors rather than raise."""

import json
from collections.abc import Collection
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import any_to_lark

from ringlet.errors import InputError
from ringlet.text.chat_params import ChatParams
from ringlet.text.grammar.lark import json_value, literal
from ringlet.text.parsers import ReplyParser, ReplyStart
from ringlet.text.tokenizer import Tokenizer

MAX_CHARACTERS = 1 << 20  # of GBNF, which is converted in Python; llguidance has its own limits
_SPECIAL = b"\xff"  # llguidance's prefix for a special token, which no text matches


class GrammarTokenizer:
    """Adapts our tokenizer to llguidance. The control tokens in `controls` match as ordinary text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, controls: Collection[str]) -> None:
        self._tokenizer, self._has_controls, vocabulary = tokenizer, bool(controls), tokenizer.vocabulary
        self.tokens = [
            _SPECIAL * (vocabulary.is_control(token) and text not in controls) + vocabulary.bytes_of(token)
            for token, text in enumerate(vocabulary.tokens)
        ]
        self.ends = sorted(vocabulary.end_tokens)
        if not self.ends:
            raise InputError(
                "This model has no end token, so no grammar can end. Leave out tools and formats."
            )
        for token in self.ends:
            self.tokens[token] = _SPECIAL + self.tokens[token].removeprefix(_SPECIAL)
        self.eos_token_id = self.ends[0]
        self._ids = {data: token for token, data in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        """Encode `text`, falling back on greedy matching if the ids decode differently (an added space)."""
        ids = self._tokenizer.encode_without_bos(text.decode(errors="replace"), controls=self._has_controls)
        return ids if b"".join(self.tokens[token] for token in ids) == text else self._longest_first(text)

    def text_of(self, token: int) -> bytes:
        return b"" if self.tokens[token].startswith(_SPECIAL) else self.tokens[token]

    def _longest_first(self, text: bytes) -> list[int]:
        ids = []
        while text:
            size = next((n for n in range(min(len(text), self._longest), 0, -1) if text[:n] in self._ids), 0)
            ids += [self._ids[text[:size]]] if size else []
            text = text[size or 1 :]
        return ids


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, parser: ReplyParser) -> None:
        self.vocab, self._parser = GrammarTokenizer(tokenizer, parser.controls), parser
        self._tokenizer = LLTokenizer(TokenizerWrapper(self.vocab), eos_token=self.vocab.ends)
        self._compiled = lru_cache(maxsize=8)(self._compile)  # an agent sends the same tools on every turn

    def matcher(self, params: ChatParams, start: ReplyStart) -> LLMatcher:
        """Return a shared matcher (copy it) for the whole answer if that is constrained, else for a call."""
        tools = params.callable_tools
        if len(params.gbnf or "") > MAX_CHARACTERS:
            raise InputError(f"The grammar has over {MAX_CHARACTERS:,} characters. Shorten it.")
        matcher = self._compiled(self._grammar(params, start, ()))
        if matcher.is_error() and tools:
            invalid = [
                name for name in tools if self._fails(self._parser.call_rules("start", name, tools[name]))
            ]
            matcher = self._compiled(self._grammar(params, start, invalid))
        if matcher.is_error() and tools:  # each tool may compile alone, yet all together be too large
            matcher = self._compiled(self._grammar(params, start, tools))
        if matcher.is_error():
            raise InputError(
                f"The grammar or schema cannot be enforced ({first_line(matcher)}). Simplify it."
            )
        return matcher

    def _grammar(self, params: ChatParams, start: ReplyStart, unchecked: Collection[str]) -> str:
        """Build llguidance's grammar JSON. Tools named in `unchecked` accept any arguments."""
        parser, answers, rules, others = self._parser, [], [], []
        if tools := params.callable_tools:
            for i, (name, parameters) in enumerate(tools.items()):
                rules.append(parser.call_rules(f"tool{i}", name, None if name in unchecked else parameters))
            rules.append(f"call: {' | '.join(f'tool{i}' for i in range(len(tools)))}")
            opening = _sequence(parser.call_header + parser.call_start) if params.constrains_answer else ""
            repeats = params.parallel_tool_calls and not parser.single_call
            more = f"({_sequence(chr(10) + parser.call_start)} call)*" * repeats
            answers.append(f"{opening} call {more}")
        if params.constrains_answer and not params.tool_required:
            answers.append(f"{_sequence('' if start == 'continuing' else parser.answer_header)} @own")
            others.append({"name": "own", "lark_grammar": _user_grammar(params)})
        gap = _sequence(parser.gap) if params.constrains_answer and start == "thinking" else ""
        lines = dict.fromkeys(line for each in rules for line in each.split("\n"))  # tools share rules
        lark = "\n".join([f"start: {gap} ({' | '.join(answers)})", *lines])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *others]})

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))

    def _fails(self, lark: str) -> bool:
        return self._compile(lark).is_error()


def first_line(matcher: LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0][:300]


def _sequence(text: str) -> str:
    return literal(text) if text else ""


def _user_grammar(params: ChatParams) -> str:
    try:
        return any_to_lark(params.gbnf) if params.gbnf else f"start: {json_value(params.schema or {})}"
    except Exception as error:  # the GBNF converter raises bare Exceptions
        raise InputError(f"The grammar or schema cannot be read ({str(error)[:300]}). Correct it.") from None
