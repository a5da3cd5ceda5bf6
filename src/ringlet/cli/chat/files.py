"""The files of a chat: saved conversations, and pictures."""

import base64
import json
import os
import shlex
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ringlet.cli.conversation import Message
from ringlet.cli.text_input import read_text
from ringlet.errors import InputError
from ringlet.text.special_tokens import checked

MAX_CHAT_BYTES = 500 << 20


def typed_path(text: str) -> Path:
    """Read a path as it is typed, or as a terminal quotes a file that is dropped on it."""
    if not text:
        raise InputError("Name a file after the command.")
    with suppress(ValueError):
        (word,) = shlex.split(text, posix=os.name == "posix")
        text = text if Path(text).exists() else word.strip('"')
    return Path(os.path.expanduser(text))  # noqa: PTH111 (`Path.expanduser` raises for an unknown user)


def picture_part(path: Path) -> dict[str, Any]:
    """Read a picture into a data URL, which a saved chat can hold. A damaged one is refused now."""
    from ringlet.media.picture import Picture, read_file

    picture = Picture(data := read_file(path), str(path))
    picture.decode()
    url = f"data:image/{str(picture.format).lower()};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def save_messages(path: Path, messages: list[Message]) -> None:
    """Write the file whole or not at all."""
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"The folder {path.parent} is missing or read-only. Choose another.")
    with TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, path.name)
        text = json.dumps({"messages": messages}, indent=1, ensure_ascii=False)
        partial.write_text(checked(text) + "\n", "utf-8")
        partial.replace(path)


def load_messages(path: Path) -> list[Message]:
    text = read_text(_within(path, MAX_CHAT_BYTES))
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"messages": list(messages)} | list(messages) if all(map(_is_message, messages)):
                json.dumps(messages, ensure_ascii=False).encode()  # JSON can spell half a surrogate pair.
                return messages
    raise InputError(f"{path} holds no list of messages in JSON. Give a file that /save wrote.")


def _is_message(value: object) -> bool:
    match value:
        case {"role": "system" | "user" | "assistant", "content": str(), **rest}:
            return isinstance(rest.get("reasoning_content"), str | None)
        case {"role": "user", "content": list(parts)}:
            return all(map(_is_part, parts))
    return False


def _is_part(value: object) -> bool:
    match value:
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            return url.startswith("data:image/")
        case {"type": "text", "text": str()}:
            return True
    return False


def _within(path: Path, limit: int) -> Path:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check its name.")
    if path.stat().st_size > limit:
        raise InputError(f"{path} is over {limit >> 20} MiB. Give a smaller file.")
    return path
