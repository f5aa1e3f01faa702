"""Building kernels side by side. In threads, since LLVM and ptxas run without the GIL; linking libdevice holds it."""

import gc
import os
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cache
from importlib import import_module
from typing import TypeVar

from ..ir.garbage import without_full_collections
from .progress import progress

Item = TypeVar("Item")
Built = TypeVar("Built")

# There, `ast.parse` fails if a garbage collection inside it lets another thread parse, and Triton parses each kernel.
_PARSER_IS_FRAGILE = sys.version_info < (3, 11, 8)


def _hash_triton() -> None:
    """Before its first build, Triton reads all its own files."""
    import_module("triton.runtime.cache").triton_key()


@cache
def _hashing() -> threading.Thread:
    thread = threading.Thread(target=_hash_triton, daemon=True)
    thread.start()
    return thread


def prepare_to_build() -> None:
    """Lets Triton get ready while the program is traced and lowered. To import it would only compete with those."""
    if "triton" in sys.modules:
        _hashing()


@without_full_collections()
def build_each(build: Callable[[Item], Built], items: Iterable[Item]) -> list[Built]:
    _hashing().join()  # or each thread would do it
    pauses_collection = _PARSER_IS_FRAGILE and gc.isenabled()
    if pauses_collection:
        gc.disable()
    items, pool = list(items), ThreadPoolExecutor(os.cpu_count())
    try:
        with progress("building kernels", len(items)) as advance:
            futures = [pool.submit(build, item) for item in items]
            for future in as_completed(futures):
                if future.exception():
                    break
                advance("")
            pool.shutdown(cancel_futures=True)
            return [future.result() for future in futures]  # the first failure comes before any that is cancelled
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C does not wait for the builds under way
        if pauses_collection:
            gc.enable()
