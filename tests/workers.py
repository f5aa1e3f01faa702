"""Processes that each run one job at a time, so that a job that crashes, hangs or spoils the GPU costs only itself."""

import gc
import multiprocessing
import signal
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait

import torch


@dataclass(frozen=True)
class Lost:
    """Stands for the result of a job whose worker gave none."""

    reason: str


def is_gpu_usable():
    """An illegal access or a failed assertion on a GPU spoils the process for good."""
    try:
        return not torch.cuda.is_initialized() or torch.ones(1, device="cuda").item() == 1
    except RuntimeError:
        return False


def _serve(connection, work, prepare):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops its workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    if prepare:
        prepare()
    gc.freeze()  # or each full collection walks all that was imported
    with suppress(EOFError, ConnectionError):  # the parent was killed
        while True:
            connection.send((work(connection.recv()), is_gpu_usable()))


class _Worker:
    def __init__(self, work, prepare):
        # Forking saves importing again, but CUDA does not survive it.
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, work, prepare), daemon=True)
        self.process.start()
        theirs.close()

    def start(self, job, seconds):
        self.job, self.seconds, self.deadline = job, seconds, time.monotonic() + seconds
        with suppress(ConnectionError):  # `finish` reports a worker that has ended
            self.connection.send(job)

    def finish(self):
        """The result, and whether this worker can take another job."""
        if not self.connection.poll():
            return Lost(f"no result after {self.seconds} s"), False
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return Lost(f"the worker ended with status {self.process.exitcode}"), False

    def stop(self):
        self.process.kill()
        self.process.join()


class Workers:
    """`count` processes, started at once. Each calls `prepare()`, then `work(job)` for up to `job_seconds` a job."""

    def __init__(self, work, count, job_seconds, prepare=None):
        self._new = lambda: _Worker(work, prepare)
        self._count, self._job_seconds = max(count, 1), job_seconds
        self._idle = [self._new() for _ in range(self._count)]

    def run(self, jobs, end):
        """Yields each job with its result as they come, until all are in or the clock reads `end`."""
        waiting, idle, busy = deque(jobs), self._idle, []
        try:
            while (waiting or busy) and time.monotonic() < end:
                while waiting and len(busy) < self._count:
                    busy.append(idle.pop() if idle else self._new())
                    busy[-1].start(waiting.popleft(), self._job_seconds)
                ready = wait([worker.connection for worker in busy], timeout=1)
                for worker in [each for each in busy if each.connection in ready or each.deadline < time.monotonic()]:
                    result, is_usable = worker.finish()
                    busy.remove(worker)
                    idle.append(worker) if is_usable else worker.stop()
                    yield worker.job, result
        finally:
            for worker in idle + busy:  # all at once, since each takes a while to give up its GPU memory
                worker.process.kill()
