"""The mean KL divergence of a file's logits from those of the same file run in fp32.

python -m benchmarks.accuracy MODEL.gguf          in one pass, token by token, by cache type
python -m benchmarks.accuracy MODEL.gguf --peer   in llama.cpp on the CPU (llama-cpp-python==0.3.38)

With --memory GB the process may take only so much of the GPU, and the layers that do not fit run on the CPU.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor

from ringlet.backends.base import Backend, ScheduledSeq
from ringlet.backends.reference.backend import REFERENCE
from ringlet.backends.registry import open_backend
from ringlet.config import CACHE_TYPE_NAMES, EngineConfig
from ringlet.engine.planning.placement import Placement
from ringlet.engine.worker.model_runner import ModelRunner
from ringlet.graph.ops.state import count_pages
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


def load(file: WeightFile, backend: Backend, tokens: int) -> ModelRunner:
    placement = Placement(file, backend, EngineConfig.parse(context=tokens, max_num_seqs=1))
    placement.announce(budget := placement.budget())
    return ModelRunner(placement.plan, budget)


def our_logits(runner: ModelRunner, ids: list[int], step: int) -> Tensor:
    out, step = torch.empty(len(ids), runner.plan.vocabulary), min(step, runner.budget.prefill_tokens)
    for past in range(0, len(ids), step):
        chunks = [ScheduledSeq(ids[past : past + step], past, range(count_pages(len(ids))), 0, 0)]
        backbone = runner.forward(chunks, []) if step == 1 else runner.forward([], chunks)
        out[past : past + step] = torch.cat(
            [x.to("cpu", copy=True) for x in runner.logits(backbone, range(len(chunks[0].tokens)))]
        )
    return out


def main(path: Path, peer: bool, device: str, memory: float | None, caches: list[str], tokens: int) -> None:
    file = WeightFile(path)
    ids = Tokenizer(file.metadata).encode(TEXT)[:tokens]
    oracle = our_logits(load(file, REFERENCE, len(ids)), ids, len(ids))
    if peer:
        print(f"llama.cpp, {len(ids)} tokens: {mean_kl(oracle, peer_logits(path, ids)):.6f}")
        return
    if memory:
        torch.cuda.set_per_process_memory_fraction(memory * 1e9 / torch.cuda.mem_get_info()[1])
    for cache in caches:
        runner = load(
            file,
            open_backend(EngineConfig.parse(device=device, cache_type_k=cache, cache_type_v=cache)),
            len(ids),
        )
        whole, singly = (mean_kl(oracle, our_logits(runner, ids, step)) for step in (len(ids), 1))
        print(
            f"{cache} cache, {runner.plan.gpu_layers} of {runner.plan.depth} layers on the GPU, "
            f"{len(ids)} tokens: {whole:.6f} in one pass, {singly:.6f} token by token"
        )
        del runner  # the next split must find the same room


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cli.add_argument("path", type=Path)
    cli.add_argument("--peer", action="store_true")
    cli.add_argument("--device", default="auto")
    cli.add_argument("--memory", type=float, metavar="GB")
    cli.add_argument("--caches", nargs="+", choices=CACHE_TYPE_NAMES, default=["f16", "q8_0", "q4_0"])
    cli.add_argument("--tokens", type=int, default=256)
    main(**vars(cli.parse_args()))
