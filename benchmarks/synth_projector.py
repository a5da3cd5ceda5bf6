"""Write a projector with random weights at the shapes of Qwen3.5's encoder, beside a file of synth_gguf.py.

python -m benchmarks.synth_projector model.gguf

For a Qwen3-VL it also has DeepStack's mergers.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.synth_gguf import Tensor, random_tensors
from ringlet.convert import projector_path
from ringlet.gguf import GGUFFile, write_gguf

WIDTH, FFN, HEADS, PATCH, POSITIONS = 1152, 4304, 16, 16, 48


def tensors(layers: int, text_width: int, deepstack: int) -> Iterator[Tensor]:
    def with_bias(name: str, *shape: int) -> Iterator[Tensor]:
        yield f"{name}.weight", shape, "F16" if len(shape) > 1 else "F32"
        yield f"{name}.bias", shape[:1], "F32"

    yield from with_bias("v.patch_embd", WIDTH, 3, PATCH, PATCH)
    yield "v.patch_embd.weight.1", (WIDTH, 3, PATCH, PATCH), "F16"
    yield "v.position_embd.weight", (POSITIONS**2, WIDTH), "F32"
    shapes = {"ln1": [WIDTH], "attn_qkv": [3 * WIDTH, WIDTH], "attn_out": [WIDTH, WIDTH]}
    shapes |= {"ln2": [WIDTH], "ffn_up": [FFN, WIDTH], "ffn_down": [WIDTH, FFN]}
    for index in range(layers):
        for name, shape in shapes.items():
            yield from with_bias(f"v.blk.{index}.{name}", *shape)
    for index in [8 * (number + 1) % layers for number in range(deepstack)]:
        yield from with_bias(f"v.deepstack.{index}.norm", 4 * WIDTH)
        yield from with_bias(f"v.deepstack.{index}.fc1", 4 * WIDTH, 4 * WIDTH)
        yield from with_bias(f"v.deepstack.{index}.fc2", text_width, 4 * WIDTH)
    yield from with_bias("v.post_ln", WIDTH)
    yield from with_bias("mm.0", 4 * WIDTH, 4 * WIDTH)
    yield from with_bias("mm.2", text_width, 4 * WIDTH)


def write(model: Path, layers: int = 27) -> None:
    metadata = GGUFFile(model).metadata
    text = metadata.under(f"{metadata['general.architecture']}.")
    text_width, deepstack = text.integer("embedding_length"), text.integer("n_deepstack_layers", 0)
    vision = {
        **{"block_count": layers, "embedding_length": WIDTH, "feed_forward_length": FFN},
        **{"attention.head_count": HEADS, "attention.layer_norm_epsilon": 1e-6, "projection_dim": text_width},
        **{"patch_size": PATCH, "image_size": POSITIONS * PATCH, "spatial_merge_size": 2},
        **dict.fromkeys(["image_mean", "image_std"], np.full(3, 0.5, np.float32)),
    }
    keys = {"has_vision_encoder": True, "projector_type": "qwen3vl_merger", "use_gelu": True}
    keys |= {f"vision.{key}": value for key, value in vision.items()}
    header = {"general.architecture": "clip"} | {f"clip.{key}": value for key, value in keys.items()}
    pending = random_tensors([*tensors(layers, text_width, deepstack)], np.random.default_rng(0))
    write_gguf(projector_path(model), header, pending)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
