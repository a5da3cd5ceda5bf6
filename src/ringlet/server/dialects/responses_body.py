"""The body of OpenAI's Responses API, and its translation into messages and function tools."""

import json
from collections.abc import Iterator
from typing import Any

from ringlet.errors import InputError
from ringlet.server.dialects.request import (
    Content,
    Integer,
    Items,
    Json,
    RequestBody,
    StrictModel,
    flattened,
    function_call,
    function_tool,
    with_pictures,
)
from ringlet.server.dialects.unused_fields import log_left_out

_TEXT_INPUT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class Format(StrictModel):
    syntax: str | None = None
    definition: str | None = None


class Tool(StrictModel):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    format: Format | None = None  # of a custom tool's input
    tools: "Items[Tool] | None" = None  # the members, if this is a namespace

    def as_function(self, name: str) -> Json:
        """Describe the tool to the model. A custom tool takes free text, as one string argument."""
        if self.type != "custom":
            return function_tool(name, self.description, self.parameters)
        lines = [self.description, "Pass the whole text as the string `input`."]
        if self.format and self.format.definition:
            lines += [f"It must match this {self.format.syntax} grammar:", self.format.definition]
        return function_tool(name, "\n".join(filter(None, lines)), _TEXT_INPUT)


class AddedTool(Tool):
    type: str = "mcp"  # Those of an `mcp_list_tools` item name no type.


class Item(StrictModel):
    type: str | None = None
    id: str | None = None
    role: str = "user"
    content: Content = None
    summary: Content = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: Any = None
    output: Content | Json = None
    tools: Items[AddedTool] | None = None  # those that the item adds to the request's

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and self.content is None else "message")


class ToolChoice(StrictModel):
    name: str | None = None
    namespace: str | None = None


class Reasoning(StrictModel):
    effort: str | None = None


class Text(StrictModel):
    format: Json | None = None


class ResponsesBody(RequestBody):
    input: str | Items[Item]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: Integer | None = None
    tools: Items[Tool] | None = None
    tool_choice: str | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    text: Text | None = None

    @property
    def items(self) -> list[Item]:
        return [Item(content=self.input)] if isinstance(self.input, str) else self.input

    def messages(self) -> list[Json]:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.items:
            _add(item, messages)
        return messages

    def callable_tools(self) -> Iterator[tuple[str | None, Tool]]:
        """Yield each tool that the client runs, with its namespace. Hosted tools are logged and left out."""
        for outer in [*(self.tools or []), *(tool for item in self.items for tool in item.tools or [])]:
            for tool in outer.tools or [outer]:
                if tool.type in ("function", "custom"):
                    yield outer.name if outer.tools else None, tool
                else:
                    log_left_out("hosted tool", [tool.type])


def flat_name(namespace: str | None, name: str | None) -> str:
    return "__".join(filter(None, [namespace, name]))


def _add(item: Item, messages: list[Json]) -> None:
    """Append an input item, merging consecutive assistant items."""

    def turn() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    match item.kind:
        case "message" if item.role == "assistant":
            turn()["content"] += flattened(item.content)
        case "message":
            messages.append({"role": item.role, "content": with_pictures(item.content, "\n")})
        case "reasoning":
            thoughts = turn().get("reasoning_content"), flattened(item.content or item.summary)
            turn()["reasoning_content"] = "\n\n".join(filter(None, thoughts))
        case "function_call" | "custom_tool_call":
            arguments = item.arguments if item.input is None else {"input": item.input}
            name = flat_name(item.namespace, item.name)
            turn()["tool_calls"].append(function_call(item.call_id, name, arguments))
        case "function_call_output" | "custom_tool_call_output":
            output = (
                json.dumps(item.output) if isinstance(item.output, dict) else with_pictures(item.output, "\n")
            )
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
        case "item_reference" | "compaction":
            raise InputError(f"{item.kind} is not supported; send the items themselves.")
        case kind if item.tools is None:
            log_left_out("item of type", [kind])
