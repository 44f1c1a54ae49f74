"""A progress bar on standard error, shown only on a terminal and only once the work proves long."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

DELAY = 1.0  # seconds

Advance = Callable[[float], None]  # It takes the amount of work just finished.


@contextlib.contextmanager
def progress(description: str, total: float | None) -> Iterator[Advance]:
    """`total` is None when unknown."""
    due = time.monotonic() + DELAY
    done = 0.0
    bar = None

    def advance(amount: float) -> None:
        nonlocal bar, done
        done += amount
        if bar is None and time.monotonic() >= due and sys.stderr is not None and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import Progress

            bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
            bar.add_task(description, total=total)
            bar.start()
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.stop()
