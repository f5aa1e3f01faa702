"""Keeping Python's collector from walking the whole heap while a program is compiled."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**30
_YOUNG = 50_000  # new objects between two collections; with the usual 700, a full one would be due straight afterwards


@contextmanager
def without_full_collections() -> Iterator[None]:
    """Each takes a quarter of a second once torch is imported, and finds little. Young objects are still collected."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young and max(young, _YOUNG), middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:  # or else it is for an outer call, or another thread's, to undo
            gc.set_threshold(young, middle, old)
