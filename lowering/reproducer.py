"""Saving the program on which the compiler has crashed, with the command that crashes it again."""

import hashlib
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from ..dialects.text import print_module
from ..ir.errors import StepwellError
from ..whole_files import write_whole


def with_heading(module: ModuleOp, *lines: str) -> str:
    """A module's text, below a comment."""
    return "".join(f"// {line}\n" for text in lines for line in text.splitlines()) + print_module(module)


@contextmanager
def saving_reproducer(module: ModuleOp, flags: Sequence[str], cache: Path) -> Iterator[None]:
    """Notes on any exception but a `StepwellError` where `module` is saved. The body must work on a copy of it."""
    try:
        yield
    except (StepwellError, MemoryError, OSError):
        raise
    except Exception as error:
        if type(error).__name__ == "OutOfMemoryError":  # PyTorch's, which this layer does not import
            raise
        with suppress(OSError):  # the first error is the one to report
            digest = hashlib.sha256(f"{print_module(module)}{flags}".encode()).hexdigest()[:12]
            path = cache / "reproducers" / digest / "program.mlir"
            command = shlex.join(["stepwell", "bisect", str(path), *flags])
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, with_heading(module, f"{type(error).__name__}: {error}"[:500], command))
            error.add_note(f"This is a fault in Stepwell or in a custom pass. To reproduce and reduce it:\n  {command}")
        raise
