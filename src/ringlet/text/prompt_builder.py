"""Builds a `Prompt` from messages and `ChatParams`, repairing what the chat template would refuse or lose."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ringlet.errors import InputError, ModelError
from ringlet.text import history
from ringlet.text.chat import ChatFormat, Message
from ringlet.text.chat_params import EFFORTS, ChatParams
from ringlet.text.history import Turn
from ringlet.text.parsers import FALLBACK, CallListParser, ReplyStart
from ringlet.text.pictures import ChatPictures
from ringlet.text.probes import marker, markers_in
from ringlet.text.prompt import Prompt
from ringlet.text.simplified_tools import simplified_tools
from ringlet.text.template_features import TemplateFeatures
from ringlet.text.token_limit import TokenLimit
from ringlet.text.tokenizer import Tokenizer
from ringlet.text.tool_prompt import with_calls_as_text, with_tool_list, with_tool_prompt

if TYPE_CHECKING:
    from ringlet.media.tiler import Tiler
    from ringlet.text.grammar_compiler import GrammarCompiler

_SUSPECT_LENGTH = 8  # characters per token, twice the figure for prose


class PromptBuilder:
    def __init__(self, chat_format: ChatFormat, tokenizer: Tokenizer, tiler: "Tiler | None" = None) -> None:
        self._tokenizer, self._tiler = tokenizer, tiler
        self._default = self._for_tools = TemplateFeatures(chat_format, tokenizer.vocabulary)
        if chat_format.for_tools is not chat_format:
            self._for_tools = TemplateFeatures(chat_format.for_tools, tokenizer.vocabulary)
        self._compilers: dict[tuple[tuple[str, ...], frozenset[int]], GrammarCompiler] = {}

    @property
    def may_think(self) -> bool:
        return self._default.may_think

    def chat(
        self,
        messages: Sequence[Message],
        params: ChatParams,
        *,
        continue_final_message: bool = False,
        limit: TokenLimit | None = None,
    ) -> Prompt:
        """Build a chat prompt. `continue_final_message` makes a final assistant turn the reply's prefix."""
        # Under tool_choice=none, keep the tools (and the cached prefix) if masking one token blocks calls.
        shows_tools = params.callable_tools or (params.tools and self._can_ban_calls(self._for_tools))
        template = self._for_tools if shows_tools else self._default
        pictures = ChatPictures(messages, self._tokenizer, self._tiler)
        turns = history.normalized(pictures.messages, late_system=lambda: template.keeps_late_system)
        if limit:
            self._check_length_early(turns, limit)
        begun = ""
        may_continue = len(turns) > 1 and turns[-1]["role"] == "assistant" and "tool_calls" not in turns[-1]
        if continue_final_message and may_continue:
            begun = turns.pop()["content"]
        text = _render(template, turns, params, params.tools if shows_tools else [])
        text, start = _resolve_thinking(template, text, params, bool(begun))
        if begun:
            text, start = text + template.parser.answer_header + template.format.escape(begun), "continuing"
        ids, media = pictures.encode(text, limit)
        prompt = Prompt(
            ids,
            template.parser,
            start,
            params.callable_tools,
            None,
            template.end_tokens,
            template.format.stops,
            media,
        )
        budgeted = params.reasoning_budget is not None and start in ("thinking", "either")
        return (
            self._constrained(prompt, params)
            if shows_tools or params.constrains_answer or budgeted
            else prompt
        )

    def plain_chat(self, messages: Sequence[Message]) -> Prompt:
        """Build a chat prompt whose reply is not parsed, so that it shows the model's thinking too."""
        template = self._default
        pictures = ChatPictures(messages, self._tokenizer, self._tiler)
        turns = history.normalized(pictures.messages, late_system=lambda: template.keeps_late_system)
        ids, media = pictures.encode(_render_whole(template.format, turns, {}))
        return Prompt(ids, end_tokens=template.end_tokens, stops=template.format.stops, media=media)

    def completion(self, ids: Sequence[int], params: ChatParams) -> Prompt:
        """Build a raw prompt. Only the `params` for a JSON schema or grammar apply."""
        prompt = Prompt(ids, start="continuing")
        return self._constrained(prompt, params) if params.constrains_answer else prompt

    def _check_length_early(self, turns: list[Turn], limit: TokenLimit) -> None:
        """Reject a huge chat before its slow render. Count user and tool text, which templates never drop."""
        said = [turn["content"] for turn in turns if turn["role"] in ("user", "tool")]
        if sum(map(len, said)) > _SUSPECT_LENGTH * limit.tokens:
            self._tokenizer.encode("\n".join(said), limit)

    def _constrained(self, prompt: Prompt, params: ChatParams) -> Prompt:
        from ringlet.text.grammar_compiler import GrammarCompiler
        from ringlet.text.grammar_matcher import Constraint

        parser = prompt.parser or FALLBACK
        if (key := (parser.controls, prompt.end_tokens)) not in self._compilers:
            self._compilers.setdefault(key, GrammarCompiler(self._tokenizer, *key))
        return prompt._replace(constraint=Constraint(self._compilers[key], parser, params, prompt.start))

    def _can_ban_calls(self, template: TemplateFeatures) -> bool:
        return template.parser.call_start in self._tokenizer.vocabulary.special_tokens


