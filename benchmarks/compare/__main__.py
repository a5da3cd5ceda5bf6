"""Makes the model files, measures Ringlet and llama.cpp on them, and writes JSON, a table and a chart.

python -m benchmarks.compare gpu FOLDER --peer llama.cpp/build/bin
python -m benchmarks.compare cpu FOLDER --rows '135m*' '*/pp512' -t 4

FOLDER keeps the files. A run that times a start keeps its compiled kernels there too, so that it can begin
with none. Figures are added to those that the JSON already has.
"""

import argparse
import os
import platform
import re
import shutil
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.compare import suites
from benchmarks.compare.files import make_file
from benchmarks.compare.ours import Setup, measure_ours, outcome_of
from benchmarks.compare.report import write_report
from benchmarks.compare.results import Outcome, Results, failure
from benchmarks.compare.starts import start_ours, start_peer
from benchmarks.compare.suites import STARTS, Row
from ringlet.backends.base import Backend
from ringlet.backends.common.backend import place_of
from ringlet.backends.registry import open_backend
from ringlet.bench.peer import Peer
from ringlet.config import EngineConfig
from ringlet.errors import InputError, RingletError
from ringlet.host import count_cores
from ringlet.progress import note

Outcomes = Iterator[tuple[Row, Outcome]]


def run_ours(path: Path, rows: Sequence[Row], setup: Setup, kernels: Path) -> Outcomes:
    """The first start comes first, so that the other rows find what it compiled."""
    rows = sorted(rows, key=lambda row: suites.ORDER.index(row.kind))
    starts = [row for row in rows if row.kind in STARTS]
    kinds, once = {row.kind for row in rows}, setup._replace(repetitions=1)
    for row in starts:
        if row.kind.startswith("first-"):
            shutil.rmtree(kernels, ignore_errors=True)
        elif f"first-{row.kind}" not in kinds:
            start_ours(row.kind, path, once)  # This compiles what is missing.
        yield row, start_ours(row.kind, path, setup)
    if "memory" in kinds and setup.device == "cpu":  # The compiler's memory is not to be counted.
        start_ours("first-start", path, once)
    for group in _grouped(rows[len(starts) :], lambda row: row.cache):
        yield from measure_ours(path, group, setup)


def run_peer(
    path: Path, rows: Sequence[Row], setup: Setup, peer_with: Callable[[str | None], Peer]
) -> Outcomes:
    rows = [row for row in rows if row.peer_runs]
    for group in _grouped(rows, lambda row: (row.kind, row.cache, row.case.depth, row.case.batch)):
        try:
            peer, cases = peer_with(group[0].cache), [row.case for row in group]
            if group[0].kind in STARTS:
                outcomes = [start_peer(group[0].kind, path, setup, peer)]
            else:
                outcomes = list(map(outcome_of, peer.measure(path, cases, setup.repetitions).values()))
        except RingletError as error:
            outcomes = [failure(error)] * len(group)
        yield from zip(group, outcomes, strict=True)


def compare(args: argparse.Namespace) -> int:
    """Returns how many figures failed."""
    rows = _chosen_rows(args)
    backend = open_backend(
        EngineConfig.parse(device=args.device or ("cpu" if args.suite == "cpu" else "cuda"))
    )
    if args.only == "peer" and not args.peer:
        raise InputError("--only peer needs llama.cpp. Give --peer the folder of its programs.")
    setup = Setup(str(place_of(backend)), args.threads, args.repetitions, args.patience, rows[0].n_cpu_moe)
    out, kernels = args.out or args.folder / f"{args.suite}.json", args.folder.absolute() / "compiled-kernels"
    for folder in args.folder, out.parent:
        folder.mkdir(parents=True, exist_ok=True)
    machine = _describe(backend, args.threads if setup.n_cpu_moe or not backend.is_cuda else None)
    results = Results(out, machine, [row.key for row in suites.SUITES[args.suite]])
    if any(row.kind in STARTS for row in rows):
        os.environ.update(TRITON_CACHE_DIR=str(kernels / "triton"), NUMBA_CACHE_DIR=str(kernels / "numba"))
    os.environ.update(OMP_NUM_THREADS=str(args.threads), RINGLET_THREADS=str(args.threads))

    def peer_with(cache: str | None) -> Peer:
        config = EngineConfig(
            cache_type_k=cache, cache_type_v=cache, threads=args.threads, n_cpu_moe=setup.n_cpu_moe
        )
        return Peer(args.peer, backend, config)

    quantizer, groups = args.peer and peer_with(None), _grouped(rows, lambda row: row.file)
    note("Making the files...")
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # all end before anything is timed
        files = [pool.submit(make_file, group[0].file, args.folder, quantizer) for group in groups]
    for group, file in zip(groups, files, strict=True):
        if error := file.exception():
            for row in group:
                results.add(row, args.only or "ringlet", failure(error))
            continue
        if args.only != "peer":
            for row, outcome in run_ours(file.result(), group, setup, kernels):
                results.add(row, "ringlet", outcome)
        if args.peer and args.only != "ringlet":
            for row, outcome in run_peer(file.result(), group, setup, peer_with):
                results.add(row, "peer", outcome)
    print(write_report(out), end="")
    return results.failures


def _chosen_rows(args: argparse.Namespace) -> list[Row]:
    rows = [row for row in suites.SUITES[args.suite] if row.peer_runs or args.only != "peer"]
    for pattern in args.rows:
        if not any(fnmatch(row.key, pattern) for row in rows):
            raise InputError(f"No row is like {pattern!r}. Choose from {' '.join(row.key for row in rows)}.")
    rows = [row for row in rows if any(fnmatch(row.key, pattern) for pattern in args.rows)]
    rows = list(map(suites.with_random_weights, rows)) if args.random_weights else rows
    rows = [suites.with_first_layers(row, args.layers) for row in rows] if args.layers else rows
    return list(map(suites.shrunk, rows)) if args.tiny else rows


def _grouped(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> list[list[Row]]:
    groups: dict[Hashable, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return list(groups.values())


def _describe(backend: Backend, threads: int | None) -> dict[str, object]:
    if backend.is_cuda:
        return {"device": backend.info.name, "threads": threads}
    facts = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", facts.read_text()) if facts.exists() else None
    return {"device": name[1] if name else platform.machine(), "threads": threads}


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def main(arguments: Sequence[str] | None = None) -> int:
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cli.add_argument("suite", choices=suites.SUITES)
    cli.add_argument("folder", type=Path)
    cli.add_argument("--peer", type=Path, metavar="DIR", help="the folder of llama.cpp's programs")
    cli.add_argument("--rows", nargs="+", default=["*"], metavar="PATTERN", help="a miss lists the rows")
    cli.add_argument("--only", choices=["ringlet", "peer"], help="keep the other side's figures as they are")
    cli.add_argument("--out", type=Path, metavar="FILE.json", help="default: FOLDER/SUITE.json")
    cli.add_argument("-r", "--repetitions", type=_positive, default=3, metavar="N")
    cli.add_argument("-t", "--threads", type=_positive, default=count_cores(), metavar="N")
    cli.add_argument(
        "--patience", type=_positive, default=1800, metavar="SECONDS", help="for one of our rows"
    )
    cli.add_argument("--device", help="default: that of the suite")
    cli.add_argument("--random-weights", action="store_true", help="download no checkpoint")
    cli.add_argument("--layers", type=_positive, metavar="N", help="cut each model to its first N layers")
    cli.add_argument("--tiny", action="store_true", help="a dry run on tiny models")
    try:
        return min(compare(cli.parse_args(arguments)), 1)
    except (RingletError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
