"""Finding the user's line among the frames of a stack."""

import inspect
import os
import re
import traceback
from collections.abc import Sequence
from functools import lru_cache

import torch
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, StringAttr

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_HERE = os.path.dirname(__file__)
_OPS = [os.path.normpath(f"{_HERE}/../../{name}.py") for name in ("ops", "asm_operator", "templates", "torch_api")]
_OURS = (os.path.dirname(torch.__file__) + os.sep, _HERE + os.sep, *_OPS)
# A .pt2 may come from a machine where torch lies elsewhere.
_NOT_WRITTEN_BY_USER = re.compile(r"-packages[/\\]torch[/\\]|^<eval_with_key|^<frozen |python3\.\d+[/\\]\w+\.py$")


def innermost(frames: Sequence[tuple[str, int]]) -> tuple[str, int] | None:
    own = [
        (file, line) for file, line in frames if not file.startswith(_OURS) and not _NOT_WRITTEN_BY_USER.search(file)
    ]
    return own[-1] if own else None


def running_line() -> tuple[str, int] | None:
    """The user's line that led to this call."""
    frames = traceback.walk_stack(inspect.currentframe())
    return innermost([(frame.f_code.co_filename, line or 0) for frame, line in frames][::-1])


@lru_cache(maxsize=4096)
def location_of(stack_trace: str | None) -> FileLineColLoc | None:
    return location_at(innermost([(file, int(line)) for file, line in _FRAME.findall(stack_trace or "")]))


def location_at(frame: tuple[str, int] | None) -> FileLineColLoc | None:
    return frame and FileLineColLoc(StringAttr(frame[0]), IntAttr(frame[1]), IntAttr(0))
