"""llama.cpp's side of the model tests. It needs `pip install llama-cpp-python==0.3.38`, which they do not.

python -m tests.models.peer record                 rewrites peer_logits.npz
python -m tests.models.peer kl MODEL.gguf [ID...]  llama.cpp's mean KL divergence from our fp32 reference
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

from tests.support.model_files import FLOAT_FILES, PACKED_FILES, PROMPT, mean_kl

RECORDED = Path(__file__).with_name("peer_logits.npz")
POSITIONS = [0, 1, 4, 33, 64, 79]  # of PROMPT, whose logits are kept


def our_logits(path: Path, ids: list[int]) -> torch.Tensor:
    from ringlet.device import pick_device
    from ringlet.engine import Engine
    from ringlet.weights import WeightFile

    return Engine(WeightFile(path), pick_device("cpu"), context=max(256, len(ids))).logits(ids)


def peer_logits(path: Path, ids: list[int]) -> torch.Tensor:
    from llama_cpp import Llama

    model = Llama(str(path), n_ctx=max(256, len(ids)), logits_all=True, verbose=False)
    model.eval(ids)
    return torch.tensor(model.scores[: len(ids)])


def recorded_logits(case: object) -> torch.Tensor:
    with np.load(RECORDED) as recorded:
        return torch.from_numpy(recorded[str(case)]).float()


def record() -> None:
    with tempfile.TemporaryDirectory() as folder:
        logits = {
            str(case): peer_logits(case.write(Path(folder)), PROMPT)[POSITIONS].half().numpy()
            for case in FLOAT_FILES + PACKED_FILES
        }
    np.savez_compressed(RECORDED, **logits)


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = cli.add_subparsers(dest="command", required=True)
    commands.add_parser("record")
    kl = commands.add_parser("kl")
    kl.add_argument("model", type=Path)
    kl.add_argument("ids", type=int, nargs="*", default=PROMPT)
    args = cli.parse_args()
    if args.command == "record":
        record()
    else:
        print(f"{mean_kl(our_logits(args.model, args.ids), peer_logits(args.model, args.ids)):.6f}")
