"""Reads a checkpoint's tensors."""

import pickle
import zipfile
from functools import lru_cache, partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ringlet.convert.files import require_file, unreadable
from ringlet.convert.lazy_tensors import CODES, SCALES, LazyTensor
from ringlet.errors import ModelError

_FLOATS = torch.float64, torch.float32, torch.float16, torch.bfloat16
_INTEGERS = {(CODES, SCALES): torch.uint8, ("_multipliers", "_offsets", "_vocab_sizes"): torch.int64}


class WeightReader:
    """Opens safetensors files and PyTorch's pickles. Of a pickle only tensors load: no code in it runs."""

    def __init__(self) -> None:
        self._unpickled = lru_cache(maxsize=1)(_unpickle)  # A mapped file's pages stay until it is dropped.

    def tensors(self, path: Path) -> dict[str, LazyTensor]:
        require_file(path)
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
        raise unreadable(path, error) from None


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise unreadable(path, "it is damaged, or holds objects whose loading would run code") from None
    except Exception as error:  # A damaged pickle raises nearly any error.
        raise unreadable(path, type(error).__name__) from None
    if not isinstance(state, dict):
        raise unreadable(path, "it holds no state dict")
    return {str(name): value for name, value in state.items() if isinstance(value, Tensor)}
