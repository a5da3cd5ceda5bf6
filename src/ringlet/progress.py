"""Progress bars and notes, written to stderr so that stdout holds only the model's text."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
QUIET_SECONDS = 0.5


def _is_terminal() -> bool:
    """Only a terminal needs Rich, which takes as long to import as a small model takes to load."""
    return sys.stderr is not None and sys.stderr.isatty()


def note(text: str, *, loud: bool = False) -> None:
    if not _is_terminal():
        if sys.stderr is not None:
            print(text, file=sys.stderr, flush=True)
        return
    from rich.console import Console

    style = "bold red" if loud else "dim"
    Console(stderr=True).print(text, style=style, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield `advance(amount)`. A terminal shows a transient bar; a log gets one line."""
    if not _is_terminal():
        note(f"{label}...")
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)


def progress_if_slow(label: str, items: Iterable[T], count: int) -> Iterator[T]:
    """Yield the `count` items, and show a progress bar once they have taken over `QUIET_SECONDS`."""
    start, rest = time.perf_counter(), iter(items)
    while count and time.perf_counter() - start < QUIET_SECONDS:
        yield next(rest)
        count -= 1
    if count:
        with progress(label, count) as advance:
            for item in rest:
                yield item
                advance(1)
