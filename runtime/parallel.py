"""Building kernels side by side. Threads suffice, because LLVM and ptxas run without the GIL."""

import gc
import os
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import TypeVar

from .progress import progress

Item = TypeVar("Item")
Built = TypeVar("Built")

# There, `ast.parse` fails if a garbage collection inside it lets another thread parse, and Triton parses each kernel.
_PARSER_IS_FRAGILE = sys.version_info < (3, 11, 8)


def build_each(build: Callable[[Item], Built], items: Iterable[Item]) -> list[Built]:
    import_module("triton.runtime.cache").triton_key()  # once, and not in each thread: it reads all of Triton
    pauses_collection = _PARSER_IS_FRAGILE and gc.isenabled()
    if pauses_collection:
        gc.disable()
    items = list(items)
    try:
        with progress("building kernels", len(items)) as advance, ThreadPoolExecutor(os.cpu_count()) as pool:
            futures = [pool.submit(build, item) for item in items]
            for future in futures:
                future.add_done_callback(lambda _: advance(""))
            try:
                return [future.result() for future in futures]
            finally:
                pool.shutdown(cancel_futures=True)
    finally:
        if pauses_collection:
            gc.enable()
