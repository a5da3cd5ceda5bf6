"""Reads a `transformers` checkpoint folder: its JSON configs and its weights."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from ringlet.convert.config import text_config
from ringlet.convert.files import ADAPTER_CONFIG, CONFIG, files_in, read_json, weight_files
from ringlet.convert.lazy_tensors import (
    LazyTensor,
    join_mtp_inputs,
    join_mxfp4,
    join_shards,
    language_model_name,
    stack_experts,
    untranspose_experts,
)
from ringlet.convert.peft import PeftFolder
from ringlet.convert.weight_reader import WeightReader
from ringlet.errors import ModelError
from ringlet.gguf import Metadata
from ringlet.progress import note


class Checkpoint:
    """A checkpoint's config and tensors. A multimodal model's language model is moved to the top level."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise ModelError(f"{folder} is not a folder; name one with config.json and the model's weights.")
        self.folder, self.files = folder, files_in(folder)
        config = self.json(CONFIG)
        if config.get("quantization_config") and not _is_mxfp4(config):
            raise ModelError(f"{folder} is quantized already; convert the model's 16-bit checkpoint.")
        self.config = self._settings(CONFIG, text_config(config))
        name = "generation_config.json" if "generation_config.json" in self.files else CONFIG
        self.generation = self._settings(name, self.json(name))

        reader, names = WeightReader(), weight_files(self.files, folder.joinpath)
        pieces = {
            language_model_name(name): tensor
            for shard in names[1:] or names
            for name, tensor in reader.tensors(folder / shard).items()
        }
        if ADAPTER_CONFIG in self.files:
            note(f"Merging the adapter that {folder} holds beside its weights, as transformers applies it.")
            pieces |= _adapted(pieces, PeftFolder(folder))
        if config.get("model_type") == "qwen3_vl_moe":
            pieces = untranspose_experts(pieces, self.config.integer("hidden_size"))
        self._tensors = join_mxfp4(stack_experts(join_mtp_inputs(join_shards(pieces))))
        self.shapes = {name: tensor.shape for name, tensor in self._tensors.items()}

    def tensor(self, name: str) -> Tensor:
        """Read a tensor in its stored dtype."""
        return self._tensors[name].read()

    def shards(self, name: str) -> tuple[LazyTensor, ...]:
        """Return the runs of rows of a tensor that is stored in shards, as it may not fit in memory."""
        return self._tensors[name].shards

    def json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        return read_json(self.folder / name, required=required)

    def _settings(self, name: str, values: dict[str, Any]) -> Metadata:
        return Metadata(dict(flattened(values)), source=str(self.folder / name))


def _adapted(tensors: dict[str, LazyTensor], adapter: PeftFolder) -> Iterator[tuple[str, LazyTensor]]:
    def read(module: str, base: LazyTensor) -> Tensor:
        a, b = adapter.factors(module)
        change = (b @ a).T if module.endswith("embed_tokens") else b @ a
        if change.shape != base.shape:
            raise adapter.refusal(f"does not fit {module}, which is {base.shape}")
        return base.read().float() + change

    for module in adapter.modules:
        if (base := tensors.get(f"{module}.weight")) is None:
            raise adapter.refusal(f"changes {module}, which the checkpoint lacks")
        yield f"{module}.weight", base._replace(read=partial(read, module, base))


def flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten nested keys into dotted names, dropping nulls."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value


def _is_mxfp4(config: dict[str, Any]) -> bool:
    return dict(flattened(config)).get("quantization_config.quant_method") == "mxfp4"
