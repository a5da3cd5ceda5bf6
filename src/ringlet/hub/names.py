"""Reduces a model's name, as people paste it, to `owner/repo[:QUANT]` or `owner/repo/FILE.gguf`."""

import re
from urllib.parse import unquote

_HUB_URL = re.compile(r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/([^?#]*).*", re.IGNORECASE)
_PAGE = re.compile(r"([^/]+/[^/]+)/(?:tree|blob|resolve)/main(/.+\.gguf)?/?", re.IGNORECASE)


def plain_name(name: str) -> str:
    """Strip the hub's host from a URL or from Ollama's form of a name, and Ollama's default tag."""
    name = name.strip()
    if url := _HUB_URL.fullmatch(name):
        name = unquote(url[1]).removesuffix("/")
        if page := _PAGE.fullmatch(name):
            name = page[1] + (page[2] or "")
    return name[: -len(":latest")] if name.lower().endswith(":latest") else name
