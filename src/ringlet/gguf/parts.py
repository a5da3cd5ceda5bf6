"""Opens a model that is split across files, PREFIX-00001-of-00003.gguf and so on.

Each part is a whole GGUF file with tensors of its own. Only the first has the model's metadata.
"""

import os
import re
from collections import Counter

from ringlet.errors import ModelError
from ringlet.gguf.reader import GGUFFile

PART_NAME = re.compile(
    r"(?P<prefix>.*)-[0-9]{5}-of-(?P<count>[0-9]{5})(?P<suffix>\.gguf)", re.IGNORECASE | re.DOTALL
)
_REMEDY = "download all the parts again"


def part_names(name: str) -> list[str]:
    """Return the names of all parts, given any one of them. An unsplit file gives `[name]`."""
    if not (match := PART_NAME.fullmatch(name)):
        return [name]
    prefix, count, suffix = match.groups()
    return [f"{prefix}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)] or [name]


def open_first_part(path: str | os.PathLike[str]) -> GGUFFile:
    """Open the part that holds the metadata, given any part's path. An unsplit file is its own first part."""
    file = GGUFFile(path)
    return file if _count(file) == 1 or file.metadata.integer("split.no") == 0 else _open_part(file, 0)


def open_parts(path: str | os.PathLike[str]) -> list[GGUFFile]:
    """Open all parts of a model, in order, and check that they belong together."""
    first = open_first_part(path)
    if _count(first) == 1:
        return [first]
    parts = [first, *(_open_part(first, index) for index in range(1, _count(first)))]
    names = Counter(name for part in parts for name in part.tensors)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise ModelError(f"Several parts of {first.path} hold the tensor {repeated[0]!r}; {_REMEDY}.")
    if len(names) != (total := first.metadata.integer("split.tensors.count")):
        raise ModelError(f"The parts of {first.path} hold {len(names)} tensors, not {total}; {_REMEDY}.")
    return parts


def _count(file: GGUFFile) -> int:
    return max(file.metadata.integer("split.count", 1), 1)  # Merging parts leaves a count of 0.


def _open_part(known: GGUFFile, index: int) -> GGUFFile:
    count, names = _count(known), part_names(known.path.name)
    if len(names) != count:
        raise ModelError(
            f"{known.path} is one of {count} parts, and its name does not lead to the others; "
            f"name them NAME-00001-of-{count:05}.gguf and so on."
        )
    path = known.path.with_name(names[index])
    if not path.exists():
        raise ModelError(f"{path} is missing; put all {count} parts of the model in one folder.")
    part = GGUFFile(path)
    if _count(part) != count or part.metadata.integer("split.no") != index:
        raise ModelError(f"{path} is not part {index + 1} of {count}, as its name says; {_REMEDY}.")
    return part
