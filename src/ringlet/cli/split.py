"""`--split N`: pipeline parallelism across devices or processes."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from ringlet.config import EngineConfig
from ringlet.errors import InputError

if TYPE_CHECKING:
    from ringlet.llm.split.leader import Leader

_CONFLICTS = {
    "-ngl": "gpu_layers",
    "--n-cpu-moe": "n_cpu_moe",
    "-ot": "override_tensor",
    "--spec-type": "spec_type",
    "-md": "model_draft",
}
Split = Annotated[
    int, Option(min=1, max=256, metavar="N", help="Pipeline the layers over N devices or processes.")
]


def run_if_follower(split: int) -> None:
    """Under `torchrun`, which gives all ranks the same command, run a rank other than 0 and exit."""
    if split > 1 and "TORCHELASTIC_RUN_ID" in os.environ:
        if (started := int(os.environ["WORLD_SIZE"])) != split:
            raise InputError(f"torchrun started {started} ranks; give --split {started}.")
        if rank := int(os.environ["RANK"]):
            from ringlet.llm.split.follower import follow

            follow(rank, split, "env://")
            raise Exit


def _is_harmless(flag: str, value: object) -> bool:
    """Return whether a flag's value is compatible with --split. `-ngl 99` just means all layers."""
    return value in (None, "none") or (flag == "-ngl" and isinstance(value, int) and value >= 99)


def start_ranks(
    split: int, config: EngineConfig, *, replicas: int | None = None
) -> AbstractContextManager["Leader | None"]:
    """Start the pipeline's ranks, unless a flag excludes --split."""
    if split == 1:
        return nullcontext()
    conflicts = {flag: config.arguments.get(name) for flag, name in _CONFLICTS.items()} | {
        "--replicas": replicas
    }
    if given := [flag for flag, value in conflicts.items() if not _is_harmless(flag, value)]:
        raise InputError(f"--split does not work with {given[0]}. Leave out one of them.")
    from ringlet.llm.split.launch import lead

    return lead(split, started="TORCHELASTIC_RUN_ID" in os.environ)
