"""Launching a kernel on PyTorch's current stream. This runs on every call, so it is written for speed."""

import struct
import threading
from collections.abc import Callable, Sequence
from ctypes import addressof, byref, c_int64, c_void_p

from torch import Tensor

from .. import torch_api
from ..ir.errors import StepwellError
from .build import Binary, build
from .cutedsl.launch import CuteLauncher
from .driver import Driver, cuda_driver
from .report import ALIGNMENT, MAX_BLOCKS, Kernel

Launch = Callable[[int, Sequence[Tensor], Sequence[int]], None]  # takes the number of blocks, buffers and sizes
_Loaded = tuple[c_void_p, int, int]  # the function, its threads and its bytes of shared memory
_address_of = Tensor.data_ptr


def launcher_for(kernel: Kernel, binary: Binary, device_index: int, arch: int) -> Launch:
    if kernel.backend == "cutedsl":
        return CuteLauncher(kernel, binary, device_index, arch)
    return Launcher(cuda_driver(), kernel, binary, device_index, arch)


# A CUlaunchConfig without attributes: the grid, the block, bytes of shared memory and the stream. Parameters follow it.
_CONFIGURATION = "7IQ16x"


class _Scratch(threading.local):
    """The memory that the driver reads and writes during a launch. Each thread gets its own."""

    def __init__(self, parameters: int) -> None:
        start = struct.calcsize(_CONFIGURATION)
        memory = (c_int64 * (start // 8 + parameters))()  # Triton's scratch pointers are never written, and stay null
        addresses = (c_void_p * parameters)(*(addressof(memory) + start + 8 * slot for slot in range(parameters)))
        context = c_void_p()
        self.parts = memory, byref(memory), byref(addresses), context, byref(context)


class Launcher:
    """One Triton kernel on one device."""

    def __init__(self, driver: Driver, kernel: Kernel, binary: Binary, device_index: int, arch: int) -> None:
        self._driver, self._kernel, self._device_index, self._arch = driver, kernel, device_index, arch
        self._context = driver.context_of(device_index)
        self._aligned = self._load(binary)
        self._variants: dict[tuple[int, ...], _Loaded] = {}
        self._pack = struct.Struct(f"{_CONFIGURATION}{len(kernel.signature)}q").pack_into
        self._scratch = _Scratch(binary.parameters)

    def __call__(self, blocks: int, buffers: Sequence[Tensor], sizes: Sequence[int] = ()) -> None:
        if not 0 < blocks <= MAX_BLOCKS:
            if blocks <= 0:
                return
            raise StepwellError(f"{self._kernel.name} needs {blocks} blocks, and CUDA allows {MAX_BLOCKS}")
        pointers = [*map(_address_of, buffers)]
        function, threads, shared_bytes = self._aligned
        for address in pointers:
            if address % ALIGNMENT:
                function, threads, shared_bytes = self._variant_for(pointers)
                break

        memory, configuration, parameters, context, context_pointer = self._scratch.parts
        stream = torch_api.current_stream(self._device_index)
        self._pack(memory, 0, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, *pointers, *sizes)
        library = self._driver.library
        library.cuCtxGetCurrent(context_pointer)
        if context.value == self._context:
            status = library.cuLaunchKernelEx(configuration, function, parameters, None)
        else:  # a thread that has not used CUDA yet, or one whose current device is another
            with self._driver.inside(self._context):
                status = library.cuLaunchKernelEx(configuration, function, parameters, None)
        if status:
            self._driver.check(status, f"launch {self._kernel.name}")

    def _load(self, binary: Binary) -> _Loaded:
        return c_void_p(self._driver.load(binary, self._context)), binary.threads, binary.shared_bytes

    def _variant_for(self, pointers: list[int]) -> _Loaded:
        unaligned = tuple(position for position, address in enumerate(pointers) if address % ALIGNMENT)
        if unaligned not in self._variants:
            self._variants[unaligned] = self._load(build(self._kernel, self._arch, unaligned))
        return self._variants[unaligned]
