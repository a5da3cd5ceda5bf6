"""Progress bars and notes, written to stderr so that stdout holds only the model's text."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

T = TypeVar("T")
QUIET_SECONDS = 0.5


def note(text: str, *, loud: bool = False) -> None:
    style = "bold red" if loud else "dim"
    Console(stderr=True).print(text, style=style, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield `advance(amount)`. A terminal shows a transient bar; a log gets one line."""
    console = Console(stderr=True)
    if not console.is_terminal:
        note(f"{label}...")
        yield lambda amount: None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)


def progress_if_slow(label: str, items: Collection[T]) -> Iterator[T]:
    """Yield the items, and show a progress bar once they have taken over `QUIET_SECONDS`."""
    start, rest = time.perf_counter(), list(items)[::-1]
    while rest and time.perf_counter() - start < QUIET_SECONDS:
        yield rest.pop()
    if rest:
        with progress(label, len(rest)) as advance:
            while rest:
                yield rest.pop()
                advance(1)
