"""Ending the command line at Ctrl-C, whatever its threads are doing."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from ..whole_files import discard_own_drafts

_STATUS = 128 + signal.SIGINT
_GRACE_SECONDS = 1.0
_SHOW_CURSOR = b"\x1b[?25h"  # which the display of progress hides

_leaving = threading.RLock()


@contextmanager
def ending_at_interrupt() -> Iterator[None]:
    """`KeyboardInterrupt` is not enough: native code delays it, finalizers drop it, and an exit waits for builds."""
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    interrupted = threading.Event()

    def watch() -> None:
        while os.read(signals, 1)[0] != signal.SIGINT:
            pass
        interrupted.set()
        time.sleep(_GRACE_SECONDS)
        _leave()

    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except KeyboardInterrupt:
        interrupted.set()
    finally:
        if interrupted.is_set():  # a library may have made another error of it
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            with suppress(OSError):
                sys.stdout.flush()
            _leave()


def _leave() -> NoReturn:
    with _leaving:
        try:
            discard_own_drafts()
            os.write(2, _SHOW_CURSOR * os.isatty(2) + b"stepwell: interrupted\n")  # `sys.stderr` may be redirected
        finally:
            os._exit(_STATUS)
