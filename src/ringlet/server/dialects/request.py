"""`GenerationRequest`, into which every dialect translates its body, and the fields that all bodies share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Annotated, Any, Literal, TypeVar, cast, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from ringlet.engine.core.params import MAX_BIAS
from ringlet.engine.core.sampler_names import known_samplers
from ringlet.errors import InputError
from ringlet.llm.options import Options
from ringlet.server.dialects.unused_fields import log_left_out
from ringlet.text import ChatOptions

T = TypeVar("T")
Json = dict[str, Any]
Items = Annotated[list[T], Field(fail_fast=True)]  # A plain list builds an error for each bad item.
# JSON has one type of number, and some clients write 4 as 4.0.
Integer = Annotated[int, BeforeValidator(lambda x: int(x) if isinstance(x, float) and x.is_integer() else x)]
ReasoningFormat = Literal["auto", "deepseek", "deepseek-legacy", "none"]


@dataclass(frozen=True)
class Infill:
    """A prompt for the text between `prefix` and `suffix`, which begins with `middle`."""

    prefix: str
    suffix: str
    middle: str = ""
    files: tuple[tuple[str, str], ...] = ()  # the names and texts of other files


RawPrompt = str | Sequence[int | str] | Infill  # A sequence mixes token ids and texts.


@dataclass
class GenerationRequest:
    """A request for a chat reply to `messages`, or else for a completion of each of `prompts`."""

    options: Options
    messages: list[Json] | None = None
    chat: ChatOptions = field(default_factory=ChatOptions)
    continue_final_message: bool = False  # continue a final assistant message
    prompts: list[RawPrompt] = field(default_factory=list)
    n: int = 1  # replies per prompt
    logprobs: bool = False
    prompt_logprobs: bool = False
    truncate: bool = False  # drop the oldest messages of a chat that does not fit
    needs_thinking: bool = False  # refuse a model that cannot think

    @property
    def is_constrained(self) -> bool:
        """Whether the request brings a grammar or a schema for its answer."""
        return bool(self.chat.get("grammar")) or self.chat.get("response_format") not in (
            None,
            {"type": "text"},
        )


class StrictModel(BaseModel):
    """A pydantic model that ignores unknown fields and does not coerce types."""

    model_config = ConfigDict(strict=True, protected_namespaces=())


class LoraChoice(StrictModel):
    id: Integer
    scale: float


def scales_by_id(choices: Iterable[LoraChoice]) -> dict[int, float]:
    return {choice.id: choice.scale for choice in choices}


class RequestBody(StrictModel):
    """The llama-server fields that every generation route accepts."""

    stream: bool | None = None
    max_tokens: Integer | None = None
    n_predict: Integer | None = None
    stop: str | Items[str] | None = None
    temperature: float | None = None
    top_k: Integer | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_last_n: Integer | None = None
    seed: Integer | None = None
    repetition_penalty: float | None = None  # vLLM's name
    typical_p: float | None = None
    top_n_sigma: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dynatemp_range: float | None = None
    dynatemp_exponent: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: Integer | None = None
    dry_penalty_last_n: Integer | None = None
    dry_sequence_breakers: Items[str] | None = None
    mirostat: Integer | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    min_keep: Integer | None = None
    samplers: Annotated[str, Field(max_length=1024)] | Annotated[Items[str], Field(max_length=64)] | None = (
        None
    )
    logit_bias: Json | list[Any] | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Items[Integer] | None = None
    cache_prompt: bool | None = None
    lora: Items[LoraChoice] | None = None
    chat_template_kwargs: Json | None = None
    thinking_budget_tokens: Integer | None = None
    reasoning_budget_tokens: Integer | None = None
    reasoning_format: ReasoningFormat | None = None
    reasoning_effort: str | None = None
    response_format: Json | None = None
    json_schema: Json | None = None
    grammar: str | None = None

    @field_validator("reasoning_format", mode="before")
    @classmethod
    def _without_other_formats(cls, value: object) -> object:
        """Leave out the values that other APIs give this field, such as Groq's `parsed`."""
        if isinstance(value, str) and value not in get_args(ReasoningFormat):
            log_left_out("reasoning_format", [value])
            return None
        return value

    def options(self, max_tokens: int | None = None, stop: list[str] | None = None) -> Options:
        """Collect the sampling options; the arguments take precedence. A limit or seed of -1 means none."""
        options = {name: getattr(self, name, None) for name in Options.__optional_keys__}
        limit = next((n for n in (max_tokens, self.max_tokens, self.n_predict) if n is not None), None)
        stops = [self.stop] if isinstance(self.stop, str) else stop or self.stop or []
        options["max_tokens"] = None if limit == -1 else limit
        options["seed"] = None if self.seed == -1 else self.seed
        options["stop"] = [each for each in stops if each] or None
        if self.repeat_penalty is None:
            options["repeat_penalty"] = self.repetition_penalty
        options["logit_bias"] = _biases(self.logit_bias) if self.logit_bias else None
        options["lora_scales"] = scales_by_id(self.lora) if self.lora else None
        if self.samplers is not None:
            options["samplers"], unknown = known_samplers(self.samplers)
            log_left_out("sampler", unknown)
        return cast(Options, options)

    def chat_options(self, **own: Any) -> ChatOptions:
        shared = {
            "chat_template_kwargs": self.chat_template_kwargs,
            "reasoning_budget": self.thinking_budget_tokens
            if self.reasoning_budget_tokens is None
            else self.reasoning_budget_tokens,
            "reasoning_effort": self.reasoning_effort,
            "response_format": self.response_format
            if self.json_schema is None
            else schema_format(self.json_schema),
            "grammar": self.grammar,
        }
        return cast(ChatOptions, shared | {name: value for name, value in own.items() if value is not None})


