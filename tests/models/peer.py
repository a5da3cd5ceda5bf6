"""Records llama.cpp's logits for the model tests. Only recording needs `llama-cpp-python==0.3.38`.

python -m tests.models.peer record [NAME...]       records these files again, or those that are missing
python -m tests.models.peer kl MODEL.gguf [ID...]  llama.cpp's mean KL divergence from our fp32 reference

With LLAMA_PREFIX set to a folder that holds llama.cpp's include/ and lib/, that build serves instead.
For a build that reads neither Q2_0 nor rotated weights, `record --dequantized` gives it an F32 copy.

conda-forge's build 9222 recorded the dense files, the adapter and the two qwen35 files in Q4_K_M. It also
recorded qwen35-tiny-Q2_0-rotated, dequantized. llama-cpp-python 0.3.38 recorded the other packed files.
"""

import argparse
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch

from ringlet.gguf import GGUFFile
from ringlet.nn import load_linears
from tests.support.adapters import Lora
from tests.support.engines import backend_for, logits_of, new_engine
from tests.support.model_files import (
    DENSE_FILES,
    FLOAT_FILES,
    MIXTURE_FILES,
    PACKED_FILES,
    PACKED_MIXTURE,
    PROMPT,
    RAW_TERNARY,
    Converted,
    mean_kl,
    tensors_of,
    write_floats,
)

RECORDED = Path(__file__).with_name("peer_logits.npz")
POSITIONS = [0, 1, 4, 33, 64, 79]  # Only these rows of the logits of PROMPT are kept.
ADAPTED = {"llama-F32-lora": (Converted("llama"), Lora(table=True))}


def our_logits(path: Path, ids: list[int]) -> torch.Tensor:

    from ringlet.weights import WeightFile

    return logits_of(new_engine(WeightFile(path), backend_for("cpu"), context=max(256, len(ids))), ids)


def peer_logits(path: Path, ids: list[int], lora: Path | None = None) -> torch.Tensor:
    if prefix := os.environ.get("LLAMA_PREFIX"):
        command = [Path(_built_against(prefix).name, "peer"), path, lora or "", *map(str, ids)]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        return torch.frombuffer(bytearray(output), dtype=torch.float32).view(len(ids), -1)

    from llama_cpp import Llama

    model = Llama(
        str(path), n_ctx=max(256, len(ids)), lora_path=lora and str(lora), logits_all=True, verbose=False
    )
    model.eval(ids)
    return torch.tensor(model.scores[: len(ids)])


@cache
def _built_against(prefix: str) -> tempfile.TemporaryDirectory:
    folder, source = tempfile.TemporaryDirectory(), Path(__file__).with_suffix(".c")
    linking = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lllama", "-lggml"]
    subprocess.run(["cc", source, "-o", Path(folder.name, "peer"), *linking], check=True)
    return folder


def recorded_logits(case: object) -> torch.Tensor:
    with np.load(RECORDED) as recorded:
        return torch.from_numpy(recorded[str(case)]).float()


def dequantized(path: Path) -> Path:
    """Write a copy in F32, with any rotation undone."""
    matrices = {name: layer.weight.dequantize() for name, layer in load_linears(path).items()}
    metadata = {key: value for key, value in GGUFFile(path).metadata.items() if not key.startswith("prism.")}
    return write_floats(path.with_suffix(".F32.gguf"), metadata, tensors_of(path) | matrices)


def record(names: list[str], dequantize: bool) -> None:
    files = FLOAT_FILES + PACKED_FILES + DENSE_FILES + MIXTURE_FILES + [PACKED_MIXTURE, RAW_TERNARY]
    cases = {str(case): (case, None) for case in files} | ADAPTED
    with np.load(RECORDED) as recorded:
        logits = dict(recorded)
    with tempfile.TemporaryDirectory() as folder:
        for name in names or [name for name in cases if name not in logits]:
            case, lora = cases[name]
            path = case.write(Path(folder))
            path = dequantized(path) if dequantize else path
            logits[name] = peer_logits(path, PROMPT, lora and lora.write(path))[POSITIONS].half().numpy()
    np.savez_compressed(RECORDED, **logits)


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = cli.add_subparsers(dest="command", required=True)
    recording = commands.add_parser("record")
    recording.add_argument("names", nargs="*")
    recording.add_argument("--dequantized", action="store_true")
    kl = commands.add_parser("kl")
    kl.add_argument("model", type=Path)
    kl.add_argument("ids", type=int, nargs="*", default=PROMPT)
    args = cli.parse_args()
    if args.command == "record":
        record(args.names, args.dequantized)
    else:
        print(f"{mean_kl(our_logits(args.model, args.ids), peer_logits(args.model, args.ids)):.6f}")
