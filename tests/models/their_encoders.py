"""Records what llama.cpp's converter writes for the tiny encoders, as `their_converter.py` does for decoders.

python -m tests.models.their_encoders LLAMA_CPP_SOURCE
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from ringlet.gguf import GGUFFile
from tests.models.their_converter import SCRIPT, describe
from tests.support.checkpoints import update_json
from tests.support.encoders import EMBEDDERS, RERANKERS, VOCABULARY, save_encoder, tokenizer_of
from tests.support.model_files import tensors_of

RECORDED = Path(__file__).with_name("their_encoders.json")
# Their converter takes only the config of Nomic's own code, and only with the published context.
NOMIC = {
    **{"n_positions": 8192, "max_trained_positions": 2048, "activation_function": "swiglu"},
    **dict.fromkeys(("causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm"), False),
    **{"rotary_emb_fraction": 1.0, "rotary_emb_interleaved": False, "rotary_emb_scale_base": None},
}


def record(source: str) -> None:
    lines = []
    for name in *EMBEDDERS, *RERANKERS:
        with tempfile.TemporaryDirectory() as temporary:
            save_encoder(name, folder := Path(temporary, name))
            tokenizer, path = tokenizer_of(name), folder / "theirs.gguf"
            if name == "gemma-embedding":  # Gemma's converter cuts the embedding to the tokenizer's size.
                tokenizer.add_tokens(
                    [f"<{token}>" for token in range(tokenizer.get_vocab_size(), VOCABULARY)]
                )
                tokenizer.save(str(folder / "tokenizer.json"))
            update_json(folder / "config.json", **NOMIC if name == "nomic-bert" else {})
            options = "--outtype", "f32", "--outfile", path, "--sentence-transformers-dense-modules"
            subprocess.run([sys.executable, "-c", SCRIPT, source, folder, *options], check=True)
            metadata = GGUFFile(path).metadata
            wanted = f"{metadata['general.architecture']}.", "general.architecture"
            keys = {key: np.asarray(x).tolist() for key, x in metadata.items() if key.startswith(wanted)}
            entry = json.dumps({"keys": keys, "tensors": describe(tensors_of(path))}, separators=(",", ":"))
            lines.append(f"{json.dumps(name)}: {entry}")
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(sys.argv[1])