def _biases(given: Mapping[str, float] | Sequence[Sequence[float]]) -> dict[int, float]:
    """Parse `logit_bias`: OpenAI's object, or llama-server's pairs in which `false` bans a token."""
    pairs: Iterable[Sequence[Any]] = given.items() if isinstance(given, Mapping) else given
    try:
        return {int(str(token)): -MAX_BIAS if bias is False else bias for token, bias in pairs}
    except (TypeError, ValueError):
        raise InputError("logit_bias takes token ids, each with a number or false. See /tokenize.") from None


class Source(StrictModel):
    type: str = ""
    data: str | None = None
    url: str | None = None
    content: "Content" = None


class ImageUrl(StrictModel):
    url: str | None = None


class ContentPart(StrictModel):
    """One part of a message's content, in any dialect."""

    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    tool_name: str | None = None  # of a tool_reference
    title: str | None = None  # of a document or a search_result, as are the next three
    context: str | None = None
    source: Source | str | None = None
    content: "Content | Json" = None
    image_url: ImageUrl | str | None = None

    @property
    def is_picture(self) -> bool:
        return self.type in ("image", "image_url", "input_image")

    @property
    def picture(self) -> str | None:
        """The URL or the base64 of a picture. One that is named by a file's id has neither."""
        match self.type, self.image_url, self.source:
            case "image_url" | "input_image", ImageUrl(url=str(url)) | str(url), _:
                return url
            case "image", _, Source() as source:
                return source.url if source.data is None else source.data
        return None

    def unpacked(self) -> "list[ContentPart]":
        """Return the parts of a document that has pictures, or else this part alone."""
        match self.type, self.source:
            case "document", Source(content=[*parts]) if any(part.is_picture for part in parts):
                return [*(ContentPart(text=line) for line in (self.title, self.context) if line), *parts]
        return [self]

    def as_text(self) -> str:
        """Return the part's text. One that has none becomes a placeholder, as an error would end a chat."""
        match self.type, self.source:
            case "document", Source(type="text" | "content") as source:
                lines = [self.title, self.context, source.data or flattened(source.content, "\n")]
            case "search_result", str(address) if not isinstance(self.content, dict):
                lines = [self.title, address, flattened(self.content, "\n")]
            case _:
                text = next(
                    (each for each in (self.text, self.refusal, self.tool_name) if each is not None), None
                )
                return left_out(self.type) if text is None else text
        return "\n".join(filter(None, lines))


Content = str | Items[ContentPart] | None


def flattened(content: str | Sequence[ContentPart] | None, separator: str = "") -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return separator.join(part.as_text() for part in content)


def with_pictures(content: str | Sequence[ContentPart] | None, separator: str = "") -> str | list[Json]:
    """Flatten the content's text. If it has pictures, return OpenAI's parts, with each in its place."""
    if content is None or isinstance(content, str):
        return content or ""
    content = [inner for part in content for inner in part.unpacked()]
    if not any(part.is_picture for part in content):
        return flattened(content, separator)
    parts: list[Json] = []
    for is_picture, run in groupby(content, lambda part: part.is_picture):
        if is_picture:
            parts += [{"type": "image_url", "image_url": {"url": part.picture}} for part in run]
        else:
            parts.append({"type": "text", "text": flattened([*run], separator)})
    return parts


def left_out(kind: str) -> str:
    log_left_out("content of type", [kind])
    return f"[{'An image' if 'image' in kind else 'An attachment'} was left out: this model reads only text.]"


def schema_format(schema: object) -> Json:
    return {"type": "json_schema", "schema": schema}


def named_choice(name: str | None) -> Json:
    return {"type": "function", "function": {"name": name}}


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {
        "type": "function",
        "function": {key: value for key, value in function.items() if value is not None},
    }


def function_call(id: str | None, name: str | None, arguments: object) -> Json:
    return {"id": id or "", "type": "function", "function": {"name": name or "", "arguments": arguments}}
