"""Chooses a model's Hadamard rotation, and describes it in the `prism.hadamard.*` keys."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ringlet.errors import InputError
from ringlet.weights.rotation import AXIS, EMBEDDING, FOLDABLE, OUTPUT, PREFIX, TRANSFORM


def rotation_keys(shapes: Mapping[str, tuple[int, ...]], block: int) -> dict[str, Any]:
    """Return the keys that fold a rotation of `block` columns into the embedding and eligible matrices."""
    folded = [name for name in shapes if FOLDABLE.fullmatch(name)]
    widths = sorted({shapes[name][-1] for name in [EMBEDDING, *folded]})
    _check_block(block, widths)
    tied = OUTPUT not in shapes
    # numpy never changes RandomState's stream, so a checkpoint always gets the same signs.
    signs = np.random.RandomState(0).choice([-1, 1], sum(widths))
    own = {
        "version": 2 if tied else 1,
        "block_size": block,
        "transform": TRANSFORM,
        "axis": AXIS,
        "sign_mode": "explicit",
        "sign_widths": np.array(widths, np.int32),
        "sign_values": signs.astype(np.int32),
        "weight_names": folded,
        "inverse_weight_names": [EMBEDDING],
        "gdn_v_grouped": any(name.endswith(".ssm_out.weight") for name in folded),
        "tied_output": tied,
    }
    return {PREFIX + key: value for key, value in own.items()}


def _check_block(block: int, widths: list[int]) -> None:
    common = math.gcd(*widths)
    fitting = [1 << power for power in range(1, common.bit_length()) if common % (1 << power) == 0]
    if block not in fitting:
        remedy = f"choose one of {', '.join(map(str, fitting))}" if fitting else "convert it unrotated"
        raise InputError(
            f"Cannot rotate in blocks of {block}: a block must be a power of two that divides "
            f"this model's widths ({', '.join(map(str, widths))}); {remedy}."
        )
