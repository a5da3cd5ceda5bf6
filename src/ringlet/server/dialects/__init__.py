"""The generation APIs. Each dialect parses its body into a `GenerationRequest` and formats the reply."""

from ringlet.server.dialects.base import Dialect
from ringlet.server.dialects.chat import Chat
from ringlet.server.dialects.completions import Completions
from ringlet.server.dialects.messages import Messages
from ringlet.server.dialects.native import NativeCompletion, NativeInfill
from ringlet.server.dialects.ollama import OllamaChat, OllamaGenerate
from ringlet.server.dialects.responses import Responses

DIALECTS: dict[str, type[Dialect]] = {
    "/v1/chat/completions": Chat,
    "/chat/completions": Chat,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/responses": Responses,
    "/v1/messages": Messages,
    "/completion": NativeCompletion,
    "/completions": NativeCompletion,
    "/infill": NativeInfill,
    "/api/chat": OllamaChat,
    "/api/generate": OllamaGenerate,
}

__all__ = ["DIALECTS", "Chat", "Dialect", "Messages"]
