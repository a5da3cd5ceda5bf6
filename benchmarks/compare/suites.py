"""The rows of each comparison."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

from ringlet.bench.speed import Case

# start: a process's first token. serve: a server's first answer. With first-, no kernel is cached yet.
# help, info, list: that whole command. memory: the peak after loading and the row's case.
# generate: the row's case through `model.generate`. Rows are measured in this order.
Kind = Literal[
    "first-serve", "serve", "first-start", "start", "help", "info", "list", "memory", "speed", "generate"
]
ORDER: tuple[Kind, ...] = get_args(Kind)
STARTS = ORDER[: ORDER.index("memory")]  # Each of these starts a command of its own.


@dataclass(frozen=True)
class File:
    """Random weights in a shape of `synth_gguf.py`, unless there is a checkpoint to convert."""

    key: str
    shape: str
    type: str
    rotate: int = 0
    checkpoint: str | None = None
    layers: int = 0  # If not 0, the model is cut to so many.

    @property
    def title(self) -> str:
        remarks = ["rotated"] * bool(self.rotate) + ["random weights"] * (not self.checkpoint)
        remarks += [f"first {self.layers} layers"] * bool(self.layers)
        return ", ".join([f"{self.shape} {self.type}", *remarks])

    @property
    def name(self) -> str:
        return self.title.replace(",", "").replace(" ", "-") + ".gguf"

    @property
    def peer_reads(self) -> bool:
        return self.type not in ("PQ2_0", "PTQ1_0")


@dataclass(frozen=True)
class Row:
    key: str
    file: File
    kind: Kind
    case: Case
    cache: str | None = None
    n_cpu_moe: int = 0  # the same in all rows of a suite

    @property
    def title(self) -> str:
        case = self.case
        if self.kind == "speed":
            remarks = [f"depth {case.depth:,}"] * bool(case.depth) + [f"{self.cache} KV"] * bool(self.cache)
            return ", ".join([case.name, *remarks, *[f"{case.batch} sequences"] * (case.batch > 1)])
        return {
            "first-start": "first token, compiling",
            "start": "first token, kernels cached",
            "first-serve": "`serve` is ready, compiling",
            "serve": "`serve` is ready, kernels cached",
            "help": "`ringlet --help`",
            "info": "`ringlet info`",
            "list": "`ringlet list`",
            "memory": "peak beyond weights and caches",
            "generate": f"`generate`, {case.generate} tokens sampled",
        }[self.kind]

    @property
    def unit(self) -> str:
        return "s" if self.kind in STARTS else "GB" if self.kind == "memory" else "tokens/s"

    @property
    def peer_runs(self) -> bool:
        return self.file.peer_reads and self.kind in ("speed", "start", "serve")


def _speed(file: File, case: Case, cache: str | None = None) -> Row:
    remarks = ["deep"] * bool(case.depth) + [cache] * bool(cache) + [f"x{case.batch}"] * (case.batch > 1)
    return Row("-".join([f"{file.key}/{case.name}", *map(str, remarks)]), file, "speed", case, cache)


def _other(file: File, kind: Kind, case: Case) -> Row:
    return Row(f"{file.key}/{kind}", file, kind, case)


TG128, PP512, PP2048, DEEP = Case(0, 128), Case(512, 0), Case(2048, 0), 32768
TERNARY = File("27b-q2", "qwen35-27b", "Q2_0", 1024)
PAIRED = File("27b-pq2", "qwen35-27b", "PQ2_0", 1024)
TERNARY_9B = File("9b-q2", "qwen35-9b", "Q2_0", 1024)
MIXTURE = File("35b-q4km", "qwen35-35b-a3b", "Q4_K_M")
SMALL = File("135m-q8", "smollm2-135m", "Q8_0", checkpoint="HuggingFaceTB/SmolLM2-135M-Instruct")
MEDIUM = File("1.7b-q4", "smollm2-1.7b", "Q4_0", checkpoint="HuggingFaceTB/SmolLM2-1.7B-Instruct")
MEDIUM_K = replace(MEDIUM, key="1.7b-q4km", type="Q4_K_M")


def _every_speed(file: File) -> list[Row]:
    deep = Case(0, 64, DEEP), Case(2048, 0, DEEP)
    return [
        *(_speed(file, case) for case in (TG128, PP512, PP2048)),
        *(_speed(file, case, cache) for case in deep for cache in (None, "q8_0")),
        *(_speed(file, Case(0, 64, batch=batch)) for batch in (4, 16, 32)),
    ]


GPU_ROWS = [
    *_every_speed(TERNARY),
    *(_other(TERNARY, kind, TG128) for kind in ("generate", "start", "first-start", "serve", "first-serve")),
    _other(TERNARY, "memory", PP2048),
    *_every_speed(PAIRED),
    _speed(File("27b-ptq1", "qwen35-27b", "PTQ1_0", 1024), TG128),
    _speed(File("27b-q1", "qwen35-27b", "Q1_0", 1024), TG128),
    *(
        _speed(file, case)
        for file in (
            File("27b-q4km", "qwen35-27b", "Q4_K_M"),
            File("8b-q4km", "llama-8b", "Q4_K_M"),
            TERNARY_9B,
            MIXTURE,
        )
        for case in (TG128, PP2048)
    ),
]
CPU_ROWS = [
    *(_other(SMALL, kind, TG128) for kind in ("start", "first-start", "serve", "help", "info", "list")),
    _other(MEDIUM_K, "start", TG128),
    *(
        row
        for file in (SMALL, MEDIUM, MEDIUM_K, TERNARY_9B)
        for row in (
            _speed(file, Case(0, 32) if file == TERNARY_9B else TG128),
            _speed(file, PP512),
            _other(file, "memory", PP512),
        )
    ),
]
FAMILY_ROWS = [
    _speed(File(shape, shape, "Q4_K_M"), case)
    for shape in (
        "gemma4-31b",
        "gemma4-26b-a4b",
        "glm-4.7-flash",
        "nemotron-3-nano-30b-a3b",
        "qwen3next-80b-a3b",
    )
    for case in (TG128, PP2048)
]
HOST_EXPERT_ROWS = [
    replace(row, n_cpu_moe=99)
    for row in (_other(MIXTURE, "start", TG128), _speed(MIXTURE, TG128), _speed(MIXTURE, PP2048))
]
SUITES = {"gpu": GPU_ROWS, "families": FAMILY_ROWS, "host-experts": HOST_EXPERT_ROWS, "cpu": CPU_ROWS}


def with_random_weights(row: Row) -> Row:
    return replace(row, file=replace(row.file, checkpoint=None))


def with_first_layers(row: Row, count: int) -> Row:
    return replace(row, file=replace(row.file, layers=count, checkpoint=None))


def shrunk(row: Row) -> Row:
    """For a dry run."""
    shape, case = "qwen35-tiny" if row.file.shape.startswith("qwen35") else "llama-tiny", row.case
    file = replace(row.file, shape=shape, rotate=min(row.file.rotate, 256), checkpoint=None)
    return replace(
        row, file=file, case=Case(case.prompt // 32, case.generate // 32, case.depth // 256, case.batch)
    )