def _render(
    template: TemplateFeatures, turns: list[Turn], params: ChatParams, tools: list[dict[str, Any]]
) -> str:
    variables: dict[str, Any] = dict(params.template_kwargs)
    if params.thinking is not None:
        variables["enable_thinking"] = params.thinking
    if params.reasoning_effort:
        variables[template.parser.effort_variable] = _nearest_effort(
            params.reasoning_effort, template.efforts
        )
    if isinstance(parser := template.parser, CallListParser):
        turns = turns if template.keeps_calls else with_calls_as_text(turns, parser)
        if not template.lists_tools:
            turns, tools = with_tool_list(turns, tools, parser), tools * template.format.needs_tools
    elif not template.lists_tools:
        turns, tools = with_tool_prompt(turns, tools), tools * template.format.needs_tools
    elif not template.keeps_calls:
        turns = with_tool_prompt(turns, [])
    elif template.keeps_thinking_only_alone or template.puts_text_after_results:
        turns = history.with_thinking_and_text_joined(turns, always=template.puts_text_after_results)
    turns = history.with_short_ids(turns, parser.id_length) if parser.id_length else turns
    turns = history.one_call_each(turns) if template.parser.single_call else turns
    variables |= {"tools": tools} if tools else {}
    try:
        return _render_whole(template.format, turns, variables)
    except (InputError, ModelError):
        if tools and not template.accepts(**variables):
            for plainer in simplified_tools(tools):
                if template.accepts(**(changed := variables | {"tools": plainer})):
                    return _render_whole(template.format, turns, changed)
        raise


def _render_whole(chat_format: ChatFormat, turns: list[Turn], variables: dict[str, Any]) -> str:
    """Render the history, or else the first repair of it that the template takes and keeps whole."""
    try:
        return _render_checked(chat_format, turns, variables)
    except InputError:
        for mended in _repairs(turns):
            with suppress(InputError):
                return _render_checked(chat_format, mended, variables)
        raise


def _repairs(turns: list[Turn]) -> Iterator[list[Turn]]:
    yield from history.repaired_histories(turns)
    if (flattened := with_tool_prompt(turns, [])) != turns:
        yield flattened
        yield from history.repaired_histories(flattened)


def _render_checked(chat_format: ChatFormat, turns: list[Turn], variables: dict[str, Any]) -> str:
    """Render twice, once with a marker for each text, since templates trim and quote the real ones.

    For a template that looks into the texts, the markers follow them instead. Some templates leave out the
    text beside a call by design.
    """
    text = chat_format.render(turns, **variables)
    said = {i for i, turn in enumerate(turns) if turn["content"].strip() and "tool_calls" not in turn}
    lost = set(said)
    for keeps_text in False, True:
        marked = [
            turn | {"content": turn["content"] * keeps_text + marker(i)} if i in said else turn
            for i, turn in enumerate(turns)
        ]
        try:
            lost -= markers_in(chat_format.render(marked, **variables))
        except InputError:  # It takes only the very texts, so they must show as they are.
            lost -= {i for i in lost if keeps_text and turns[i]["content"].strip() in text}
        if not lost:
            return text
    raise InputError(
        f"The chat template leaves out a message of the role {turns[min(lost)]['role'][:40]!r}. "
        "Change its role or place, or use another template."
    )


def _resolve_thinking(
    template: TemplateFeatures, text: str, params: ChatParams, skip: bool
) -> tuple[str, ReplyStart]:
    """Open or close the reasoning tag where the template does not. Return the text and reply's start."""
    parser, end = template.parser, text.rstrip()
    if not template.may_think or end.endswith(parser.think_end):
        return text, "answer"
    off = skip or params.thinking is False
    if not end.endswith(parser.think_start):
        if not (
            parser.always_thinks or ((params.constrains_answer or skip) and template.thinking_is_optional)
        ):
            return text, "answer" if params.constrains_answer else "either"
        text += parser.think_start + parser.padding
    closing = parser.padding + parser.think_end + parser.gap
    return (text + closing, "answer") if off else (text, "thinking")


def _nearest_effort(effort: str, known: list[str]) -> str:
    """Return the closest of the `known` reasoning efforts. A tie goes to the higher one."""
    return min(reversed(known), key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)))
