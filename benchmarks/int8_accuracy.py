"""What the matmuls on the int8 matrix cores cost in accuracy, emulated on the reference ops.

    python -m benchmarks.int8_accuracy MODEL.gguf METHOD... [--tokens 16384] [--original FINER.gguf]

Each line gives the perplexity, and the mean KL divergence from the same file in fp32. With `--original`, the
file's own divergence from that one is given too. The text is Python's language reference.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from pydoc_data.topics import topics

import torch
from torch import Tensor

from ringlet.backends.common.context import as_tensor
from ringlet.backends.reference import matmul as reference
from ringlet.backends.reference.backend import REFERENCE
from ringlet.backends.triton.matmul.policy import UNPACKED_INT8_BITS, UNPACKED_INT8_ROWS
from ringlet.config import EngineConfig
from ringlet.engine import Engine
from ringlet.quant import Packed
from ringlet.text import Tokenizer
from ringlet.weights import Matrix, WeightFile, hadamard

CONTEXT = 512
PLACE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIGNS = 0x2D4B9C71
Product = Callable[[Tensor, Matrix], Tensor]


@cache
def blocks_of(matrix: Matrix) -> list[Tensor]:
    return [as_tensor(piece.blocks).to(PLACE) for piece in matrix.pieces]


def weights_of(matrix: Matrix) -> Tensor:
    return torch.cat([Packed(matrix.type, blocks).dequantize() for blocks in blocks_of(matrix)])


def rounded(x: Tensor, span: int) -> Tensor:
    """Round to int8, with a scale for every `span` columns."""
    runs = x.unflatten(1, (-1, span))
    scales = runs.abs().amax(2, keepdim=True).clamp(min=1e-30) / 127
    return (runs / scales).round_().mul_(scales).flatten(1)


def folded(matrix: Matrix) -> Tensor:
    """Round 2-bit weights' scales to 7-bit shares of their row's largest.

    Few models survive being made ternary, so other types get the same error, by each group's largest weight.
    """
    if not matrix.type.has_two_bit_units:
        groups = weights_of(matrix).unflatten(1, (-1, 64))
        scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-20)
        shares = 127 * scales / scales.amax(1, keepdim=True)
        return (groups * (shares.round() / shares)).flatten(1)
    planes = [matrix.type.split(blocks) for blocks in blocks_of(matrix)]
    codes, scales = (torch.cat([getattr(p, name) for p in planes]).float() for name in ("codes", "scales"))
    gains = torch.where((codes == 3).any(1, keepdim=True), 63, 127) / scales.abs().amax(
        1, keepdim=True
    ).clamp(min=1e-20)
    return (codes - 1) * ((scales * gains).round() / gains).repeat_interleave(matrix.type.group, 1)


def rotated(x: Tensor) -> Tensor:
    h = hadamard(torch.eye(32), 32) * torch.tensor([1 - 2 * (SIGNS >> row & 1) for row in range(32)])[:, None]
    blocks = torch.nn.functional.pad(x, (0, -x.shape[1] % 1024)).view(-1, 32, 32)
    return ((blocks @ h.to(x)).mT @ h.to(x)).view(len(x), -1)


def exact(x: Tensor, matrix: Matrix) -> Tensor:
    return x @ weights_of(matrix).T


def few_tokens(x: Tensor, matrix: Matrix) -> Tensor:
    return rounded(x, 256) @ folded(matrix).T


def many_tokens(x: Tensor, matrix: Matrix) -> Tensor:
    return rounded(x, matrix.width) @ folded(matrix).T


def unpacked(x: Tensor, matrix: Matrix) -> Tensor:
    x, w = rotated(x), rotated(weights_of(matrix))
    return rounded(x, x.shape[1]) @ rounded(w, w.shape[1]).T


def unpacked_if_coarse(x: Tensor, matrix: Matrix) -> Tensor:
    takes = matrix.type.bits_per_weight <= UNPACKED_INT8_BITS and matrix.rows >= UNPACKED_INT8_ROWS
    return (unpacked if takes else exact)(x, matrix)


def scale_every_32(x: Tensor, matrix: Matrix) -> Tensor:
    """This is the rounding of llama.cpp's Q8_0, and of Ringlet's one-token matmul."""
    return exact(rounded(x, 32), matrix)


METHODS: dict[str, Product] = {
    f.__name__: f for f in (few_tokens, many_tokens, unpacked_if_coarse, unpacked, scale_every_32)
}


def main(arguments: Sequence[str] | None = None) -> None:
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cli.add_argument("model", type=WeightFile)
    cli.add_argument("methods", nargs="+", choices=METHODS)
    cli.add_argument("--tokens", type=int, default=16384)
    cli.add_argument("--original", type=WeightFile)
    args = cli.parse_args(arguments)
    ids = Tokenizer(args.model.metadata).encode("\n".join(topics.values()))[: args.tokens]
    runs, product = list(torch.tensor(ids).split(CONTEXT)), exact
    reference.matmul = lambda x, matrix: product(x, matrix)
    config = EngineConfig(context=2 * CONTEXT, max_prefill_tokens=CONTEXT, spec_type="none")
    engines = [
        Engine(file, REFERENCE.with_device(place=PLACE), config)
        for file in (args.model, args.original)
        if file
    ]

    def logprobs(engine: Engine, run: Tensor) -> Tensor:
        return torch.from_numpy(engine.logits(run.tolist())).to(PLACE).log_softmax(1)

    def divergence(p: Tensor, q: Tensor) -> float:
        return float((p.exp() * (p - q)).sum(1).mean()) / len(runs)

    nll, kl = defaultdict(float), defaultdict(float)
    for run in runs:
        for name, product in ({"fp32": exact} | {name: METHODS[name] for name in args.methods}).items():  # noqa: B007
            ours = logprobs(engines[0], run)
            if name == "fp32":
                oracle = ours
                kl[name] += divergence(logprobs(engines[1], run), ours) if args.original else 0
            else:
                kl[name] += divergence(oracle, ours)
            nll[name] -= float(ours[range(len(run) - 1), run[1:]].mean()) / len(runs)
    for name, value in nll.items():
        change = math.exp(value - nll["fp32"]) - 1
        print(f"{name}: perplexity {math.exp(value):.4f} ({change:+.2%}), KL {kl[name]:.5f}")


if __name__ == "__main__":
    main()
