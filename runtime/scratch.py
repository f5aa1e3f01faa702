"""The temporary folder in which kernels are built and loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..ir.errors import StepwellError
from ..whole_files import scratch_folder


@contextmanager
def scratch_folder_to(task: str) -> Iterator[Path]:
    """Any `OSError` in the body is taken for this folder's."""
    try:
        with scratch_folder() as folder:
            yield folder
    except OSError as error:
        raise StepwellError(f"cannot {task} in the temporary folder: {error}; set TMPDIR") from error
