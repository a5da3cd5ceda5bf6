"""A file's key/value pairs, with getters that check types."""

import math
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ringlet.errors import ModelError

Default = TypeVar("Default")

_REQUIRED: Any = object()
_REMEDY = "download or convert the model again"
_ARRAYS = {"S": "an array of strings", "N": "an array of numbers"}


class Metadata(Mapping[str, Any]):
    """The getters raise `ModelError` for a value of the wrong type, or a missing key with no default."""

    def __init__(
        self, values: Mapping[str, Any], prefix: str = "", source: str = "The model's metadata"
    ) -> None:
        self._values = values
        self._prefix = prefix
        self._source = source  # the subject of error messages

    def __getitem__(self, key: str) -> Any:
        return self._values[self._prefix + key]

    def __iter__(self) -> Iterator[str]:
        return (key.removeprefix(self._prefix) for key in self._values if key.startswith(self._prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def under(self, prefix: str) -> "Metadata":
        """Return a view of the keys that start with `prefix`, with the prefix removed."""
        return Metadata(self._values, self._prefix + prefix, self._source)

    def amended(self, **values: object) -> "Metadata":
        """Return a copy with these keys added or replaced."""
        added = {self._prefix + key: value for key, value in values.items()}
        return Metadata({**self._values, **added}, self._prefix, self._source)

    def integer(self, key: str, default: Default = _REQUIRED) -> int | Default:
        return int(self[key]) if self._holds(key, default, "an integer", "iu") else default

    def number(self, key: str, default: Default = _REQUIRED) -> float | Default:
        if not self._holds(key, default, "a number", "iuf"):
            return default
        if not math.isfinite(self[key]):
            raise self._wrong(key, "finite")
        return float(self[key])

    def text(self, key: str, default: Default = _REQUIRED) -> str | Default:
        return str(self[key]) if self._holds(key, default, "a string", "U") else default

    def flag(self, key: str, default: Default = _REQUIRED) -> bool | Default:
        return bool(self[key]) if self._holds(key, default, "true or false", "b") else default

    def array(self, key: str, default: Default = _REQUIRED) -> list[Any] | NDArray[Any] | Default:
        """Return an array value: strings as a list, numbers as a NumPy array."""
        return self[key] if self._holds(key, default, "an array", "SN") else default

    def texts(self, key: str, default: Default = _REQUIRED) -> list[str] | Default:
        return list(self[key]) if self._holds(key, default, "an array of strings", "S") else default

    def numbers(self, key: str, default: Default = _REQUIRED) -> NDArray[Any] | Default:
        return np.asarray(self[key]) if self._holds(key, default, "an array of numbers", "N") else default

    def _holds(self, key: str, default: object, expected: str, kinds: str) -> bool:
        if key not in self:
            if default is _REQUIRED:
                raise ModelError(f"{self._source} lacks {self._prefix}{key}; {_REMEDY}.")
            return False
        if _kind(self[key]) not in kinds:
            raise self._wrong(key, expected)
        return True

    def _wrong(self, key: str, expected: str) -> ModelError:
        found, name = _ARRAYS.get(_kind(self[key])) or reprlib.repr(self[key]), self._prefix + key
        return ModelError(f"{self._source} has {found} for {name}, which must be {expected}; {_REMEDY}.")


def _kind(value: object) -> str:
    """Return NumPy's dtype kind for a number or bool, "U" for a string, or a key of `_ARRAYS`."""
    kinds = {str: "U", list: "S", np.ndarray: "N"}
    return kinds.get(type(value)) or np.asarray(value).dtype.kind
