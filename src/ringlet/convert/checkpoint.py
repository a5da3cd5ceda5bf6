"""Reads a `transformers` checkpoint folder: JSON configs and safetensors shards."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ringlet.convert.lazy_tensors import CODES, SCALES, LazyTensor, join_mxfp4, stack_experts
from ringlet.errors import ModelError
from ringlet.gguf import Metadata

FLOAT_DTYPES = ("F32", "F16", "BF16")

SHARD_INDEX = "model.safetensors.index.json"
# Every file that the converter reads, apart from the weights. No others are downloaded from the hub.
METADATA_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.json",
    "chat_template.jinja",
    SHARD_INDEX,
)


class Checkpoint:
    """A checkpoint's config and tensors. A multimodal model's language model is moved to the top level."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise ModelError(f"{folder} is not a folder; name one with config.json and safetensors weights.")
        self.folder = folder
        config = self.json("config.json")
        if config.get("quantization_config") and not _is_mxfp4(config):
            raise ModelError(f"{folder} is quantized already; convert the model's 16-bit checkpoint.")
        self.config = self._settings("config.json", config | (config.get("text_config") or {}))
        generation = self.json("generation_config.json", required=False)
        self.generation = self._settings("generation_config.json", generation)

        pieces = {}
        for shard in (folder / name for name in shard_names(folder / SHARD_INDEX)):
            with _open(shard) as file:
                for stored_name in file.keys():  # noqa: SIM118 (not a mapping)
                    name = stored_name.removeprefix("language_model.")
                    name = name.replace("model.language_model.", "model.", 1).replace("model.mtp.", "mtp.", 1)
                    shape = tuple(file.get_slice(stored_name).get_shape())
                    pieces[name] = LazyTensor(shape, partial(_read, shard, stored_name))
        self._tensors = join_mxfp4(stack_experts(pieces))
        self.shapes = {name: tensor.shape for name, tensor in self._tensors.items()}

    def tensor(self, name: str) -> Tensor:
        """Read a tensor in its stored dtype."""
        return self._tensors[name].read()

    def json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        path = self.folder / name
        if not path.exists():
            if required:
                raise ModelError(f"{self.folder} has no {name}; download the whole checkpoint.")
            return {}
        return _read_json(path)

    def _settings(self, name: str, values: dict[str, Any]) -> Metadata:
        return Metadata(dict(_flattened(values)), source=str(self.folder / name))


def shard_names(index: Path | None) -> list[str]:
    """Return the weight files that the shard index names, or `model.safetensors` if there is no index."""
    weight_map = _read_json(index).get("weight_map", {}) if index and index.exists() else {}
    return sorted(set(weight_map.values())) or ["model.safetensors"]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise ModelError(f"Cannot read {path} ({error}); download it again.") from None


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten nested keys into dotted names, dropping nulls."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value


def _is_mxfp4(config: dict[str, Any]) -> bool:
    return dict(_flattened(config)).get("quantization_config.quant_method") == "mxfp4"


def _read(shard: Path, name: str) -> Tensor:
    dtypes = ("U8",) if name.endswith((CODES, SCALES)) else FLOAT_DTYPES
    with _open(shard) as file:
        if (dtype := file.get_slice(name).get_dtype()) not in dtypes:
            raise ModelError(f"{shard} stores {name} as {dtype}; convert the model's 16-bit checkpoint.")
        tensor: Tensor = file.get_tensor(name)
        return tensor


def _open(shard: Path) -> safe_open:
    if not shard.exists():
        raise ModelError(f"{shard.parent} has no {shard.name}; download all of its safetensors weights.")
    try:
        return safe_open(shard, "pt")
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot read {shard} ({error}); download it again.") from None
