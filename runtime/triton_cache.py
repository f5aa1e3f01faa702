"""Keeping Stepwell's builds out of Triton's own cache.

That has no checksums and no bound, and Triton fails where it cannot write there. Stepwell's holds the same cubins.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

_folder: ContextVar[Path | None] = ContextVar("folder", default=None)


@contextmanager
def private_triton_cache(folder: Path) -> Iterator[None]:
    """Inside it, what this thread compiles goes to `folder`. Triton's own setting would move other threads' too."""
    _redirect()
    token = _folder.set(folder)
    try:
        yield
    finally:
        _folder.reset(token)


@cache
def _redirect() -> None:
    from triton.runtime.cache import FileCacheManager

    compiler = vars(import_module("triton.compiler.compiler"))
    usual = compiler["get_cache_manager"]

    def get_cache_manager(key: str) -> Any:
        folder = _folder.get()
        return usual(key) if folder is None else FileCacheManager(str(folder / key))  # an absolute key is the path

    compiler["get_cache_manager"] = get_cache_manager
