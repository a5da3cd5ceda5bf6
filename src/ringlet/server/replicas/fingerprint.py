"""The text by which Ray's prefix router knows a conversation."""

import json
import zlib
from collections.abc import Sequence

from ringlet.server.dialects.request import GenerationRequest

_BLOCK = 256  # characters or tokens of a raw prompt that count as a message
_ALPHABET = range(0x10000, 0x110000)  # so wide that strangers rarely match, and without surrogates


def fingerprint(request: GenerationRequest) -> str:
    """A character for each message, so it grows as the conversation does.

    The first covers all up to the user's first message. On the text itself, the router would send every chat
    with the same system prompt to one replica.
    """
    parts: Sequence[object]
    if request.messages is not None:
        # Only what every dialect spells alike, and every client sends back.
        said = [(message["role"], message.get("content")) for message in request.messages]
        length = next((at + 1 for at, (role, _) in enumerate(said) if role == "user"), 1)
        parts = [said[:length], *said[length:]]
    else:
        parts = [p[at : at + _BLOCK] for p in request.prompts[:1] for at in range(0, len(p), _BLOCK)]
    return "".join(chr(_ALPHABET[zlib.crc32(json.dumps(part).encode()) % len(_ALPHABET)]) for part in parts)
