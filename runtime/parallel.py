"""Building kernels side by side. Threads suffice, because LLVM and ptxas run without the GIL."""

import gc
import os
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import TypeVar

Item = TypeVar("Item")
Built = TypeVar("Built")

# There, `ast.parse` fails if a garbage collection inside it lets another thread parse, and Triton parses each kernel.
_PARSER_IS_FRAGILE = sys.version_info < (3, 11, 8)


def build_each(build: Callable[[Item], Built], items: Iterable[Item]) -> list[Built]:
    import_module("triton")  # not from several threads at once
    pauses_collection = _PARSER_IS_FRAGILE and gc.isenabled()
    if pauses_collection:
        gc.disable()
    try:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(build, items))
    finally:
        if pauses_collection:
            gc.enable()
