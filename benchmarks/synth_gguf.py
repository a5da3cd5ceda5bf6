"""Write a GGUF model with random weights at a published model's true shapes.

A dense model's speed does not depend on its weights' values, so these files time the
same as the real ones, in any engine. A random router may spread a batch over its experts
otherwise than a trained one. The files say nothing about text quality.

    python benchmarks/synth_gguf.py qwen35-27b Q2_0 model.gguf --rotate 1024
"""

import argparse
import os
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ringlet import quant
from ringlet.check.harness.inputs import random_packed
from ringlet.convert import FILE_TYPES
from ringlet.convert.checkpoint import flattened
from ringlet.convert.config import text_config
from ringlet.convert.mixes import choose_types
from ringlet.convert.pipeline import RECIPES
from ringlet.gguf import Metadata, PendingTensor, write_gguf
from ringlet.weights.rotation import FOLDABLE

CONFIGS = tomllib.loads(Path(__file__).with_name("published.toml").read_text(encoding="utf-8"))
POOL_BLOCKS = 1_000_003  # large tensors repeat a pool of random blocks; prime, so rows differ
POOL_ROWS = 1021  # likewise, for the types that `TYPES` leaves to Ringlet's own generator


@dataclass(frozen=True)
class BlockType:
    size: int
    scales: dict[int, float]  # byte offset of an fp16 field -> its value at unit variance
    ternary_codes: slice | None = None


TYPES = {
    "Q4_0": BlockType(18, {0: 1 / 4.6}),
    "Q8_0": BlockType(34, {0: 1 / 74}),
    "Q4_K": BlockType(144, {0: 1 / 258, 2: 7.5 / 258}),
    "Q6_K": BlockType(210, {208: 1 / 1366}),
    "Q2_0": BlockType(18, {0: 1.22}, slice(2, 18)),
    "PQ2_0": BlockType(34, {0: 1.22}, slice(2, 34)),
}
PLAIN = "F32", "F16", "BF16"


@dataclass(frozen=True)
class Shape:
    arch: str
    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    delta_k_heads: int = 0
    delta_v_heads: int = 0
    delta_dim: int = 128
    tied: bool = False
    experts: int = 0  # each as wide as `ffn`, as is one more that every token takes
    used: int = 0  # of the experts, by a token
    mtp: bool = False  # one more block, which drafts


SHAPES = {
    "qwen35-27b": Shape("qwen35", 64, 5120, 17408, 24, 4, 256, 248320, 16, 48),
    "qwen35-9b": Shape("qwen35", 32, 4096, 12288, 16, 4, 256, 248320, 16, 32),
    "qwen35-35b-a3b": Shape("qwen35moe", 40, 2048, 512, 16, 2, 256, 248320, 16, 32, experts=256, used=8),
    "qwen35moe-tiny": Shape("qwen35moe", 4, 256, 256, 2, 1, 256, 512, 2, 6, experts=8, used=2),
    "qwen35-tiny": Shape("qwen35", 4, 256, 512, 2, 1, 256, 512, 2, 6),
    "llama-8b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256),
    "smollm2-1.7b": Shape("llama", 24, 2048, 8192, 32, 32, 64, 49152, tied=True),
    "smollm2-135m": Shape("llama", 30, 576, 1536, 9, 3, 64, 49152, tied=True),
    "llama-tiny": Shape("llama", 2, 256, 512, 4, 2, 64, 512),
}

Tensor = tuple[str, tuple[int, ...], str]  # name, shape (rows first), type


