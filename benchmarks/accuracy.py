"""The mean KL divergence of a file's logits from those of the same file run in fp32.

python -m benchmarks.accuracy MODEL.gguf          on the GPU: in one pass, token by token, by cache type
python -m benchmarks.accuracy MODEL.gguf --peer   in llama.cpp on the CPU (llama-cpp-python==0.3.38)
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor

from ringlet.device import CPU, Device, pick_device
from ringlet.engine.budget import fit
from ringlet.engine.plan import Plan
from ringlet.engine.runner import Runner
from ringlet.ops.batch import Chunk, count_pages
from ringlet.settings import Settings
from ringlet.text import Tokenizer
from ringlet.weights import WeightFile
from tests.models.peer import peer_logits
from tests.support.model_files import mean_kl

TEXT = """\
The ferry to the outer islands leaves twice a day in summer and once in winter, when the weather allows. \
Most passengers are residents who have been shopping on the mainland, but there are always a few walkers \
with maps. The crossing takes an hour and forty minutes. Halfway over, the boat passes a lighthouse that \
was built in 1874 and has had no keeper since 1988. Seals lie on the rocks below it at low tide.

On the largest island there is one road, a school with eleven pupils, and a shop that is also the post \
office. The people once lived by fishing and by burning seaweed for its ash. Today some keep sheep, some \
work from home, and one family makes cheese that is sold in the capital. Electricity comes from three \
wind turbines and a shed full of batteries. When a storm stops the ferry for a week, as happens most \
years, nobody is much surprised."""


def our_logits(file: WeightFile, device: Device, ids: list[int], step: int) -> Tensor:
    plan = Plan(file, device)
    runner, out = Runner(plan, fit(plan, device, len(ids), 1)), torch.empty(len(ids), plan.vocabulary)
    for past in range(0, len(ids), step):
        chunks = [Chunk(ids[past : past + step], past, range(count_pages(len(ids))), 0, 0)]
        trunk = runner.forward(chunks, []) if step == 1 else runner.forward([], chunks)
        runner.logits(trunk, range(len(chunks[0].tokens)), out[past : past + step])
    return out


def main(path: Path, peer: bool) -> None:
    file = WeightFile(path)
    ids = Tokenizer(file.metadata).encode(TEXT)[:256]
    oracle = our_logits(file, CPU, ids, len(ids))
    if peer:
        print(f"llama.cpp, {len(ids)} tokens: {mean_kl(oracle, peer_logits(path, ids)):.6f}")
        return
    for cache in ("f16", "q8_0", "q4_0"):
        device = pick_device("cuda", Settings(cache_type_k=cache, cache_type_v=cache))
        whole, singly = (mean_kl(oracle, our_logits(file, device, ids, step)) for step in (len(ids), 1))
        print(f"{cache} cache, {len(ids)} tokens: {whole:.6f} in one pass, {singly:.6f} token by token")


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cli.add_argument("path", type=Path)
    cli.add_argument("--peer", action="store_true")
    main(**vars(cli.parse_args()))
