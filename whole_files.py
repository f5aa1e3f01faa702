"""Writing files and folders whole or not at all.

What is being written lies in a draft: a hidden folder beside its place, which its process keeps locked. So a draft that
is not locked was left by a kill, and the next write to that place clears it.
"""

import ctypes
import fcntl
import glob
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path

_NEW, _OLD = "new", "old"  # in a draft
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2

_own_drafts: dict[Path, int] = {}  # each with the process that made it, since a fork inherits this


def write_whole(path: str | PathLike[str], content: bytes | str, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as (draft,):
        draft.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)


@contextmanager
def replacing(*paths: str | PathLike[str], removing: Iterable[Path] = (), durable: bool = True) -> Iterator[list[Path]]:
    """Gives, for each path, where to make the file or folder that takes its place if the body ends well.

    Only then do the files in `removing` go. With `durable`, what is new is on the disk before what was there is lost.
    An `OSError` names the path, and never its draft.
    """
    places = [Path(os.path.realpath(path)) for path in paths]  # so that a link stays one
    streams = list(map(_is_stream, paths))
    drafts: list[Path] = []
    try:
        with ExitStack() as stack:
            for place, is_stream in zip(places, streams):
                drafts.append(stack.enter_context(scratch_folder() if is_stream else _draft_for(place)))
            yield [draft / _NEW for draft in drafts]
            for draft in drafts if durable else ():
                for part in (draft / _NEW, *draft.glob(f"{_NEW}/**/*")):
                    if not part.is_symlink():
                        _sync(part)
            with _holding_interrupts():
                for stale in removing:
                    stale.unlink(missing_ok=True)
                for draft, place, is_stream in zip(drafts, places, streams):
                    if not is_stream:
                        _move(draft, place)
            for draft, path, place, is_stream in zip(drafts, paths, places, streams):
                if is_stream:
                    with (draft / _NEW).open("rb") as source, open(path, "ab") as stream:
                        shutil.copyfileobj(source, stream)
                elif durable:
                    with suppress(OSError):  # a folder may be writable and not readable
                        _sync(place.parent)
    except OSError as error:
        failed = (path for path, draft in zip(paths, drafts) if str(error.filename).startswith(str(draft)))
        raise OSError(error.errno, error.strerror or str(error), os.fspath(next(failed, paths[0]))) from None


def scratch_folder() -> AbstractContextManager[Path]:
    """A temporary folder that even a kill does not leave for long."""
    return _draft_for(Path(tempfile.gettempdir()) / "scratch")


def recover(path: str | PathLike[str]) -> None:
    """Clears the drafts that killed processes left for `path`, and puts back a folder that one had moved aside."""
    place = Path(os.path.realpath(path))
    for draft in glob.glob(glob.escape(str(place.parent / _draft_prefix(place))) + "*"):
        with suppress(OSError), _opened(draft) as handle:
            if os.fstat(handle).st_uid == os.geteuid():
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _discard(Path(draft))


def discard_own_drafts() -> None:
    """For a process that ends without unwinding its threads."""
    for draft, owner in list(_own_drafts.items()):
        if owner == os.getpid():
            _discard(draft)


def _is_stream(path: str | PathLike[str]) -> bool:
    """A pipe or a device is written to, and never replaced."""
    is_special = os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
    return is_special or os.path.abspath(path).startswith(_DESCRIPTORS)


def _draft_prefix(place: Path) -> str:
    return f".{place.name[:50]}.stepwell-draft-"


@contextmanager
def _holding_interrupts() -> Iterator[None]:
    """Ctrl-C takes effect after the body."""
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    held: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            signal.raise_signal(signal.SIGINT)


@contextmanager
def _opened(path: str | Path) -> Iterator[int]:
    handle = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        yield handle
    finally:
        os.close(handle)


@contextmanager
def _draft_for(place: Path) -> Iterator[Path]:
    recover(place)
    while True:  # until it is locked, another writer may take it for abandoned
        with ExitStack() as stack:
            with _holding_interrupts():
                draft = Path(tempfile.mkdtemp(prefix=_draft_prefix(place), dir=place.parent))
                _own_drafts[draft] = os.getpid()
                stack.callback(_discard, draft)
            with suppress(OSError):  # where there are no locks, `recover` gets none either
                fcntl.flock(stack.enter_context(_opened(draft)), fcntl.LOCK_EX)
            if draft.exists():
                yield draft
                return


@_holding_interrupts()
def _discard(draft: Path) -> None:
    _own_drafts.pop(draft, None)
    with suppress(OSError):  # now no other thread can move half of it into place
        draft = draft.rename(f"{draft}-discarded")
    with suppress(OSError):  # if the old folder cannot go back, the draft stays
        for old in draft.glob(f"{_OLD}/*"):
            if not os.path.lexists(place := draft.parent / old.name):
                old.rename(place)
        with suppress(FileNotFoundError):  # so that no half-removed folder can be put back
            (draft / _OLD).rename(draft / "replaced")
        shutil.rmtree(draft, ignore_errors=True)


def _sync(path: Path) -> None:
    with _opened(path) as handle:
        try:
            os.fsync(handle)
        except OSError:
            if not path.is_dir():  # some file systems cannot do it for folders
                raise


def _move(draft: Path, place: Path) -> None:
    new = draft / _NEW
    if place.exists() and place.is_dir() == new.is_dir():
        with suppress(OSError):  # some file systems have no modes
            shutil.copymode(place, new)
    if not (new.is_dir() and place.is_dir()):
        new.replace(place)
    elif not _exchange(new, place):
        (draft / _OLD).mkdir()
        place.rename(draft / _OLD / place.name)
        new.rename(place)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, where the system can. NFS cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0
