"""Hadamard-rotated weights: the transform, and the `prism.hadamard.*` keys that say where it applies.

A folded matrix is stored as W' = W·diag(s)·H, so W·x = W'·H(s ⊙ x). A file that is run without the transform
gives nonsense and no error, so whatever is not understood here is refused.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ringlet.errors import ModelError
from ringlet.gguf import Metadata
from ringlet.quant.arrays import Array, astype, constant_like, flatten, namespace, unflatten

PREFIX = "prism.hadamard."
TRANSFORM = "normalized-sylvester-walsh-hadamard"
AXIS = "input-last-dimension"
EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"

ARCHITECTURES = ("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next")
FOLDABLE = re.compile(
    r"(output|blk\.[0-9]+\.("
    r"attn_(q|k|v|qkv|gate|output)|ssm_out|ffn_(gate|up|down)(_exps|_shexp)?|ffn_gate_up_exps"
    r"))\.weight"
)


def hadamard(x: Array, block: int) -> Array:
    """Apply the orthonormal Walsh-Hadamard transform, its own inverse, to each run of `block` elements."""
    y = x if x.itemsize >= 4 else astype(x, "float32")
    for level in range(block.bit_length() - 1):
        pairs = unflatten(y, -1, 2, 1 << level)
        a, b = pairs[..., 0, :], pairs[..., 1, :]
        y = flatten(namespace(x).stack([a + b, a - b], -2), 3)
    return astype(y / math.sqrt(block), str(x.dtype).removeprefix("torch."))


@dataclass(frozen=True)
class Rotation:
    """The transform that a rotated matrix needs on its input. Matrices with equal ones share the result."""

    block: int
    signs: bytes | None = field(default=None, repr=False)  # int8 ±1 over the whole width; None: all +1
    regroup: tuple[int, int] | None = None  # (key heads, value heads): tiled heads become grouped first

    def forward(self, x: Array) -> Array:
        """Compute H(s ⊙ P(x)) on the last axis, where P regroups the heads."""
        if self.regroup:
            key_heads, value_heads = self.regroup
            x = flatten(unflatten(x, value_heads // key_heads, key_heads, -1).swapaxes(-3, -2), 3)
        return hadamard(self._signed(x), self.block)

    def inverse(self, z: Array) -> Array:
        """Compute s ⊙ H(z) on the last axis, which takes a rotated embedding back to the ordinary basis."""
        return self._signed(hadamard(z, self.block))

    def _signed(self, x: Array) -> Array:
        return x if self.signs is None else x * constant_like(np.frombuffer(self.signs, np.int8), x)


def read_rotations(metadata: Metadata, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Rotation]:
    """Return the rotation of every tensor that has one, by name. A tied output gets the embedding's."""
    keys = metadata.under(PREFIX)
    if not keys:
        return {}
    architecture = metadata.text("general.architecture")
    _check_kind(keys, architecture)
    block = keys.integer("block_size")
    if block <= 0 or block & (block - 1):
        raise _refusal(f"block_size {block} is not a power of two")
    signs = _signs_by_width(keys, block)
    grouped = keys.flag("gdn_v_grouped", False)

    rotations = {}
    for name in _rotated_names(keys, shapes):
        width = shapes[name][-1]
        if width % block:
            raise _refusal(f"block_size {block} does not divide the width of {name}, {width}")
        if signs is not None and width not in signs:
            raise _refusal(f"sign_widths lacks the width of {name}, {width}")
        rotations[name] = Rotation(block, signs[width] if signs else None)
        if grouped and name.endswith(".ssm_out.weight"):
            heads = _delta_heads(metadata.under(f"{architecture}.ssm."), width)
            rotations[name] = replace(rotations[name], regroup=heads)
    if _is_tied(keys, embedding_rotated=EMBEDDING in rotations, has_output=OUTPUT in shapes):
        rotations[OUTPUT] = rotations[EMBEDDING]
    return rotations


def _check_kind(keys: Metadata, architecture: str) -> None:
    if (version := keys.integer("version")) not in (1, 2):
        raise _refusal(f"version {version} is unknown", "look for a newer Ringlet")
    choices = {"transform": [TRANSFORM], "axis": [AXIS], "sign_mode": ["identity", "explicit"]}
    for key, known in choices.items():
        if keys.text(key) not in known:
            raise _refusal(f"{key} {keys[key]!r} is unknown", "look for a newer Ringlet")
    if architecture not in ARCHITECTURES:
        raise _refusal(f"* is not defined for the architecture {architecture!r}", "use an unrotated file")


def _signs_by_width(keys: Metadata, block: int) -> dict[int, bytes] | None:
    if keys.text("sign_mode") == "identity":
        return None
    widths, values = np.asarray(keys.array("sign_widths")), np.asarray(keys.array("sign_values"))
    if not widths.size or widths.dtype.kind not in "iu":
        raise _refusal("sign_widths lists no widths")
    if any(width <= 0 or width % block for width in widths.tolist()) or len(set(widths)) < len(widths):
        raise _refusal(f"sign_widths must be distinct positive multiples of {block}")
    if values.size != widths.sum():
        raise _refusal(f"sign_values has {values.size} signs where the widths add up to {widths.sum()}")
    if values.dtype.kind != "i" or (np.abs(values) != 1).any():
        raise _refusal("sign_values holds something other than 1 and -1")
    vectors = np.split(values.astype(np.int8), widths.cumsum()[:-1])
    return {len(vector): vector.tobytes() for vector in vectors}


def _rotated_names(keys: Metadata, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    folded = [str(name) for name in keys.array("weight_names")]
    inverse = [str(name) for name in keys.array("inverse_weight_names", ())]
    if not folded:
        raise _refusal("weight_names is empty")
    if inverse not in ([], [EMBEDDING]):
        raise _refusal(f"inverse_weight_names may list only {EMBEDDING}, once")
    for name, count in Counter(folded).items():
        if not FOLDABLE.fullmatch(name):
            raise _refusal(f"weight_names lists {name!r}, which cannot be folded")
        if count > 1:
            raise _refusal(f"weight_names repeats {name}")
    for name in folded + inverse:
        if name not in shapes:
            raise _refusal(f"* lists {name}, which is not in the file")
    return folded + inverse


def _delta_heads(ssm: Metadata, width: int) -> tuple[int, int] | None:
    key_heads, value_heads = ssm.integer("group_count"), ssm.integer("time_step_rank")
    if min(key_heads, value_heads) <= 0 or value_heads % key_heads or width % value_heads:
        raise _refusal(
            f"gdn_v_grouped cannot group {value_heads} value heads, {width} wide in all, "
            f"under {key_heads} key heads"
        )
    return (key_heads, value_heads) if value_heads != key_heads else None


def _is_tied(keys: Metadata, *, embedding_rotated: bool, has_output: bool) -> bool:
    tied = keys.flag("tied_output", False)
    if tied != (keys.integer("version") == 2):
        raise _refusal("tied_output must be set exactly when the version is 2")
    if tied and has_output:
        raise _refusal(f"tied_output is set, yet the file has {OUTPUT}")
    if tied and not embedding_rotated:
        raise _refusal(f"tied_output is set, yet inverse_weight_names lacks {EMBEDDING}")
    if embedding_rotated and not has_output and not tied:
        raise _refusal(f"tied_output is not set, yet the embedding is rotated and there is no {OUTPUT}")
    return tied


def _refusal(cause: str, remedy: str = "download or convert the model again") -> ModelError:
    return ModelError(f"The model's rotation cannot be applied: {PREFIX}{cause}; {remedy}.")