def tensors(s: Shape, mix: str) -> Iterator[Tensor]:
    """Q4_K_M keeps the head, and half of the V and down projections, in Q6_K."""
    base = "Q4_K" if mix == "Q4_K_M" else mix
    wide = "Q6_K" if mix == "Q4_K_M" else mix
    hybrid = s.delta_v_heads > 0
    yield "token_embd.weight", (s.vocab, s.width), wide if s.tied else base
    yield "output_norm.weight", (s.width,), "F32"
    if not s.tied:
        yield "output.weight", (s.vocab, s.width), wide
    for i in range(s.layers + s.mtp):
        b, some = f"blk.{i}.", wide if i % 2 else base
        yield b + "attn_norm.weight", (s.width,), "F32"
        if i == s.layers:
            yield b + "nextn.eh_proj.weight", (s.width, 2 * s.width), base
            for name in "enorm", "hnorm", "shared_head_norm":
                yield b + f"nextn.{name}.weight", (s.width,), "F32"
        if hybrid and (i + 1) % 4 and i < s.layers:
            values = s.delta_v_heads * s.delta_dim
            mixed = 2 * s.delta_k_heads * s.delta_dim + values
            yield b + "attn_qkv.weight", (mixed, s.width), base
            yield b + "attn_gate.weight", (values, s.width), base
            yield b + "ssm_conv1d.weight", (mixed, 4), "F32"
            yield b + "ssm_dt.bias", (s.delta_v_heads,), "F32"
            yield b + "ssm_a", (s.delta_v_heads,), "F32"
            yield b + "ssm_alpha.weight", (s.delta_v_heads, s.width), "BF16"
            yield b + "ssm_beta.weight", (s.delta_v_heads, s.width), "BF16"
            yield b + "ssm_norm.weight", (s.delta_dim,), "F32"
            yield b + "ssm_out.weight", (s.width, values), base
        else:
            q, kv = s.heads * s.head_dim, s.kv_heads * s.head_dim
            yield b + "attn_q.weight", (2 * q if hybrid else q, s.width), base
            yield b + "attn_k.weight", (kv, s.width), base
            yield b + "attn_v.weight", (kv, s.width), some
            yield b + "attn_output.weight", (s.width, q), base
            if hybrid:
                yield b + "attn_q_norm.weight", (s.head_dim,), "F32"
                yield b + "attn_k_norm.weight", (s.head_dim,), "F32"
        yield b + ("post_attention_norm" if hybrid else "ffn_norm") + ".weight", (s.width,), "F32"
        if s.experts:
            yield b + "ffn_gate_inp.weight", (s.experts, s.width), "F32"
            yield b + "ffn_gate_inp_shexp.weight", (s.width,), "F32"
        for end, count in [("_exps", (s.experts,)), ("_shexp", ())] if s.experts else [("", ())]:
            yield b + f"ffn_gate{end}.weight", (*count, s.ffn, s.width), base
            yield b + f"ffn_up{end}.weight", (*count, s.ffn, s.width), base
            yield b + f"ffn_down{end}.weight", (*count, s.width, s.ffn), some


