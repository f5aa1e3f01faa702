"""Calling into PyTorch without its pages of logs, and saying in a line why a call failed."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr


@contextmanager
def quietly() -> Iterator[list[warnings.WarningMessage]]:
    """Gives the warnings that it holds back."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(record=True, action="default") as caught, redirect_stderr(io.StringIO()):
            yield caught
    finally:
        logging.disable(level)


def summary(error: BaseException, limit: int = 300) -> str:
    """The first line of an error, with the first item if that line only introduces a list."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    text = lines[0].partition(" For more information")[0]
    if len(lines) > 1 and (lines[1].startswith(("- ", "Explanation:")) or text.endswith(":")):
        text += " " + lines[1].removeprefix("- ")
    return text if len(text) <= limit else text[:limit] + "..."
