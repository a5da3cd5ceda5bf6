"""Records the projectors that llama.cpp's converter writes for the tiny checkpoints. See their_converter.py.

python -m tests.models.their_projectors LLAMA_CPP_SOURCE [NAME...]
"""

import json
import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.torch import load_file, save_file

from tests.models.their_converter import describe, record_of, save_records
from tests.support.checkpoints import update_json
from tests.support.model_files import tensors_of, write_floats
from tests.support.vision import write_checkpoint

RECORDED = Path(__file__).with_suffix(".json")
NAMES = "smolvlm", "qwen35", "qwen3vl", "qwen25vl", "gemma3", "gemma4", "gemma4-small", "gemma4-unified"


def as_they_write_it(name: str, ours: Path, target: Path) -> Path:
    """Remake their file from ours: the same tensors, which this checks, under their keys."""
    record, tensors = json.loads(RECORDED.read_text())[name], tensors_of(ours)
    described = describe(tensors)
    assert described.keys() == record["tensors"].keys()
    for tensor, theirs in record["tensors"].items():
        rounded = name == "gemma3" and "input_projection" in tensor  # They always write it in F16.
        np.testing.assert_allclose(described[tensor], theirs, 0, 5e-3 if rounded else 2e-4, err_msg=tensor)
    return write_floats(
        target, {k: np.array(x) if isinstance(x, list) else x for k, x in record["keys"].items()}, tensors
    )


def record(source: str, names: list[str]) -> None:
    records, script = json.loads(RECORDED.read_text()), f"{source}/convert_hf_to_gguf.py"
    sys.path[:0] = source, f"{source}/gguf-py"
    for module in [name for name in sys.modules if name.split(".")[0] == "gguf"]:  # Theirs is newer.
        del sys.modules[module]
    for name in names or NAMES:
        with tempfile.TemporaryDirectory() as folder:
            checkpoint, path = write_checkpoint(name, Path(folder)), Path(folder, "theirs.gguf")
            if name == "gemma3":  # Their converter knows only the names of the published checkpoints.
                tensors = load_file(weights := checkpoint / "model.safetensors")
                save_file(
                    {k.replace("tower.", "tower.vision_model."): x.clone() for k, x in tensors.items()},
                    weights,
                )
            if name == "gemma4-unified":  # It also insists on an audio encoder.
                update_json(checkpoint / "config.json", audio_config={"audio_embed_dim": 8})
            sys.argv = [script, str(checkpoint), "--mmproj", "--outtype", "f32", "--outfile", str(path)]
            runpy.run_path(script, run_name="__main__")
            records[name] = record_of(path)
    save_records(records, RECORDED)


if __name__ == "__main__":
    record(sys.argv[1], sys.argv[2:])
