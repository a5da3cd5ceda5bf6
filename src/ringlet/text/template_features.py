"""Finds out what a chat template does by rendering probes with it. Each answer is found on first use."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from ringlet.errors import InputError, ModelError
from ringlet.text.chat import ChatFormat
from ringlet.text.chat_params import EFFORTS
from ringlet.text.history import Turn
from ringlet.text.parsers import FALLBACK, THINKING_TAGS, CallListParser, ReplyParser, detect_parser
from ringlet.text.probes import CALLED, TOOL, marker, probe
from ringlet.text.special_tokens import SpecialTokens
from ringlet.text.vocabulary import Vocabulary

_USUAL_EFFORTS = ("low", "medium", "high")
_THOUGHT, _NO_EFFORT = "probe_thought", "probe_effort"
_ASKED, _ANSWERED = probe("user"), probe("user", "assistant", "user")
_CALLING = probe("user", "call", "tool")


class TemplateFeatures:
    def __init__(self, chat_format: ChatFormat, vocabulary: Vocabulary) -> None:
        self.format, self._vocabulary = chat_format, vocabulary

    @cached_property
    def parser(self) -> ReplyParser:
        """The reply's syntax. It reads those of its markers that this vocabulary has as control tokens."""
        vocabulary, parser = self._vocabulary, self._own_parser or FALLBACK
        controls = [text for text, token in vocabulary.special_tokens.items() if vocabulary.is_control(token)]
        return parser.adapted(self._thinking_tags or THINKING_TAGS[-1], controls)

    @cached_property
    def may_think(self) -> bool:
        return self.parser.always_thinks or self._thinking_tags is not None

    @cached_property
    def thinking_is_optional(self) -> bool:
        return len({self._text(_ASKED, enable_thinking=switch) for switch in (True, False)}) > 1

    @cached_property
    def efforts(self) -> list[str]:
        """The levels of `reasoning_effort` that the template tells from a made-up one, or else the usual."""
        unknown = self._text(_ASKED, reasoning_effort=_NO_EFFORT, enable_thinking=True)
        texts = {
            effort: self._text(_ASKED, reasoning_effort=effort, enable_thinking=True) for effort in EFFORTS
        }
        known = [
            effort for effort, text in texts.items() if text and text != unknown.replace(_NO_EFFORT, effort)
        ]
        return [e for e in EFFORTS if e in known or (e in _USUAL_EFFORTS and (unknown or not known))]

    @cached_property
    def lists_tools(self) -> bool:
        return bool(self._own_parser) and TOOL["function"]["name"] in self._text(_ASKED, tools=[TOOL])

    @cached_property
    def keeps_calls(self) -> bool:
        """Whether earlier calls reach the prompt. Only some syntaxes can be written without the template."""
        writable = self._own_parser is FALLBACK or isinstance(self._own_parser, CallListParser)
        return not writable or CALLED in self._calling

    @cached_property
    def keeps_late_system(self) -> bool:
        text = self._text(turns := probe("system", "user", "assistant", "system", "user"))
        return all(marker(i) in text for i in range(len(turns)))

    @cached_property
    def keeps_thinking_only_alone(self) -> bool:
        """Whether the reasoning before a call is lost if the message has text too, as in gpt-oss's."""
        asked, call, result = _CALLING
        alone, beside = (
            self._text([asked, call | {"reasoning_content": _THOUGHT, "content": text}, result], tools=[TOOL])
            for text in ("", marker(1))
        )
        return _THOUGHT in alone and _THOUGHT not in beside

    @cached_property
    def puts_text_after_results(self) -> bool:
        """Whether the text beside a call follows the result and ends the turn there, as in Gemma 4's."""
        asked, call, result = _CALLING
        text = self._text([asked, call | {"content": marker(1)}, result], tools=[TOOL])
        return 0 <= text.find(marker(2)) < text.find(marker(1))

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The special token that closes an assistant's turn, if the file does not call it an end."""
        special, after = self._vocabulary.special_tokens, self._text(_ANSWERED).partition(marker(1))[2]
        before, closing, *_ = [*SpecialTokens(t for t in special if not t.isspace()).split(after), ""]
        if before.strip() or not closing or any(closing in each for each in self.parser.markers):
            return frozenset()
        return frozenset([special[closing]]) - self._vocabulary.end_tokens

    def accepts(self, **variables: object) -> bool:
        return marker(0) in self._text(_ASKED, **variables)

    @cached_property
    def _calling(self) -> str:
        return self._text(_CALLING, tools=[TOOL])

    @cached_property
    def _own_parser(self) -> ReplyParser | None:
        parser = detect_parser((self._calling or self._text(_ASKED, tools=[TOOL])) + self._text(_ANSWERED))
        before, called, _ = self._calling.partition(CALLED)
        has_own_syntax = called and "{" not in before.rpartition(FALLBACK.call_start)[2]
        return None if parser is FALLBACK and has_own_syntax else parser

    @cached_property
    def _thinking_tags(self) -> tuple[str, str] | None:
        """The tags that the template writes, else those that it cuts from a turn, else the vocabulary's."""
        asked, answer, again = _ANSWERED
        thoughtful = answer | {"reasoning_content": _THOUGHT}
        shown = self._calling + self._text([asked, thoughtful], add_generation_prompt=False)
        shown += "".join(self._text(_ASKED, enable_thinking=switch) for switch in (True, False))
        shown += self._text(_ASKED, thinking=True)  # Granite 3's switch
        for tags in THINKING_TAGS:
            if any(tag in shown for tag in tags):
                return tags
        start, end = THINKING_TAGS[-1]
        text = self._text([asked, answer | {"content": start + _THOUGHT + end + marker(1)}, again])
        if marker(1) in text and _THOUGHT not in text:
            return start, end
        return next(
            (tags for tags in THINKING_TAGS if set(tags) & self._vocabulary.special_tokens.keys()), None
        )

    def _text(self, turns: Sequence[Turn], /, **variables: object) -> str:
        """Render a probe, or return "" if the template refuses it. One that renders nothing at all raises."""
        self.format.check()
        with suppress(InputError, ModelError):  # Hermes 3's template recurses without end on a list of types
            return self.format.render(turns, **variables)
        return ""
