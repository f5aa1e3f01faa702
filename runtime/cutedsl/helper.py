"""A second process that imports CuteDSL while a program is lowered, and then builds one kernel.

CuteDSL holds the GIL for a second to be imported and for another to build. The helper only saves time: if it is
missing or fails, the kernel is built here, which also gives any error in full.
"""

import atexit
import os
import pickle
import select
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

from ..report import Kernel
from . import toolchain
from .loading import import_loader
from .objects import compile_object

_IDLE_SECONDS = 60
_START = f"import sys; sys.modules['torch'] = None; from {__name__} import serve; serve()"  # CuteDSL would import it

_waiting: list[Popen[bytes]] = []
os.register_at_fork(after_in_child=_waiting.clear)


def start_helper() -> None:
    is_python = Path(sys.executable or "").name.startswith("python")  # and not a program that embeds it
    if "cutlass" in sys.modules or not is_python or any(helper.poll() is None for helper in _waiting):
        return
    settings = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "CUDA_VISIBLE_DEVICES": ""}
    with suppress(OSError):
        dismiss_helper()
        command, env = [sys.executable, "-P", "-c", _START], os.environ | settings
        _waiting.append(Popen(command, bufsize=0, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, env=env))


@atexit.register
def dismiss_helper() -> None:
    with suppress(IndexError), _waiting.pop() as helper:
        helper.kill()


def built_by_helper(kernel: Kernel, path: Path, arch: int, unaligned: tuple[int, ...], scratch: Path) -> bytes | None:
    """A user's template may need this process's modules, so it is never sent."""
    result = scratch / "kernel.o"
    with suppress(IndexError, OSError):
        if kernel.template is None:
            with _waiting.pop() as helper:
                if helper.poll() is not None:  # to write to it would raise SIGPIPE, which a script may not ignore
                    return None
                pickle.dump((toolchain(), result, kernel, path, arch, unaligned), helper.stdin)  # type: ignore[arg-type]
                import_loader()
            return result.read_bytes() if helper.returncode == 0 else None
    return None


def serve() -> None:
    import_module(".device", __package__)
    if select.select([sys.stdin], [], [], _IDLE_SECONDS)[0]:
        expected, result, *job = pickle.load(sys.stdin.buffer)
        if expected == toolchain():
            result.write_bytes(compile_object(*job))
    os._exit(0)  # to unload CuteDSL takes a while too
