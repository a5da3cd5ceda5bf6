"""Builds a `Prompt` from messages and `ChatParams`. It probes the chat template to learn its features."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ringlet.errors import InputError, ModelError
from ringlet.text import history
from ringlet.text.chat import ChatFormat, Message
from ringlet.text.chat_params import EFFORTS, ChatParams, resolve_chat_params
from ringlet.text.history import Turn
from ringlet.text.parsers import FALLBACK, ReplyStart, detect_parser
from ringlet.text.prompt import Prompt
from ringlet.text.simplified_tools import simplified_tools
from ringlet.text.token_limit import TokenLimit
from ringlet.text.tokenizer import Tokenizer
from ringlet.text.tool_prompt import with_tool_prompt

if TYPE_CHECKING:
    from ringlet.text.grammar_compiler import GrammarCompiler

_PROBE = [{"role": "user", "content": "probe"}]
_PROBE_TOOL = {"type": "function", "function": {"name": "probe_tool"}}
_SUSPECT_LENGTH = 8  # characters per token, twice the figure for prose


class PromptBuilder:
    def __init__(self, chat_format: ChatFormat, tokenizer: Tokenizer) -> None:
        self._format, self._tokenizer, source = chat_format, tokenizer, chat_format.source
        self._parser = detect_parser(source) or FALLBACK
        special_tokens = tokenizer.vocabulary.special_tokens
        self._may_think = self._parser.think_end in source or self._parser.think_start in special_tokens
        quoted = [effort for effort in EFFORTS if re.search(f"['\"]{effort}['\"]", source)]
        self._efforts = quoted if len(quoted) > 1 else ["low", "medium", "high"]

    def chat(
        self,
        messages: Sequence[Message],
        params: ChatParams,
        *,
        continue_final_message: bool = False,
        limit: TokenLimit | None = None,
    ) -> Prompt:
        """Build a chat prompt. `continue_final_message` makes a final assistant turn the reply's prefix."""
        turns = history.normalized(messages, late_system=self._supports_late_system)
        if limit:
            self._check_length_early(turns, limit)
        begun = ""
        may_continue = len(turns) > 1 and turns[-1]["role"] == "assistant" and "tool_calls" not in turns[-1]
        if continue_final_message and may_continue:
            begun = turns.pop()["content"]
        text, start = self._resolve_thinking(self._render(turns, params), params, bool(begun))
        if begun:
            text, start = text + self._parser.answer_header + self._format.escape(begun), "continuing"
        ids = self._tokenizer.encode_escaped(text, limit)
        return self._constrained(Prompt(ids, self._parser, start, params.callable_tools), params)

    def completion(self, ids: Sequence[int], params: ChatParams) -> Prompt:
        """Build a raw prompt. Only the `params` for a JSON schema or grammar apply."""
        prompt = Prompt(ids, start="continuing")
        return self._constrained(prompt, params) if params.constrains_answer else prompt

    @cached_property
    def grammars(self) -> "GrammarCompiler":
        """The compiler is built on first use, which takes a second or two for a large vocabulary."""
        from ringlet.text.grammar_compiler import GrammarCompiler

        return GrammarCompiler(self._tokenizer, self._parser)

    def _check_length_early(self, turns: list[Turn], limit: TokenLimit) -> None:
        """Reject a huge chat before its slow render. Count user and tool text, which templates never drop."""
        said = [turn["content"] for turn in turns if turn["role"] in ("user", "tool")]
        if sum(map(len, said)) > _SUSPECT_LENGTH * limit.tokens:
            self._tokenizer.encode("\n".join(said), limit)

    def _constrained(self, prompt: Prompt, params: ChatParams) -> Prompt:
        budgeted = params.reasoning_budget is not None and prompt.start in ("thinking", "either")
        bans_calls = bool(params.tools) and self._call_start_is_a_token
        needs_grammar = params.callable_tools or params.constrains_answer
        if not (needs_grammar or budgeted or bans_calls):
            return prompt
        from ringlet.text.grammar_matcher import GrammarMatcher

        grammars, start = self.grammars, prompt.start
        matcher = grammars.matcher(params, start) if needs_grammar else None

        def new_matcher() -> GrammarMatcher:
            own = matcher and matcher.deep_copy()
            return GrammarMatcher(self._parser, grammars.vocab, params, start, own)

        return prompt._replace(new_matcher=new_matcher)

    def _render(self, turns: list[Turn], params: ChatParams) -> str:
        # Under tool_choice=none, keep the tools (and the cached prefix) if masking one token blocks calls.
        tools = params.tools if params.callable_tools or self._call_start_is_a_token else []
        variables: dict[str, Any] = dict(params.template_kwargs)
        if params.thinking is not None:
            variables["enable_thinking"] = params.thinking
        if params.reasoning_effort:
            variables["reasoning_effort"] = self._nearest_effort(params.reasoning_effort)
        if not self._supports_tools:
            turns = with_tool_prompt(turns, tools)
        else:
            turns = history.one_call_each(turns) if self._parser.single_call else turns
            variables |= {"tools": tools} if tools else {}
        try:
            return self._render_repaired(turns, variables)
        except (InputError, ModelError):
            if self._supports_tools and not self._accepts(variables):
                for plainer in simplified_tools(tools):
                    if self._accepts(changed := variables | {"tools": plainer}):
                        return self._render_repaired(turns, changed)
            raise

    def _render_repaired(self, turns: list[Turn], variables: dict[str, Any]) -> str:
        try:
            return self._format.render(turns, **variables)
        except InputError:
            for mended in history.repaired_histories(turns):
                with suppress(InputError):
                    return self._format.render(mended, **variables)
            raise

    def _resolve_thinking(self, text: str, params: ChatParams, skip: bool) -> tuple[str, ReplyStart]:
        """Open or close the reasoning tag where the template does not. Return the text and reply's start."""
        parser, end = self._parser, text.rstrip()
        if not self._may_think or end.endswith(parser.think_end):
            return text, "answer"
        off = skip or params.thinking is False
        if not end.endswith(parser.think_start):
            optional = "enable_thinking" in self._format.source
            if not (parser.always_thinks or (optional and (params.constrains_answer or skip))):
                return text, "answer" if params.constrains_answer else "either"
            text += parser.think_start + parser.padding
        closing = parser.padding + parser.think_end + parser.gap
        return (text + closing, "answer") if off else (text, "thinking")

    def _nearest_effort(self, effort: str) -> str:
        """Return the closest reasoning effort that the template knows. A tie goes to the higher one."""
        level = EFFORTS.index(effort)
        return min(reversed(self._efforts), key=lambda known: abs(EFFORTS.index(known) - level))

    @cached_property
    def _call_start_is_a_token(self) -> bool:
        return self._parser.call_start in self._tokenizer.vocabulary.special_tokens

    @cached_property
    def _supports_tools(self) -> bool:
        tools = resolve_chat_params({"tools": [_PROBE_TOOL]}).tools
        return bool(detect_parser(self._format.source)) and self._renders("probe_tool", _PROBE, tools=tools)

    @cached_property
    def _supports_late_system(self) -> bool:
        roles = "user", "assistant", "system", "user"
        turns = [{"role": role, "content": f"probe{i}"} for i, role in enumerate(roles)]
        return self._renders("probe2", turns)

    def _accepts(self, variables: dict[str, Any]) -> bool:
        with suppress(ModelError):  # Hermes 3's template recurses without end on a list of types
            return self._renders("probe", _PROBE, **variables)
        return False

    def _renders(self, word: str, turns: list[Turn], /, **variables: object) -> bool:
        try:
            return word in self._format.render(turns, **variables)
        except InputError:
            return False
