"""Linear layers whose weights stay packed."""

import os
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from ringlet.errors import InputError
from ringlet.ops.public.checks import check_block, check_shape, check_tensor
from ringlet.ops.public.matmul import matmul
from ringlet.ops.public.packed_tensor import PackedTensor, quantize
from ringlet.quant import TYPES_BY_ID
from ringlet.weights import Rotation, WeightFile

__all__ = ["QuantLinear", "load_linears"]


class QuantLinear(torch.nn.Linear):
    """A linear layer, `scale * x @ weight.T + bias`, whose weight is packed and frozen.

    Gradients reach `x` and the bias. It is a `torch.nn.Linear` so that libraries such as PEFT find it. Moving
    it repacks the weight for the new device; casting it changes only the bias.
    """

    weight: PackedTensor  # type: ignore[assignment]

    def __init__(self, weight: PackedTensor, bias: Tensor | None = None, *, scale: float = 1.0) -> None:
        torch.nn.Module.__init__(self)  # Linear's own __init__ would allocate a float matrix.
        if not isinstance(weight, PackedTensor):
            raise TypeError(f"`weight` must come from ringlet.quantize, not be a {type(weight).__name__}.")
        check_shape("weight", weight.shape, ["rows", "width"])
        self.weight, (self.out_features, self.in_features) = weight, weight.shape
        if bias is not None:
            check_tensor("bias", bias, shape=[self.out_features], device=weight.device)
            bias = torch.nn.Parameter(bias.detach().clone(), bias.requires_grad)
        self.register_parameter("bias", bias)
        self.weight_scale = float(scale)

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, type: str, *, rotate: int | None = None) -> Self:
        """Quantize a layer as `ringlet.quantize` does, and keep its bias."""
        if not isinstance(linear, torch.nn.Linear) or isinstance(linear, QuantLinear):
            raise TypeError(f"`linear` must be a torch.nn.Linear of floats, not {linear.__class__.__name__}.")
        return cls(quantize(linear.weight, type, rotate=rotate), linear.bias)

    def forward(self, input: Tensor) -> Tensor:
        if self.weight_scale == 1:
            y = matmul(input, self.weight)
        else:  # The unscaled product may overflow fp16.
            y = (matmul(input.float(), self.weight) * self.weight_scale).to(input.dtype)
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def reset_parameters(self) -> None:
        """Do nothing, because a packed weight has no initial value to go back to."""

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, type={self.weight.type.name}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move the weight for `to`, `cuda` and `cpu`. An empty tensor reveals the device of `fn`."""
        self.weight = self.weight.to(fn(torch.empty(0, device=self.weight.device)).device)
        torch.nn.Module._apply(self, fn, recurse)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: value for key, value in _entries(self.weight).items()})
        if self.weight_scale != 1:
            destination[prefix + "weight_scale"] = torch.tensor(self.weight_scale, dtype=torch.float64)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], strict: bool,
        missing_keys: list[str], unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        entries = {key: state_dict.pop(prefix + key) for key in ENTRIES if prefix + key in state_dict}
        if missing := [prefix + key for key in ENTRIES[:2] if key not in entries]:
            missing_keys += missing
        if "weight" in entries:
            assigns = local_metadata.get("assign_to_params_buffers", False)
            try:
                self.weight = _from_entries(entries, self.weight, assigns)
                self.weight_scale = float(entries.get("weight_scale", 1))
            except InputError as error:
                error_msgs.append(f"{prefix}weight: {error}")
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


ENTRIES = ("weight", "weight_type", "weight_scale", "rotation", "rotation_signs")


def _entries(weight: PackedTensor) -> dict[str, Tensor]:
    """Return the GGUF blocks, their type and their rotation, all as tensors so safetensors can hold them."""
    entries = {"weight": weight.blocks, "weight_type": torch.tensor(weight.type.id)}
    if rotation := weight.rotation:
        entries["rotation"] = torch.tensor([rotation.block, *(rotation.regroup or ())])
    if weight.signs is not None:
        entries["rotation_signs"] = weight.signs
    return entries


def _from_entries(entries: Mapping[str, Tensor], old: PackedTensor, assigns: bool) -> PackedTensor:
    """Rebuild a weight from state-dict entries. It keeps the shape of `old`, but not its type or rotation."""
    type_id, (rows, width) = int(entries.get("weight_type", old.type.id)), old.shape
    kind = TYPES_BY_ID.get(type_id)
    if kind is None or width % kind.block:
        raise InputError(f"`weight_type` {type_id} is not a GGUF type that Ringlet can hold in this layer.")
    blocks, rotation = entries["weight"], None
    check_tensor("weight", blocks, dtypes=[torch.uint8], shape=[rows, kind.nbytes(width)])
    if "rotation" in entries:
        block, *heads = entries["rotation"].tolist()
        check_block("rotation", block, width)
        if (signs := entries.get("rotation_signs")) is not None:
            check_tensor("rotation_signs", signs, dtypes=[torch.int8], shape=[width])
        raw = None if signs is None else signs.cpu().numpy().tobytes()
        rotation = Rotation(block, raw, (heads[0], heads[1]) if heads else None)
    if assigns:
        return PackedTensor.from_blocks(kind, blocks.contiguous(), rotation, blocks.device)
    copied = blocks.clone(memory_format=torch.contiguous_format)
    return PackedTensor.from_blocks(kind, copied, rotation, old.device)


def load_linears(path: str | os.PathLike[str]) -> dict[str, QuantLinear]:
    """Load a GGUF file's matrices by tensor name, on the CPU, each with any rotation, scale and bias."""
    file, layers = WeightFile(path), {}
    for name, shape in file.shapes.items():
        if len(shape) != 2 or name.endswith((".scale", ".bias")):
            continue
        packed, bias_name = file.packed(name), name.removesuffix(".weight") + ".bias"
        # The file's map is read-only, and `state_dict` hands these blocks out.
        blocks = torch.from_numpy(packed.blocks.copy())
        weight = PackedTensor.from_blocks(packed.type, blocks, file.rotation(name), blocks.device)
        has_bias = file.shapes.get(bias_name) == shape[:1]
        bias = torch.from_numpy(file.packed(bias_name).dequantize()[0].copy()) if has_bias else None
        layers[name] = QuantLinear(weight, bias, scale=file.scale(name))
    return layers