def byte_vocabulary(size: int) -> dict[str, object]:
    """256 byte tokens, the ChatML markers, and filler up to the model's vocabulary size."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [b for b in range(256) if b not in visible]
    tokens = [chr(b) if b in visible else chr(256 + hidden.index(b)) for b in range(256)]
    tokens += ["<|im_start|>", "<|im_end|>", "th"]
    tokens += [f"w{i}" for i in range(len(tokens), size)]
    if size > 1 << 16:  # A published size leaves room for the markers of Qwen's pictures.
        tokens[-3:] = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": np.array([3 if "<|" in t else 1 for t in tokens], "<i4"),
        "tokenizer.ggml.merges": ["t h"],
        "tokenizer.ggml.eos_token_id": 257,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": (
            "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
            "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
        ),
    }


def hyperparameters(s: Shape) -> dict[str, object]:
    own: dict[str, object] = {
        "block_count": s.layers + s.mtp,
        "context_length": 262144,
        "embedding_length": s.width,
        "feed_forward_length": s.ffn,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": s.head_dim,
        "attention.value_length": s.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        "rope.dimension_count": s.head_dim,
    }
    if s.mtp:
        own["nextn_predict_layers"] = 1
    if s.experts:
        own["expert_feed_forward_length"] = own["expert_shared_feed_forward_length"] = s.ffn
        own |= {"expert_count": s.experts, "expert_used_count": s.used}
        del own["feed_forward_length"]
    if s.delta_v_heads:
        own |= {
            "rope.dimension_count": s.head_dim // 4,
            "rope.dimension_sections": np.array([11, 11, 10, 0], "<i4"),
            "full_attention_interval": 4,
            "ssm.conv_kernel": 4,
            "ssm.state_size": s.delta_dim,
            "ssm.group_count": s.delta_k_heads,
            "ssm.time_step_rank": s.delta_v_heads,
            "ssm.inner_size": s.delta_v_heads * s.delta_dim,
        }
    return {"general.architecture": s.arch} | {f"{s.arch}.{k}": v for k, v in own.items()}


def rotation(s: Shape, table: list[Tensor], block: int, rng: np.random.Generator) -> dict:
    folded = [t for t in table if FOLDABLE.fullmatch(t[0])]
    widths = sorted({shape[-1] for _, shape, _ in folded})
    own = {
        "version": 1,
        "block_size": block,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "weight_names": [name for name, _, _ in folded],
        "inverse_weight_names": ["token_embd.weight"],
        "sign_widths": np.array(widths, "<i4"),
        "sign_values": rng.choice([-1, 1], sum(widths)).astype("<i4"),
        "gdn_v_grouped": s.delta_v_heads > 0,
    }
    return {f"prism.hadamard.{k}": v for k, v in own.items()}


def byte_size(shape: tuple[int, ...], kind: str) -> int:
    return quant.TYPES[kind].nbytes(int(np.prod(shape)))


def random_blocks(t: BlockType, count: int, std: float, rng: np.random.Generator) -> np.ndarray:
    blocks = rng.integers(0, 256, (count, t.size), np.uint8)
    if t.ternary_codes:
        valid = [b for b in range(256) if all((b >> i) & 3 != 3 for i in (0, 2, 4, 6))]
        codes = blocks[:, t.ternary_codes]
        codes[:] = np.array(valid, np.uint8)[rng.integers(0, len(valid), codes.shape, np.uint8)]
    jitter = rng.uniform(0.75, 1.25, (count, 1)) * std
    for offset, value in t.scales.items():
        blocks[:, offset : offset + 2] = (jitter * value).astype("<f2").view(np.uint8)
    return blocks.ravel()


def random_plain(tensor: Tensor, rng: np.random.Generator) -> np.ndarray:
    name, shape, kind = tensor
    if "norm" in name or name.endswith(("scale", "scale.weight")):
        values = rng.uniform(0.7, 1.3, shape)
    elif name.endswith("ssm_a"):
        values = -np.exp(rng.uniform(-5, 1, shape))
    else:
        values = rng.standard_normal(shape, np.float32) * shape[-1] ** -0.5
    if kind == "BF16":
        return (values.astype("<f4").view("<u4") >> 16).astype("<u2")
    return values.astype("<f4" if kind == "F32" else "<f2")


Pools = dict[tuple[str, int], np.ndarray]  # (type, row width) -> random blocks


def random_chunks(tensor: Tensor, pools: Pools, rng: np.random.Generator) -> Iterator[np.ndarray]:
    _, dims, kind = tensor
    if kind in PLAIN:
        yield random_plain(tensor, rng)
        return
    if kind not in TYPES:
        rows = int(np.prod(dims[:-1]))
        pool = random_packed(kind, min(rows, POOL_ROWS), dims[-1]).blocks.numpy()
        pool = np.roll(pool, rng.integers(len(pool)), 0)
        yield from (pool[: rows - first].ravel() for first in range(0, rows, len(pool)))
        return
    t, size, std = TYPES[kind], byte_size(dims, kind), dims[-1] ** -0.5
    if size <= 1 << 20:
        yield random_blocks(t, size // t.size, std, rng)
        return
    if (kind, dims[-1]) not in pools:
        pools[kind, dims[-1]] = random_blocks(t, POOL_BLOCKS, std, rng)
    start = int(rng.integers(POOL_BLOCKS)) * t.size
    while size:
        chunk = pools[kind, dims[-1]][start : start + size]
        yield chunk
        size, start = size - len(chunk), 0


def write(path: str | os.PathLike[str], shape: Shape, mix: str, rotate: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    table = list(tensors(shape, mix))
    metadata = hyperparameters(shape) | byte_vocabulary(shape.vocab)
    if rotate:
        metadata |= rotation(shape, table, rotate, rng)
    write_gguf(path, metadata, random_tensors(table, rng))


def write_config(
    path: str | os.PathLike[str], config: dict[str, Any], mix: str, seed: int, mtp: bool
) -> None:
    """Write the tensors and keys that the converter would, given a `config.json`."""
    config = text_config(config)
    recipe = RECIPES[config["model_type"]](Metadata(dict(flattened(config))))
    keys, sources = dict(recipe.hyperparameters), dict(recipe.sources)
    if mtp and not recipe.mtp_block:
        raise SystemExit(f"{recipe.architecture} has no MTP block; leave out --mtp.")
    if mtp:
        keys |= {"block_count": keys["block_count"] + 1, "nextn_predict_layers": 1} | recipe.mtp_keys
        sources |= recipe.mtp_block
    if config.get("tie_word_embeddings"):
        del sources["output.weight"]
    if recipe.stored_keys:  # The n-gram heads share their table evenly.
        heads = (keys["ple.ngram_size"] - 1) * keys["ple.heads_per_ngram"]
        rows = np.full(heads, sources["per_layer_token_embd.weight"].shape[0] // heads, np.uint64)
        keys |= {"ple.head_vocab_sizes": rows, "ple.head_offsets": rows.cumsum() - rows}
        keys["ple.layer_multipliers"] = np.uint64(3) ** np.arange(20, 20 + keys["ple.ngram_size"], dtype="u8")
    types = choose_types(sources, recipe, mix)
    table = [(name, source.shape, types[name].name) for name, source in sources.items()]
    fixed = [
        PendingTensor(name, x.shape, 0, 4 * x.numel(), [x.float().numpy()])
        for name, x in recipe.computed.items()
    ]
    metadata = {"general.architecture": recipe.architecture} | {
        f"{recipe.architecture}.{k}": v for k, v in keys.items()
    }
    pending = fixed + random_tensors(table, np.random.default_rng(seed))
    write_gguf(path, metadata | byte_vocabulary(keys["vocab_size"]), pending)


def random_tensors(table: list[Tensor], rng: np.random.Generator) -> list[PendingTensor]:
    pools: Pools = {}
    pending = []
    for name, dims, kind in table:
        chunks = random_chunks((name, dims, kind), pools, rng)
        pending.append(PendingTensor(name, dims, quant.TYPES[kind].id, byte_size(dims, kind), chunks))
    return pending


def first_layers(config: dict[str, Any], count: int) -> dict[str, Any]:
    cut = {key: config[key][:count] for key in ("hybrid_override_pattern", "layer_types") if key in config}
    return config | cut | {"num_hidden_layers": count}


def main(arguments: Sequence[str] | None = None) -> None:
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cli.add_argument("shape", choices=[*SHAPES, *CONFIGS])
    cli.add_argument("type", choices=[*quant.TYPES, "Q4_K_M"])
    cli.add_argument("path")
    cli.add_argument("--rotate", type=int, default=0, metavar="BLOCK", help="Hadamard block size")
    cli.add_argument("--mtp", action="store_true", help="add the block that drafts")
    cli.add_argument("--seed", type=int, default=0)
    cli.add_argument("--layers", type=int, default=0, metavar="N", help="keep only the first N layers")
    args = cli.parse_args(arguments)
    if shape := SHAPES.get(args.shape):
        shape = replace(shape, mtp=args.mtp, layers=args.layers or shape.layers)
        write(args.path, shape, args.type, args.rotate, args.seed)
    elif args.rotate or args.type not in FILE_TYPES:
        cli.error(f"{args.shape} takes no --rotate, and one of {', '.join(FILE_TYPES)}")
    else:
        config = first_layers(CONFIGS[args.shape], args.layers) if args.layers else CONFIGS[args.shape]
        write_config(args.path, config, args.type, args.seed, args.mtp)


if __name__ == "__main__":
    main()
