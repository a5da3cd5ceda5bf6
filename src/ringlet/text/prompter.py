"""A chat and its wishes, into a prompt. What a template can do is learnt from the template itself."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ringlet.errors import InputError, ModelError
from ringlet.text import history
from ringlet.text.chat import ChatFormat, Message
from ringlet.text.history import Turn
from ringlet.text.limit import Limit
from ringlet.text.prompt import Prompt
from ringlet.text.syntaxes import FALLBACK, Start, syntax_of
from ringlet.text.taught_tools import with_lesson
from ringlet.text.tokenizer import Tokenizer
from ringlet.text.tool_forms import plainer_forms
from ringlet.text.wishes import EFFORTS, Wishes, settle_wishes

if TYPE_CHECKING:
    from ringlet.text.grammars import Grammars

_PROBE = [{"role": "user", "content": "probe"}]
_SUSPECT_LENGTH = 8  # characters for a token: twice those of prose


class Prompter:
    def __init__(self, chat_format: ChatFormat, tokenizer: Tokenizer) -> None:
        self._format, self._tokenizer, source = chat_format, tokenizer, chat_format.source
        self._syntax = syntax_of(source) or FALLBACK
        self._may_think = (
            self._syntax.end_think in source or self._syntax.think in tokenizer.vocabulary.markers
        )
        quoted = [effort for effort in EFFORTS if re.search(f"['\"]{effort}['\"]", source)]
        self._efforts = quoted if len(quoted) > 1 else ["low", "medium", "high"]

    def chat(
        self,
        messages: Sequence[Message],
        wishes: Wishes,
        *,
        continues: bool = False,
        limit: Limit | None = None,
    ) -> Prompt:
        """With `continues`, a last message of the assistant's is the beginning of the reply."""
        turns = history.normalized(messages, late_system=self._takes_late_system)
        if limit:
            self._refuse_early(turns, limit)
        begun = ""
        if (
            continues
            and len(turns) > 1
            and turns[-1]["role"] == "assistant"
            and "tool_calls" not in turns[-1]
        ):
            begun = turns.pop()["content"]
        text, start = self._settle_thinking(self._render(turns, wishes), wishes, bool(begun))
        if begun:
            text, start = text + self._syntax.answer_header + self._format.quote(begun), "continuing"
        prompt = Prompt(self._tokenizer.encode_quoted(text, limit), self._syntax, start, wishes.callable)
        return self._guided(prompt, wishes)

    def completion(self, ids: Sequence[int], wishes: Wishes) -> Prompt:
        """Only a format or a grammar applies."""
        prompt = Prompt(ids, start="continuing")
        return self._guided(prompt, wishes) if wishes.binds_answer else prompt

    @cached_property
    def grammars(self) -> "Grammars":
        """Made on first use, which takes a second or two for a large vocabulary."""
        from ringlet.text.grammars import Grammars

        return Grammars(self._tokenizer, self._syntax)

    def _refuse_early(self, turns: list[Turn], limit: Limit) -> None:
        """Rendering megabytes takes seconds. Templates drop thinking, but not what users and tools said."""
        said = [turn["content"] for turn in turns if turn["role"] in ("user", "tool")]
        if sum(map(len, said)) > _SUSPECT_LENGTH * limit.tokens:
            self._tokenizer.encode("\n".join(said), limit)

    def _guided(self, prompt: Prompt, wishes: Wishes) -> Prompt:
        budgeted = wishes.budget is not None and prompt.start in ("thinking", "either")
        bans_calls = bool(wishes.listed) and self._opener_is_a_token
        if not (wishes.callable or wishes.binds_answer or budgeted or bans_calls):
            return prompt
        from ringlet.text.guide import Guide

        grammars, start = self.grammars, prompt.start
        matcher = grammars.matcher(wishes, start) if wishes.callable or wishes.binds_answer else None

        def new_guide() -> Guide:
            return Guide(self._syntax, grammars.spelling, wishes, start, matcher and matcher.deep_copy())

        return prompt._replace(new_guide=new_guide)

    def _render(self, turns: list[Turn], wishes: Wishes) -> str:
        # Tools that may not be called stay in the prompt, and so in the cache, if one ban can stop a call.
        tools = wishes.listed if wishes.callable or self._opener_is_a_token else []
        variables: dict[str, Any] = dict(wishes.variables)
        if wishes.thinking is not None:
            variables["enable_thinking"] = wishes.thinking
        if wishes.effort:
            variables["reasoning_effort"] = self._nearest_effort(wishes.effort)
        if not self._knows_tools:
            turns = with_lesson(turns, tools)
        else:
            turns = history.one_call_each(turns) if self._syntax.one_call else turns
            variables |= {"tools": tools} if tools else {}
        try:
            return self._render_mended(turns, variables)
        except (InputError, ModelError):
            if self._knows_tools and not self._takes(variables):
                for plainer in plainer_forms(tools):
                    if self._takes(changed := variables | {"tools": plainer}):
                        return self._render_mended(turns, changed)
            raise

    def _render_mended(self, turns: list[Turn], variables: dict[str, Any]) -> str:
        try:
            return self._format.render(turns, **variables)
        except InputError:
            for mended in history.mended_forms(turns):
                with suppress(InputError):
                    return self._format.render(mended, **variables)
            raise

    def _settle_thinking(self, text: str, wishes: Wishes, skip: bool) -> tuple[str, Start]:
        """Closes the thinking where the template has no switch, and opens it where a grammar must know."""
        syntax, end = self._syntax, text.rstrip()
        if not self._may_think or end.endswith(syntax.end_think):
            return text, "answer"
        off = skip or wishes.thinking is False
        if not end.endswith(syntax.think):
            optional = "enable_thinking" in self._format.source
            if not (syntax.always_thinks or (optional and (wishes.binds_answer or skip))):
                return text, "answer" if wishes.binds_answer else "either"
            text += syntax.think + syntax.padding
        return (
            (text + syntax.padding + syntax.end_think + syntax.gap, "answer") if off else (text, "thinking")
        )

    def _nearest_effort(self, effort: str) -> str:
        """Of two as near, the higher."""
        return min(
            reversed(self._efforts), key=lambda known: abs(EFFORTS.index(known) - EFFORTS.index(effort))
        )

    @cached_property
    def _opener_is_a_token(self) -> bool:
        return self._syntax.opener in self._tokenizer.vocabulary.markers

    @cached_property
    def _knows_tools(self) -> bool:
        tools = settle_wishes({"tools": [{"type": "function", "function": {"name": "probe_tool"}}]}).listed
        return bool(syntax_of(self._format.source)) and self._shows("probe_tool", _PROBE, tools=tools)

    @cached_property
    def _takes_late_system(self) -> bool:
        roles = "user", "assistant", "system", "user"
        return self._shows("probe2", [{"role": role, "content": f"probe{i}"} for i, role in enumerate(roles)])

    def _takes(self, variables: dict[str, Any]) -> bool:
        with suppress(ModelError):  # Hermes 3's template recurses without end on a list of types
            return self._shows("probe", _PROBE, **variables)
        return False

    def _shows(self, word: str, turns: list[Turn], /, **variables: object) -> bool:
        try:
            return word in self._format.render(turns, **variables)
        except InputError:
            return False
