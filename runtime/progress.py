"""Showing long work on the terminal. Work that ends within a second, or has no terminal, shows nothing."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_DELAY_SECONDS = 1.0

_display: ContextVar[Any] = ContextVar("display", default=None)


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[str], None]]:
    """Gives a function that counts one step as done, and names what comes next. Any thread may call it."""
    with _outermost_display() as display:
        if display is None:
            yield lambda _: None
            return
        task = display.add_task(description, total=total, detail="")
        try:
            yield lambda detail: display.update(task, advance=1, detail=detail)
        finally:
            display.remove_task(task)


@contextmanager
def _outermost_display() -> Iterator[Any]:
    if _display.get() is not None or not (sys.stderr and sys.stderr.isatty()):
        yield _display.get()
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    display = Progress(
        *(TextColumn("stepwell: {task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()),
        TextColumn("{task.fields[detail]}", markup=False),
        console=Console(file=sys.stderr),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    start, token = threading.Timer(_DELAY_SECONDS, display.start), _display.set(display)
    start.start()
    try:
        yield display
    finally:
        _display.reset(token)
        start.cancel()
        start.join()
        if display.live.is_started:
            display.stop()
