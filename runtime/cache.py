"""The disk cache of programs, kernels and times. Processes share it without locks, since files appear whole.

Each file or folder directly under one of its sections is an entry. The least recently used go once it is too large.
"""

import logging
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from ..ir.errors import StepwellError
from ..whole_files import write_whole

_SECTIONS = ("programs", "kernels", "tuning")
_DEFAULT_MEGABYTES = 2048
_TALLY_UNIT = 4096  # bytes written for each byte of the tally, and the least that a file takes on a disk
_SLACK = 1 / 8  # of the limit: so much is written between two trimmings
_IN_USE_SECONDS = 600  # another process may still be building an entry that is younger

_unwritable: dict[Path, OSError] = {}  # the caches that a warning has named


def cache_folder() -> Path:
    if chosen := os.environ.get("STEPWELL_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stepwell"
    except RuntimeError:  # a user with no home, as in some containers, has no cache
        return Path(os.devnull)


def _limit() -> int:
    text = os.environ.get("STEPWELL_CACHE_MEGABYTES") or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise StepwellError(f"STEPWELL_CACHE_MEGABYTES must be a whole number, not {text!r}")
    return int(text) << 20


def write_entry(path: Path, content: bytes) -> bool:
    """Whether it could be written. Programs work without a cache, so a failure is only a warning, and only once."""
    limit = _limit()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, content, durable=False)  # readers check what they read
    except OSError as error:
        if _unwritable.setdefault(cache_folder(), error) is error:
            message = "stepwell: cannot write to the cache %s (%s), so new work is not kept; set STEPWELL_CACHE_DIR"
            logging.getLogger("stepwell").warning(message, cache_folder(), error.strerror)
        return False
    with suppress(OSError):
        if _tally(len(content)) > limit * _SLACK:
            _trim(int(limit * (1 - _SLACK)))
    return True


def _tally(size: int) -> int:
    """Counts these bytes, and gives all that any process has written since the last trimming. It saves a walk."""
    with (cache_folder() / "tally").open("ab") as tally:
        tally.write(b"." * (size // _TALLY_UNIT + 1))
        return tally.tell() * _TALLY_UNIT


def _trim(size: int) -> None:
    with suppress(OSError):
        (cache_folder() / "tally").unlink()
    entries = [(*_usage(entry), entry) for section in _SECTIONS for entry in (cache_folder() / section).glob("*")]
    excess = sum(taken for _, taken, _ in entries) - size
    for last_use, taken, entry in sorted(entries):
        if excess <= 0 or last_use > time.time() - _IN_USE_SECONDS:
            break
        excess -= taken
        with suppress(OSError):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def _usage(entry: Path) -> tuple[float, int]:
    """When an entry was last read or written, and its bytes."""
    try:
        files = [file.stat() for file in (entry.iterdir() if entry.is_dir() else [entry])] or [entry.stat()]
    except OSError:  # another process is changing it
        return time.time(), 0
    last_use = max(max(file.st_atime, file.st_mtime) for file in files)
    return last_use, sum(max(file.st_size, _TALLY_UNIT) for file in files)
