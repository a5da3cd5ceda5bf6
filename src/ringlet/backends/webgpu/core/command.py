"""What the queue records: dispatches, in tables that are each short enough for one submission."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Command(NamedTuple):
    """One dispatch."""

    row: tuple[int, ...]  # the addresses of the pipeline and of the bind group, then the grid
    owners: tuple[Any, ...]  # These keep both alive.
    operations: float


class CommandTable:
    def __init__(self, commands: Sequence[Command]) -> None:
        self._commands = commands
        self.rows = np.array([command.row for command in commands], np.uint64)
        self.operations = sum(command.operations for command in commands)


def tabulate(commands: Iterable[Command], most_operations: float) -> list[CommandTable]:
    runs, operations = list[list[Command]](), 0.0
    for command in commands:
        operations += command.operations
        if not runs or operations > most_operations:
            runs.append([])
            operations = command.operations
        runs[-1].append(command)
    return [*map(CommandTable, runs)]
