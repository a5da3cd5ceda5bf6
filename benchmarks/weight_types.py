"""How fast one token meets a matrix of each weight type, as a share of what a copy moves.

    python -m benchmarks.weight_types [--types Q4_K,IQ4_XS] [--device cpu]

Each timing cycles through copies of the weights, so that no cache can hold them. Bytes are those of the file.
"""

import argparse

from benchmarks.products import bind, resident_copies, seconds
from ringlet.backends.registry import open_backend
from ringlet.config import EngineConfig
from ringlet.quant import TYPES

ROWS, WIDTH = 34816, 5120  # the gate and up projections of a 27B

if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cli.add_argument("--types", default=",".join(TYPES))
    cli.add_argument("--device", default="auto")
    args = cli.parse_args()
    backend = open_backend(EngineConfig.parse(device=args.device))
    limit = backend.copy_bandwidth()
    print(
        f"One token by {ROWS} × {WIDTH} on {backend.info.name}, where a copy moves {limit / 1e9:,.0f} GB/s\n"
    )
    print("| type | µs | GB/s | of a copy |\n|---|--:|--:|--:|")
    for name in args.types.split(","):
        store = backend.new_store()
        matrices = resident_copies(backend, store, name, ROWS, WIDTH)
        each = seconds(backend, *bind(backend, store, matrices, 1)) / len(matrices)
        rate = matrices[0].nbytes / each
        print(f"| {name} | {each * 1e6:,.1f} | {rate / 1e9:,.1f} | {rate / limit:.0%} |", flush=True)
