"""Progress and notes on stderr, which leaves stdout to the model's text."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn


def note(text: str) -> None:
    Console(stderr=True).print(text, style="dim", markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields `advance(amount)`. A terminal gets a bar that vanishes when done; a log gets one line."""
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
