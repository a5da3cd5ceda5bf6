"""Validates a chat's options for tools, structured output and reasoning. The names follow OpenAI's API."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from ringlet.errors import InputError
from ringlet.text.grammar.schemas import Schema, Tools

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
MAX_TOOLS = 1024


class ChatOptions(TypedDict, total=False):
    """A chat's options as the caller gives them. None leaves an option unset."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    response_format: Mapping[str, Any] | None
    grammar: str | None
    thinking: bool | None
    reasoning_effort: str | None
    reasoning_budget: int | None
    chat_template_kwargs: Mapping[str, Any] | None


@dataclass(frozen=True)
class ChatParams:
    tools: list[dict[str, Any]]  # shown to the model, in OpenAI's form
    callable_tools: Tools  # those that tool_choice allows
    tool_required: bool
    parallel_tool_calls: bool
    schema: Schema | None
    gbnf: str | None
    thinking: bool | None
    reasoning_effort: str | None
    reasoning_budget: int | None  # in tokens
    template_kwargs: dict[str, Any]

    @property
    def constrains_answer(self) -> bool:
        """Whether a grammar applies from the answer's first token, and not only inside a tool call."""
        return self.tool_required or self.schema is not None or self.gbnf is not None


def resolve_chat_params(*layers: ChatOptions) -> ChatParams:
    """Merge and validate the options. Later layers override earlier ones."""
    chosen: dict[str, Any] = {}
    variables: dict[str, Any] = {}
    for layer in layers:
        own = {name: value for name, value in layer.items() if value is not None}
        if not isinstance(kwargs := own.pop("chat_template_kwargs", {}), Mapping):
            raise InputError("chat_template_kwargs is not a mapping. Give names with their values.")
        variables |= {k: v for k, v in kwargs.items() if k not in ("enable_thinking", "reasoning_effort")}
        resolved = _thinking(own, kwargs)
        if resolved.get("reasoning_budget") and chosen.get("thinking") is False:
            chosen["thinking"] = True  # overrides "off" only; otherwise the template decides
        chosen |= own | resolved
    functions = _functions(chosen.get("tools", []))
    tools = {tool["function"]["name"]: tool["function"]["parameters"] for tool in functions}
    callable_tools, tool_required = _choice(chosen.get("tool_choice", "auto"), tools)
    schema, gbnf = _schema(chosen.get("response_format", {"type": "text"})), chosen.get("grammar") or None
    if gbnf is not None and (schema is not None or not isinstance(gbnf, str)):
        raise InputError("Give grammar as GBNF text, and not together with response_format.")
    parallel = chosen.get("parallel_tool_calls", not isinstance(chosen.get("tool_choice"), Mapping))
    thinking, effort, budget = map(chosen.get, ("thinking", "reasoning_effort", "reasoning_budget"))
    return ChatParams(
        functions,
        callable_tools,
        tool_required,
        bool(parallel),
        schema,
        gbnf,
        thinking,
        effort,
        budget,
        variables,
    )


def _thinking(own: Mapping[str, Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Resolve one layer's reasoning options. An effort turns reasoning on or off, and a budget of 0 off."""
    effort, budget = own.get("reasoning_effort", kwargs.get("reasoning_effort")), own.get("reasoning_budget")
    if effort not in (None, "none", *EFFORTS):
        raise InputError(f"reasoning_effort cannot be {effort!r}; give none, {', '.join(EFFORTS)}.")
    if budget is not None and not (isinstance(budget, int) and budget >= -1):
        raise InputError(f"The thinking budget cannot be {budget!r}; give a number of tokens, or -1 for any.")
    switch = own.get("thinking", kwargs.get("enable_thinking"))
    if not isinstance(switch, bool | None):
        raise InputError(f"Thinking cannot be {switch!r}; give true or false.")
    if switch is False or effort == "none" or budget == 0:
        switch = False
    elif effort:
        switch = True
    resolved: dict[str, Any] = {} if switch is None else {"thinking": switch}
    if effort:
        resolved["reasoning_effort"] = None if effort == "none" else effort
    if budget is not None:
        resolved["reasoning_budget"] = budget if budget > 0 else None
    return resolved


def _functions(tools: Any) -> list[dict[str, Any]]:
    """Validate function tools and fill in the fields that templates need. Hosted tools are skipped."""
    try:
        tools = json.loads(json.dumps(tools, allow_nan=False))
    except (TypeError, ValueError):
        tools = None
    if not isinstance(tools, list) or len(tools) > MAX_TOOLS:
        raise InputError(f"Give tools as a list of at most {MAX_TOOLS}, made of JSON's types.")
    functions = []
    for tool in tools:
        match tool:
            case {"type": str(kind)} if kind != "function":
                continue
            case {"function": {"name": str(name)} as function} if re.fullmatch(r'[^\s"<>\\]+', name):
                function["description"] = function.get("description") or ""
                function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}
                if isinstance(function["parameters"], dict):
                    functions.append(tool)
                    continue
        raise InputError(
            'Write each tool as {"type": "function", "function": {"name": ..., "parameters": {...}}}, '
            "with no space or quote in its name."
        )
    return functions


def _choice(choice: Any, tools: Tools) -> tuple[Tools, bool]:
    match choice:
        case "auto" | "none":
            return tools if choice == "auto" else {}, False
        case "required" if tools:
            return tools, True
        case {"function": {"name": str(name)}} if name in tools:
            return {name: tools[name]}, True
    raise InputError("tool_choice must be auto or none; or, with tools, required or one of their functions.")


def _schema(response_format: Any) -> Schema | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_schema" | "json_object", "schema": dict(schema)}:
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    raise InputError("response_format must be of type text, json_object, or json_schema with its schema.")
