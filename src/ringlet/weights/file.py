"""Reads a GGUF file's tensors as weights, with their types, scales and rotations."""

import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ringlet.config import EngineConfig
from ringlet.errors import ModelError
from ringlet.gguf import GGUFFile, TensorRecord, open_parts
from ringlet.gguf.layout import padded
from ringlet.progress import note
from ringlet.quant import TYPES, TYPES_BY_ID, Packed, WeightType, type_name
from ringlet.weights import gptoss
from ringlet.weights.overrides import overridden
from ringlet.weights.rotation import Rotation, read_rotations

if TYPE_CHECKING:
    from ringlet.weights.adapter import BaseAdapter


class WeightFile:
    """A model's weights. Opening checks the tensors' types, extents and rotations, but reads no data."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        adapters: Sequence["BaseAdapter"] = (),
        config: EngineConfig | None = None,
    ) -> None:
        self.parts = open_parts(path)
        self.path = self.parts[0].path
        self.metadata = overridden(self.parts[0].metadata, config) if config else self.parts[0].metadata
        self.architecture: str = self.metadata.text("general.architecture")
        self._part_with = {name: part for part in self.parts for name in part.tensors}
        self.shapes = {name: part.tensors[name].shape for name, part in self._part_with.items()}
        self._stored: dict[str, tuple[str, int | None]] = {name: (name, None) for name in self.shapes}
        by_id = dict(TYPES_BY_ID)
        if self.architecture == "gptoss":
            self._rename_gptoss()
            by_id[gptoss.EARLY_MXFP4_ID] = gptoss.EARLY_MXFP4
        types = _checked_types([(part, part.tensors[name]) for name, part in self._part_with.items()], by_id)
        self.types = {name: types[stored] for name, (stored, _) in self._stored.items()}
        self._rotations = read_rotations(self.metadata, self.shapes)
        self.adapters = adapters
        self.projector: WeightFile | None = None  # the vision encoder that the model is to run with
        for adapter in adapters:
            adapter.check_suits(self)

    def packed(self, name: str) -> Packed:
        """Return a read-only view of the file's map. Leading axes become rows; a vector is one row."""
        if name not in self.shapes:
            raise ModelError(f"{self.path} lacks the tensor {name}; download or convert the model again.")
        weight_type, (stored, half) = self.types[name], self._stored[name]
        part = self._part_with[stored]
        shape = part.tensors[stored].shape
        data = part.data(stored)[: weight_type.nbytes(math.prod(shape))]
        packed = Packed(weight_type, data.reshape(-1, weight_type.nbytes(shape[-1])))
        return packed if half is None else gptoss.half_of(packed, half, len(shape))

    def scale(self, name: str) -> float:
        """Return the factor of a dense matrix `X.weight`: the side tensor `X.scale`, if there is one."""
        return float(self.scales(name, 1)[0])

    def scales(self, name: str, experts: int) -> np.ndarray:
        """Return the factor of each expert's matrix. The side tensor may hold one number for all."""
        if (side := name.removesuffix(".weight") + ".scale") not in self.shapes:
            return np.ones(experts, np.float32)
        if math.prod(self.shapes[side]) in (1, experts):
            values = self.packed(side).dequantize().ravel()
            if np.isfinite(values).all():
                return np.broadcast_to(values, experts).copy()
        each = " for each expert" * (experts > 1)
        raise ModelError(f"{self.path} is damaged: {side} is not one finite number{each}; download it again.")

    def release(self) -> None:
        for part in self.parts:
            part.release()

    def rotation(self, name: str) -> Rotation | None:
        """Return the rotation. A matrix's input takes its `forward`, and the embedding's rows `inverse`."""
        return self._rotations.get(name)

    def _rename_gptoss(self) -> None:
        note("The file has Ollama's architecture 'gptoss', which Ringlet runs as 'gpt-oss'.")
        self.architecture, self.metadata = "gpt-oss", gptoss.usual_metadata(self.metadata)
        self._stored, shapes, self.shapes = gptoss.usual_names(self.shapes), self.shapes, {}
        for name, (stored, half) in self._stored.items():
            shape = shapes[stored]
            self.shapes[name] = shape if half is None else (shape[0], shape[1] // 2, *shape[2:])


def _checked_types(
    tensors: Sequence[tuple[GGUFFile, TensorRecord]], by_id: dict[int, WeightType]
) -> dict[str, WeightType]:
    if _has_legacy_q2(tensors):
        by_id[TYPES["Q2_0"].id] = TYPES["PQ2_0"]
    for file, record in tensors:
        if record.type_id not in by_id:
            raise _unreadable_type(file, record)
        _check_extent(file, record, by_id[record.type_id])
    return {record.name: by_id[record.type_id] for _, record in tensors}


def _has_legacy_q2(tensors: Sequence[tuple[GGUFFile, TensorRecord]]) -> bool:
    """Detect early ternary files, which hold PQ2_0 blocks under Q2_0's id. Only their sizes show it."""
    doubtful = [(file, record) for file, record in tensors if record.type_id == TYPES["Q2_0"].id]

    def all_fit(weight_type: WeightType) -> bool:
        return all(_fills_span(record, weight_type, file.alignment) for file, record in doubtful)

    return all_fit(TYPES["PQ2_0"]) and not all_fit(TYPES["Q2_0"])


def _fills_span(record: TensorRecord, weight_type: WeightType, alignment: int) -> bool:
    nbytes = weight_type.nbytes(math.prod(record.shape))
    return record.shape[-1] % weight_type.block == 0 and nbytes <= record.span <= padded(nbytes, alignment)


def _check_extent(file: GGUFFile, record: TensorRecord, weight_type: WeightType) -> None:
    nbytes = weight_type.nbytes(math.prod(record.shape))
    is_last = record.start + record.span == file.size  # The last tensor may have any bytes after it.
    if 0 in record.shape or record.shape[-1] % weight_type.block:
        cause = f"damaged: {record.name!r} has shape {record.shape}, which {weight_type.name} cannot hold"
    elif is_last and nbytes > record.span:
        cause = f"truncated: it has {file.size:,} bytes and needs {record.start + nbytes:,}"
    elif not is_last and not _fills_span(record, weight_type, file.alignment):
        cause = (
            f"damaged: {record.name!r} has {record.span:,} bytes where {weight_type.name} takes {nbytes:,}"
        )
    else:
        return
    raise ModelError(f"{file.path} is {cause}; download it again.")


def _unreadable_type(file: GGUFFile, record: TensorRecord) -> ModelError:
    name = type_name(record.type_id)
    what = f"{name}, which is no type of weights" if name else f"the unknown type {record.type_id}"
    return ModelError(f"{file.path} stores {record.name!r} as {what}; choose a file made for llama.cpp.")
