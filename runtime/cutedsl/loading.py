"""A kernel's object file to a function, through tvm-ffi.

CuteDSL's own loader takes a second to import. The system's linker does its job in a few hundredths, so that goes first.
"""

import ctypes
import os
import shutil
import subprocess
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module, util
from pathlib import Path

from ..scratch import scratch_folder_to
from . import ENTRY, lock

_RUNTIME = "libcute_dsl_runtime.so"
# A kernel is never unloaded, since a CUDA graph may outlive its program, and CUDA may be gone when the process exits.
_WITHOUT_UNLOADING = "SECTIONS { /DISCARD/ : { *(.fini_array*) } } INSERT AFTER .text;"
_LINK_OPTIONS = ("-shared", "-Bsymbolic", "-z", "now", "-z", "nodelete")


def import_loader() -> None:
    """Ahead of `load_object`, while there is nothing else to do."""
    with lock:
        import_module("tvm_ffi" if _linker_and_runtime() else "cutlass.cute.runtime")


@cache
def load_object(code: bytes) -> Callable[..., None]:
    with lock, scratch_folder_to("load a kernel") as folder:
        (path := folder / "kernel.o").write_bytes(code)
        return _load(path)


def _load(path: Path) -> Callable[..., None]:
    if tools := _linker_and_runtime():
        with suppress(Exception):  # such as a folder mounted noexec, or a path that is not UTF-8
            return _linked(path, *tools)
    from cutlass.cute import runtime

    return runtime.load_module(str(path), enable_tvm_ffi=True)[ENTRY]


@cache
def _linker_and_runtime() -> tuple[str, str] | None:
    """None without a linker, and where only CuteDSL can tell which build of its runtime is meant."""
    package = util.find_spec("nvidia_cutlass_dsl")
    folders = map(Path, (package and package.submodule_search_locations) or ())
    builds = {
        str(file.resolve())
        for folder in folders
        for place in ("lib", "cu*/lib")
        for file in folder.glob(f"{place}/{_RUNTIME}")
    }
    if chosen := os.environ.get("CUTE_DSL_LIBS"):
        builds.add(os.path.realpath(chosen))
    linker = shutil.which("ld")
    return (linker, builds.pop()) if linker and len(builds) == 1 else None


def _linked(path: Path, linker: str, runtime: str) -> Callable[..., None]:
    import tvm_ffi

    library, script = path.with_suffix(".so"), path.with_suffix(".ld")
    script.write_text(_WITHOUT_UNLOADING)
    command = [linker, *_LINK_OPTIONS, "-T", script, "-o", library, path, runtime]
    subprocess.run(command, check=True, capture_output=True)
    ctypes.CDLL(runtime)  # the library names it without its folder
    return tvm_ffi.load_module(str(library))[ENTRY]
