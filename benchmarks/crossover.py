"""From how many tokens unpacking for cuBLAS beats the packed kernels on this GPU.

    python -m benchmarks.crossover [--types Q4_K,Q2_0] [--tokens 64,128,...]

The answer belongs in the GPU's entry in `TARGETS`, or in RINGLET_BLAS_MIN_BATCH. Each timing
replays a CUDA graph that cycles through copies of the weights, so that the L2 cache cannot hold them.
"""

import argparse
from dataclasses import replace

from benchmarks.products import bind, resident_copies, seconds
from ringlet.backends.common.backend import TorchBackend
from ringlet.backends.registry import open_backend
from ringlet.backends.triton.core.compiler import compile_all
from ringlet.config import EngineConfig

SHAPES = [(12288, 4096), (17408, 5120)]
METHODS = ["packed", "blas"]


def report(backend: TorchBackend, type_name: str, rows: int, width: int, counts: list[int]) -> None:
    store = backend.new_store()
    matrices = resident_copies(backend, store, type_name, rows, width)
    devices = {name: backend.configured(replace(backend.config, matmul=name)) for name in METHODS}
    bound = {(name, n): bind(devices[name], store, matrices, n) for name in METHODS for n in counts}
    compile_all(launch for rounding, products in bound.values() for launch in rounding + products)
    speed = {
        (name, n): 2 * n * rows * width * len(matrices) / seconds(backend, *launches) / 1e12
        for (name, n), launches in bound.items()
    }
    wins = [n for n in counts if all(speed["blas", m] > speed["packed", m] for m in counts if m >= n)]
    cells = [f"{speed['packed', n]:.0f} / {speed['blas', n]:.0f}" for n in counts]
    print(
        f"| {type_name} {rows} × {width} | {' | '.join(cells)} | {min(wins, default='never')} |", flush=True
    )


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cli.add_argument("--types", default="Q4_K,Q2_0")
    cli.add_argument("--tokens", default="64,128,256,512,1024,2048,4096")
    args = cli.parse_args()
    gpu, token_counts = (
        open_backend(EngineConfig.parse(device="cuda")),
        sorted(map(int, args.tokens.split(","))),
    )
    print(f"TFLOP/s on {gpu.info.name}, packed / unpack + cuBLAS, by tokens\n")
    print(f"| weights | {' | '.join(map(str, token_counts))} | cuBLAS wins from |")
    print("|---" * (len(token_counts) + 2) + "|")
    for kind in args.types.split(","):
        for shape in SHAPES:
            report(gpu, kind, *shape, token_counts)
