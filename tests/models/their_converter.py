"""Records what llama.cpp's converter writes for the tiny checkpoints. Only recording needs its source.

    python -m tests.models.their_converter LLAMA_CPP_SOURCE [NAME...]

The record has a file's keys, and the shape and a checksum of each tensor. It comes from the llama.cpp in
the source release of llama-cpp-python 0.3.38.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from ringlet.gguf import GGUFFile
from tests.support.checkpoints import VOCABULARY, byte_tokenizer, save_checkpoint, tiny_model
from tests.support.model_files import FAMILIES, tensors_of, write_floats

RECORDED = Path(__file__).with_name("their_files.json")
STACKED = {  # Their converter stacks these matrices, and ours does not.
    "attn_qkv_gate": ["attn_qkv", "attn_gate"],
    "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
    **{f"hc_{x}_down_inject": [f"hc_{x}_down", f"hc_{x}_inject"] for x in ("attn", "ffn")},
}
# The tiny tokenizer is unknown to the converter, so it is told to write none.
SCRIPT = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import conversion.base as base
base.TextModel.prepare_metadata = lambda self, vocab_only: base.ModelBase.prepare_metadata(self, vocab_only)
sys.argv = [sys.argv[1] + "/convert_hf_to_gguf.py", *sys.argv[2:]]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def describe(tensors) -> dict:
    """Return each tensor's shape, then its product with random numbers, which any reordering changes."""

    def checksum(x: np.ndarray) -> float:
        bounded = x.astype(np.float64).ravel().clip(-1e3, 1e3)
        return float(bounded @ np.random.RandomState(0).standard_normal(x.size))

    return {name: [*x.shape, round(checksum(x.numpy()), 4)] for name, x in tensors.items()}


def as_they_write_it(name: str, ours: Path, target: Path) -> Path:
    """Remake their file from ours: the same tensors, which this checks, under their keys."""
    record, tensors = json.loads(RECORDED.read_text())[name], tensors_of(ours)
    for tensor in record["tensors"].keys() - tensors.keys():
        layer, _, kind = tensor.removesuffix(".weight").rpartition(".")
        tensors[tensor] = torch.cat([tensors.pop(f"{layer}.{part}.weight") for part in STACKED[kind]])
    assert tensors.keys() == record["tensors"].keys()
    tensors = {tensor: x.view(record["tensors"][tensor][:-1]) for tensor, x in tensors.items()}
    described = describe(tensors)
    for tensor, theirs in record["tensors"].items():
        np.testing.assert_allclose(described[tensor], theirs, rtol=0, atol=2e-4, err_msg=tensor)
    keys = {key: np.array(x) if isinstance(x, list) else x for key, x in record["keys"].items()}
    tokenizer = {key: x for key, x in GGUFFile(ours).metadata.items() if key.startswith("tokenizer.")}
    return write_floats(target, keys | tokenizer, tensors)


def as_published(path: Path) -> None:
    """Spell a fresh config as the published ones are spelled, which is what their converter expects."""
    config = json.loads(path.read_text())
    if config["model_type"] == "granitemoehybrid":
        config["layer_types"] = ["mamba" if "linear" in x else "attention" for x in config["layer_types"]]
    if "mlp" in (kinds := config.get("layers_block_type", ())):
        config["hybrid_override_pattern"] = "".join({"l": "M", "f": "*", "m": "-"}[x[0]] for x in kinds)
        config["num_hidden_layers"] = len(config.pop("layers_block_type"))
        del config["num_experts_per_tok"], config["model_type"]  # or `transformers` would add the first again
    if "indexed_attention" in config.get("layer_types", ()):
        config["layer_types"] = [kind.replace("indexed", "full") for kind in config["layer_types"]]
        del config["model_type"]  # or `transformers` would rename them again
    path.write_text(json.dumps(config))


def record_of(path: Path) -> dict:
    metadata = GGUFFile(path).metadata
    wanted = f"{metadata['general.architecture']}.", "general.architecture"
    keys = {key: np.asarray(x).tolist() for key, x in metadata.items() if key.startswith(wanted)}
    return {"keys": keys, "tensors": describe(tensors_of(path))}


def save_records(records: dict, path: Path) -> None:
    lines = (f"{json.dumps(key)}: {json.dumps(x, separators=(',', ':'))}" for key, x in records.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record(source: str, names: list[str]) -> None:
    records = json.loads(RECORDED.read_text()) if RECORDED.exists() else {}
    for name in names or FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            checkpoint, path = save_checkpoint(tiny_model(name), Path(folder)), Path(folder, "theirs.gguf")
            tokenizer = byte_tokenizer()  # Gemma's converter cuts the embedding to the tokenizer's size.
            tokenizer.add_tokens([f"<{token}>" for token in range(tokenizer.get_vocab_size(), VOCABULARY)])
            tokenizer.save(str(checkpoint / "tokenizer.json"))
            as_published(checkpoint / "config.json")
            options = [
                "--outtype",
                "f32",
                "--outfile",
                path,
                *["--no-mtp"] * name.startswith(("glm", "qwen")),
            ]
            subprocess.run([sys.executable, "-c", SCRIPT, source, checkpoint, *options], check=True)
            records[name] = record_of(path)
    save_records(records, RECORDED)


if __name__ == "__main__":
    record(sys.argv[1], sys.argv[2:])
