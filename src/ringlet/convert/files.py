"""Finds and opens the files of a `transformers` checkpoint, in the order that `transformers` prefers."""

import json
import pickle
import zipfile
from collections.abc import Callable, Container
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ringlet.convert.lazy_tensors import CODES, SCALES, LazyTensor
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
    MODULES,
    "*_Pooling/config.json",
    "*_Dense/config.json",
    "*_Dense/model.safetensors",
    ADAPTER_CONFIG,
    *ADAPTER_FILES,
)
_FLOATS = torch.float64, torch.float32, torch.float16, torch.bfloat16
_INTEGERS = {(CODES, SCALES): torch.uint8, ("_multipliers", "_offsets", "_vocab_sizes"): torch.int64}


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
        raise _unreadable(path, "it holds no JSON object")
    return value


def parse_json(path: Path) -> object:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise _unreadable(path, error) from None


def read_text(path: Path) -> str:
    _require(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise _unreadable(path, error.strerror) from None
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8 text; save it as UTF-8, or download it again.") from None


class WeightReader:
    """Opens safetensors files and PyTorch's pickles. Of a pickle only tensors load: no code in it runs."""

    def __init__(self) -> None:
        self._unpickled = lru_cache(maxsize=1)(_unpickle)  # A mapped file's pages stay until it is dropped.

    def tensors(self, path: Path) -> dict[str, LazyTensor]:
        _require(path)
        if path.suffix == ".safetensors":
            with _open(path) as file:
                shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        else:
            shapes = {name: tensor.shape for name, tensor in self._unpickled(path).items()}
        return {name: LazyTensor(tuple(x), partial(self._read, path, name)) for name, x in shapes.items()}

    def _read(self, path: Path, name: str) -> Tensor:
        if path.suffix == ".safetensors":
            with _open(path) as file:
                tensor: Tensor = file.get_tensor(name)
        else:
            tensor = self._unpickled(path)[name].detach().contiguous()
        others = [dtype for endings, dtype in _INTEGERS.items() if name.endswith(endings)]
        if tensor.dtype not in (others or _FLOATS):
            dtype = str(tensor.dtype).removeprefix("torch.")
            raise ModelError(f"{path} stores {name} as {dtype}; convert the model's 16-bit checkpoint.")
        return tensor


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise _unreadable(path, error) from None


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise _unreadable(path, "it is damaged, or holds objects whose loading would run code") from None
    except Exception as error:  # A damaged pickle raises nearly any error.
        raise _unreadable(path, type(error).__name__) from None
    if not isinstance(state, dict):
        raise _unreadable(path, "it holds no state dict")
    return {str(name): value for name, value in state.items() if isinstance(value, Tensor)}


def _require(path: Path) -> None:
    if not path.exists():
        raise ModelError(f"{path.parent} has no {path.name}; download all of the model's files.")


def _unreadable(path: Path, cause: object) -> ModelError:
    return ModelError(f"Cannot read {path} ({cause}); correct it, or download it again.")
