"""`--split N`."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from ringlet.errors import InputError

if TYPE_CHECKING:
    from ringlet.llm.split.leader import Leader

Split = Annotated[
    int, Option(min=1, max=256, metavar="N", help="Divide the layers among N devices or processes.")
]


def run_if_follower(split: int) -> None:
    """`torchrun` gives every rank the same command. All but the first do their part here, and exit."""
    if split > 1 and "TORCHELASTIC_RUN_ID" in os.environ:
        if (started := int(os.environ["WORLD_SIZE"])) != split:
            raise InputError(f"torchrun started {started} ranks; give --split {started}.")
        if rank := int(os.environ["RANK"]):
            from ringlet.llm.split.follower import follow

            follow(rank, split, "env://")
            raise Exit


def _is_harmless(flag: str, value: object) -> bool:
    """`-ngl 99` is how launch lines say that all layers are for the GPUs."""
    return value in (None, "none") or (flag == "-ngl" and isinstance(value, int) and value >= 99)


def start_ranks(split: int, conflicts: Mapping[str, object]) -> AbstractContextManager["Leader | None"]:
    """`conflicts` are the flags that cannot go with it, with their values."""
    if split == 1:
        return nullcontext()
    if given := [flag for flag, value in conflicts.items() if not _is_harmless(flag, value)]:
        raise InputError(f"--split does not work with {given[0]}. Leave out one of them.")
    from ringlet.llm.split.launch import lead

    return lead(split, started="TORCHELASTIC_RUN_ID" in os.environ)
