"""Presents Ollama's `gptoss` files under the names and keys of llama.cpp's `gpt-oss`."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ringlet.gguf import Metadata
from ringlet.quant import TYPES, Packed
from ringlet.quant.layout import Bytes, Plane

# The first files gave MXFP4 a retired id, and kept the checkpoint's order of codes: neighbours share a byte.
EARLY_MXFP4_ID = 4
EARLY_MXFP4 = replace(TYPES["MXFP4"], layout={"scales": Plane(Bytes(0, 1)), "codes": Plane(Bytes(1, 17, 4))})

_RENAMED = {
    r"\.attn_out\.": ".attn_output.",
    r"\.attn_sinks$": ".attn_sinks.weight",
    r"\.ffn_norm\.": ".post_attention_norm.",
}


def usual_metadata(metadata: Metadata) -> Metadata:
    values = {re.sub(r"^gptoss\.", "gpt-oss.", key): value for key, value in metadata.items()}
    return Metadata({"gpt-oss.rope.scaling.type": "yarn", **values})


def usual_names(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[str, int | None]]:
    """Map each usual name to the stored one, with 0 or 1 for a half of interleaved gate and up rows."""
    names: dict[str, tuple[str, int | None]] = {}
    for stored, shape in shapes.items():
        name = stored
        for pattern, usual in _RENAMED.items():
            name = re.sub(pattern, usual, name)
        if ".ffn_gate_up_exps." in name and len(shape) > 1 and shape[1] % 2 == 0:
            names |= {name.replace("gate_up", part): (stored, i) for i, part in enumerate(("gate", "up"))}
        else:
            names[name] = stored, None
    return names


def half_of(both: Packed, half: int, rank: int) -> Packed:
    """Select every other row of a stack of matrices, or every other element of their biases."""
    if rank > 2:
        return both[half::2]
    return Packed(TYPES["F32"], np.ascontiguousarray(both.dequantize()[:, half::2]).view(np.uint8))
