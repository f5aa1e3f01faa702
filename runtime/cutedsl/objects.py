"""A CuteDSL file to an object file, which holds its cubin and the code that launches it."""

import hashlib
import inspect
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dis import Positions
from importlib import util
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any

from ...ir.errors import StepwellError
from ...whole_files import scratch_folder
from ..report import ALIGNMENT, Kernel
from . import ENTRY, OLDEST_ARCHITECTURE, lock, toolchain

_OLDEST_WITH_CLUSTERS = 90
_COLOURS = re.compile(r"\x1b\[[\d;]*m")


def compile_object(kernel: Kernel, path: Path, arch: int, unaligned: tuple[int, ...], flags: str = "") -> bytes:
    """`path` holds the kernel's source, and `unaligned` lists the pointers of which no alignment may be assumed."""
    advice = "compile the program for that GPU, or with backend='triton'"
    if arch != (only := kernel.options.get("arch", arch)):
        raise StepwellError(f"the CuteDSL kernel {kernel.name} runs only on sm_{only}, not sm_{arch}; {advice}")
    if arch < (oldest := _OLDEST_WITH_CLUSTERS if kernel.strategy == "cluster" else OLDEST_ARCHITECTURE):
        raise StepwellError(f"the CuteDSL kernel {kernel.name} needs sm_{oldest} or later, not sm_{arch}; {advice}")
    options = f"--enable-tvm-ffi --gpu-arch sm_{arch}{'a' * (arch >= 90)} {flags}"
    if registers := kernel.options.get("registers"):
        options += f" --ptxas-options '--maxrregcount={registers} --override-directive-values'"
    with lock, scratch_folder() as folder:
        from cutlass import cute

        try:
            with _imported(path) as module, _without_bookkeeping(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", message=".*is deprecated")  # names that older releases need
                entry = getattr(module, kernel.options.get("entry", ENTRY))
                compiled: Any = cute.compile(entry, *_stand_ins(kernel, unaligned), options=options)
        except StepwellError:
            raise
        except Exception as error:
            message = f"CuteDSL cannot build {kernel.name} for sm_{arch}: {_reason(error)}"
            raise StepwellError(message, _place_of(error, kernel, path)) from error
        target = folder / "kernel.o"
        compiled.export_to_c(str(target), ENTRY, **_for_any_processor(compiled.export_to_c))
        return target.read_bytes()


@contextmanager
def _without_bookkeeping() -> Iterator[None]:
    """Spares a third of a build. CuteDSL hashes its whole installation, for a cache that `compile` does not use, and
    4.5 finds the source line of each op for its location.
    """
    from unittest.mock import patch

    from cutlass.cutlass_dsl import CuTeDSL

    def getframeinfo(frame: FrameType) -> inspect.Traceback:
        code, line = frame.f_code, frame.f_lineno
        return inspect.Traceback(
            code.co_filename, line, code.co_name, None, None, positions=Positions(line, line, 0, 0)
        )

    with ExitStack() as patches:
        patches.enter_context(patch.object(CuTeDSL, "get_version", lambda _: hashlib.sha256(toolchain().encode())))
        if (ops := sys.modules.get("cutlass.base_dsl._mlir_helpers.op")) and hasattr(ops, "inspect"):
            quick = SimpleNamespace(**vars(inspect) | {"getframeinfo": getframeinfo})
            patches.enter_context(patch.object(ops, "inspect", quick))
        yield


def _place_of(error: BaseException | None, kernel: Kernel, path: Path) -> str:
    """A template's file is the start of its kernel's, so a line there is the same line in the user's."""
    lines = []
    while error is not None:
        lines += [
            frame.lineno or 0 for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        error = error.__cause__ or error.__context__
    if kernel.template is None:
        return f"{path}:{lines[-1]}" if lines else str(path)
    own = [line for line in lines if line <= kernel.template["lines"]]
    return f"{kernel.template['path']}:{own[-1]}" if own else kernel.template["path"]


def _reason(error: BaseException) -> str:
    """The first complaint, without the dump of MLIR that follows it."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = _COLOURS.sub("", str(error)).partition("note: ")[0]
    return " ".join(text.split())[:400] or type(error).__name__


@contextmanager
def _imported(path: Path) -> Iterator[Any]:
    """CuteDSL reads a function's source through its module."""
    spec = util.spec_from_file_location("stepwell_kernel", path)
    assert spec is not None
    sys.modules[spec.name] = module = util.module_from_spec(spec)
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        yield module
    finally:
        del sys.modules[spec.name]


def _stand_ins(kernel: Kernel, unaligned: tuple[int, ...]) -> list[Any]:
    """For the number of blocks, each parameter, and the stream."""
    import cutlass
    from cutlass.cute import AddressSpace, runtime

    def stand_in(position: int, name: str) -> Any:
        dtype = getattr(cutlass, name.removeprefix("*"))
        if not name.startswith("*"):
            return dtype(0)
        alignment = dtype.width // 8 if position in unaligned else ALIGNMENT
        return runtime.make_ptr(dtype, 0, AddressSpace.gmem, assumed_align=alignment)

    parameters = [stand_in(position, name) for position, name in enumerate(kernel.signature.values())]
    return [cutlass.Int32(0), *parameters, runtime.make_fake_stream()]


def _for_any_processor(export: Callable[..., None]) -> dict[str, str]:
    """Newer releases would use every instruction that this CPU has, and caches and artifacts move between machines."""
    return {"host_cpu": "generic"} if "host_cpu" in inspect.signature(export).parameters else {}
