"""Finds the files of a `transformers` checkpoint, in the order that `transformers` prefers."""

import json
from collections.abc import Callable, Container
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from ringlet.errors import ModelError

CONFIG = "config.json"
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_CONFIG, ADAPTER_FILES = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
MORE_TEMPLATES = "additional_chat_templates"
PREPROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"
MODULES = "modules.json"  # the steps of a sentence-transformers model
# The converter reads these beside the config, the weights and the vocabulary.
_OPTIONAL_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "chat_template.jinja",
    f"{MORE_TEMPLATES}/*.jinja",
    PREPROCESSOR,
    PROCESSOR,
    MODULES,
    "*_Pooling/config.json",
    "*_Dense/config.json",
    "*_Dense/model.safetensors",
    ADAPTER_CONFIG,
    *ADAPTER_FILES,
)


def projector_path(model: Path) -> Path:
    return model.with_name(f"mmproj-{model.name}")


def files_in(folder: Path) -> list[str]:
    """List the files of a folder and of its direct subfolders, as the hub would name them."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def is_optional(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _OPTIONAL_FILES)


def vocabulary_files(names: Container[str]) -> list[str]:
    choices = ["tokenizer.json"], ["vocab.json", "merges.txt"], ["tokenizer.model"]
    return next((files for files in choices if all(name in names for name in files)), choices[0])


def weight_files(names: Container[str], path_of: Callable[[str], Path]) -> list[str]:
    """Return the one file of weights among `names`, or an index and then its shards."""
    first = read_json(path_of(CONFIG)).get("transformers_weights")
    first = _inside(first or next((name for name in WEIGHT_FILES if name in names), WEIGHT_FILES[0]), CONFIG)
    if not first.endswith(".json") or first not in names:
        return [first]
    shards = read_json(path_of(first)).get("weight_map")
    if not isinstance(shards, dict):
        raise ModelError(f"{path_of(first)} has no weight_map; download it again.")
    return [first, *sorted({_inside(name, first) for name in shards.values()})]


def _inside(name: object, source: str) -> str:
    if not isinstance(name, str) or (path := PurePosixPath(name)).is_absolute() or ".." in path.parts:
        raise ModelError(f"{source} names {name!r}, which is no file in its folder; restore the model's own.")
    return str(path)


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    if not (required or path.exists()):
        return {}
    if not isinstance(value := parse_json(path), dict):
        raise unreadable(path, "it holds no JSON object")
    return value


def parse_json(path: Path) -> object:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise unreadable(path, error) from None


def read_text(path: Path) -> str:
    require_file(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise unreadable(path, error.strerror) from None
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8 text; save it as UTF-8, or download it again.") from None


def require_file(path: Path) -> None:
    if not path.exists():
        raise ModelError(f"{path.parent} has no {path.name}; download all of the model's files.")


def unreadable(path: Path, cause: object) -> ModelError:
    return ModelError(f"Cannot read {path} ({cause}); correct it, or download it again.")
