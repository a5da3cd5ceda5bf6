"""Describes a model for Ollama's /api/tags, /api/ps and /api/show, from its file's header."""

import hashlib
import math
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from gguf import LlamaFileType

from ringlet.errors import ModelError
from ringlet.gguf import open_parts
from ringlet.hub.catalog import Entry
from ringlet.hub.projectors import Scan, scan_folders
from ringlet.models import Pooling
from ringlet.server.dialects.request import Json
from ringlet.server.infill import fim_tokens
from ringlet.text.parsers import THINKING_TAGS

API_VERSION = "0.13.0"  # Clients choose features by this number, so it is an Ollama's and not Ringlet's.

_THINKING_MARKS = frozenset(["<|channel|>", *(tag for tags in THINKING_TAGS for tag in tags)])
_FILE_TYPES = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
_INSERT_TEMPLATE = "{{/* The server fills in .Prompt and .Suffix. */}}"  # Continue looks for ".Suffix".


class Header(NamedTuple):
    info: Json  # the keys that hold one value
    template: str
    capabilities: list[str]


def listings(entries: Iterable[Entry]) -> list[Json]:
    scan = cache(scan_folders)
    return [listing(entry, scan) for entry in entries]


def listing(entry: Entry, scan: Scan = scan_folders) -> Json:
    """Return the entry of /api/tags. The digest is of the file's path, size and time, not of its bytes."""
    header, stamp = _header(entry), (entry.path, entry.size, entry.modified)
    count, family = header.info.get("general.parameter_count", 0), header.info.get("general.architecture", "")
    details = {
        "parent_model": "",
        "format": "gguf",
        "family": family,
        "families": [family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": _FILE_TYPES.get(header.info.get("general.file_type", -1), "unknown"),
    }
    return {
        "name": entry.name,
        "model": entry.name,
        "modified_at": datetime.fromtimestamp(entry.modified, UTC).isoformat(),
        "size": entry.size,
        "digest": hashlib.sha256(ascii(stamp).encode()).hexdigest(),
        "details": details,
        "capabilities": header.capabilities + ["vision"] * entry.has_projector(scan),
    }


def running(entry: Entry, context: int, gpu_layers: int) -> Json:
    """Return the entry of /api/ps. Its sizes are the file's, and the share of that for the GPU's layers."""
    info = _header(entry).info
    depth = info.get(f"{info.get('general.architecture')}.block_count") or 1
    on_gpu = round(entry.size * min(gpu_layers / depth, 1))
    return listing(entry) | {"size_vram": on_gpu, "context_length": context, "expires_at": expiry(math.inf)}


def expiry(seconds: float) -> str:
    """Ollama writes "never" as a date centuries ahead."""
    return (datetime.now(UTC) + timedelta(seconds=min(seconds, 9e9))).isoformat()


def show(entry: Entry, context: int | None) -> Json:
    """Clients take their window from `context_length`, so it is the served `context` where that is known."""
    header, listed = _header(entry), listing(entry)
    served = {f"{listed['details']['family']}.context_length": context} if context else {}
    return {
        **{name: listed[name] for name in ("details", "capabilities", "modified_at")},
        "model_info": header.info | served,
        "template": header.template + _INSERT_TEMPLATE * ("insert" in header.capabilities),
        "parameters": f"num_ctx {context}" if context else "",
        "modelfile": "",
    }


def _header(entry: Entry) -> Header:
    return _read_header(entry.path, entry.size, entry.modified)


@lru_cache(4096)
def _read_header(path: Path | None, size: int, modified: float) -> Header:
    """A file that is missing or damaged is listed with no facts. Loading it tells the cause."""
    with suppress(ModelError):
        if path:
            parts = open_parts(path)
            metadata = parts[0].metadata
            info = {
                key: value
                for key, value in metadata.items()
                if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
                if not key.startswith(("tokenizer.chat_template", "tokenizer.huggingface"))
            }
            shapes = (tensor.shape for part in parts for tensor in part.tensors.values())
            info["general.parameter_count"] = sum(map(math.prod, shapes))
            keys = metadata.under(f"{metadata.text('general.architecture', '')}.")
            if (pooling := keys.integer("pooling_type", 0)) or not keys.flag("attention.causal", True):
                reranks = pooling == Pooling.RANK or "classifier.output_labels" in keys
                return Header(info, "", [] if reranks else ["embedding"])
            template = metadata.text("tokenizer.chat_template", "")
            thinks = any(mark in template for mark in _THINKING_MARKS)
            optional = ["thinking"] * thinks + ["insert"] * bool(fim_tokens(metadata))
            return Header(info, template, ["completion", "tools", *optional])
    return Header({}, "", ["completion", "tools"])
