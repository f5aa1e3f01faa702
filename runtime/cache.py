"""The disk cache of built kernels. Processes share it without locks, since files appear whole or not at all."""

import os
import uuid
from pathlib import Path

from ..ir.errors import StepwellError


def cache_folder() -> Path:
    if chosen := os.environ.get("STEPWELL_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stepwell"


def write_entry(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise StepwellError(
            f"cannot write to the kernel cache {cache_folder()} ({error.strerror}); set STEPWELL_CACHE_DIR"
        ) from None
