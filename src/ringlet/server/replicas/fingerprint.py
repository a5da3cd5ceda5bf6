"""Summarizes a conversation as a short string, which Ray's prefix router matches on."""

import json
import zlib
from collections.abc import Sequence

from ringlet.server.dialects.request import GenerationRequest, Infill

_BLOCK = 256  # characters or tokens of a raw prompt that count as a message
_ALPHABET = range(0x10000, 0x110000)  # wide, so that collisions are rare; holds no surrogates


def fingerprint(request: GenerationRequest) -> str:
    """Hash each message to one character, so that the string grows with the conversation.

    The first character covers everything through the first user message, or the router would send all chats
    with the same system prompt to one replica.
    """
    parts: Sequence[object]
    if request.messages is not None:
        # Hash only role and content, which all dialects share and all clients send back.
        said = [(message["role"], message.get("content")) for message in request.messages]
        length = next((at + 1 for at, (role, _) in enumerate(said) if role == "user"), 1)
        parts = [said[:length], *said[length:]]
    else:
        prompts = [p.prefix if isinstance(p, Infill) else p for p in request.prompts[:1]]
        parts = [p[at : at + _BLOCK] for p in prompts for at in range(0, len(p), _BLOCK)]
    return "".join(chr(_ALPHABET[zlib.crc32(json.dumps(part).encode()) % len(_ALPHABET)]) for part in parts)
