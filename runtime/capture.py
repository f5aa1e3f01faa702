"""Recording a stream's work as a CUDA graph, and the memory that such graphs run in.

PyTorch's `CUDAGraph` would also put the random generator into a state that fails other threads' draws, and that
outlasts a failed capture. So the driver captures, and PyTorch only lends a pool of memory.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_size_t, c_void_p, pointer
from functools import cache
from typing import Any

import torch

from .. import torch_api
from .driver import cuda_driver

_NON_BLOCKING, _RELAXED = 1, 2  # a flag of streams, and the mode of capture that leaves other threads alone
_POOLS_SHARE = 1 / 16  # of a device's memory; once its pools hold that much, nothing more is recorded

_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()
_retired: list[c_void_p] = []  # graphs that nothing needs; to destroy one at once could spoil a caller's capture


class Pool:
    """Memory that PyTorch's allocator gives to no one else, until the last graph that runs in it is gone."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.bytes = device, 0
        self._handle = torch.cuda.graph_pool_handle()
        _pools.add(self)

    @contextmanager
    def serving_this_thread(self) -> Iterator[None]:
        before = torch.cuda.memory_reserved(self.device)
        try:
            with torch_api.allocating_from(self.device.index, self._handle) as release:
                weakref.finalize(self, release).atexit = False  # type: ignore[misc]
                yield
        finally:
            self.bytes += max(torch.cuda.memory_reserved(self.device) - before, 0)


class Graph:
    def __init__(self, handle: c_void_p, pool: Pool) -> None:
        self.handle, self._pool = handle, pool
        weakref.finalize(self, _retired.append, handle)


class Lane:
    """The graphs that are replayed on one stream. They take turns and leave nothing behind, so they share a pool."""

    def __init__(self, device: torch.device, stream: int) -> None:
        self._device, self._stream, self._driver = device, c_void_p(stream), cuda_driver()
        self._context = self._driver.context_of(device.index)
        self._lock = threading.Lock()
        self._pool: Callable[[], Pool | None] = lambda: None
        self._workspaces = Pool(device)
        # Not one of PyTorch's, which it also hands to others. The default stream cannot be captured.
        self._recorder = c_void_p()
        with self._driver.inside(self._context):  # which this thread lacks if only others have used CUDA
            status = self._driver.library.cuStreamCreate(pointer(self._recorder), _NON_BLOCKING)
        self._driver.check(status, "make a stream")

    def has_room_for(self, peak_bytes: int) -> bool:
        if torch.cuda.get_allocator_backend() != "native" or not torch.cuda.memory_reserved(self._device):
            return False  # only the caching allocator has pools
        limit = torch.cuda.get_device_properties(self._device).total_memory * _POOLS_SHARE
        own = self._pool()
        held = sum(pool.bytes for pool in _pools if pool.device == self._device)
        return held + max(peak_bytes - (own.bytes if own else 0), 0) <= limit

    def record(self, work: Callable[[], Any], may_call_blas: bool) -> tuple[Graph, Any]:
        """The graph of what `work` launches, none of which has run, and what `work` returned."""
        library, handle = self._driver.library, c_void_p()
        while _retired:
            library.cuGraphExecDestroy(_retired.pop())
        if may_call_blas:
            self._reserve_workspaces()
        pool = self._pool() or Pool(self._device)
        self._pool = weakref.ref(pool)
        with self._captured(work, pool) as (template, result):
            self._driver.check(library.cuGraphInstantiateWithFlags(pointer(handle), template, 0), "build a CUDA graph")
        return Graph(handle, pool), result

    def _reserve_workspaces(self) -> None:
        """cuBLAS keeps memory for each stream, which anyone may tell it to drop. It must outlive every graph here."""

        def multiply() -> None:
            matrix = torch.empty(64, 64, dtype=torch.float16, device=self._device)
            torch.addmm(matrix[0], matrix @ matrix, matrix)  # the plain library, then cuBLASLt

        with self._captured(multiply, self._workspaces):
            pass

    @contextmanager
    def _captured(self, work: Callable[[], Any], pool: Pool) -> Iterator[tuple[c_void_p, Any]]:
        library, template = self._driver.library, c_void_p()
        stream = torch.cuda.ExternalStream(self._recorder.value or 0, self._device)
        try:
            with torch.cuda.stream(stream), pool.serving_this_thread():
                self._driver.check(library.cuStreamBeginCapture_v2(self._recorder, _RELAXED), "start a CUDA graph")
                try:
                    result = work()
                finally:
                    status = library.cuStreamEndCapture(self._recorder, pointer(template))
            self._driver.check(status, "record a CUDA graph")
            yield template, result
        finally:
            if template:
                library.cuGraphDestroy(template)

    def replay(self, graph: Graph, before: list[tuple[int, int, int]], after: list[tuple[int, int, int]]) -> None:
        """Runs a graph between copies, each of which is (to, from, bytes)."""
        driver, stream = self._driver, self._stream
        with self._lock, driver.inside(self._context):  # a new thread has no context yet
            self._copy(before)
            driver.check(driver.library.cuGraphLaunch(graph.handle, stream), "launch a CUDA graph")
            self._copy(after)

    def _copy(self, copies: list[tuple[int, int, int]]) -> None:
        copy = self._driver.library.cuMemcpyDtoDAsync_v2
        for target, source, size in copies:
            self._driver.check(copy(c_void_p(target), c_void_p(source), c_size_t(size), self._stream), "copy a tensor")


@cache
def lane_of(device: torch.device, stream: int) -> Lane:
    return Lane(device, stream)
