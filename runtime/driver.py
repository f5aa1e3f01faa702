"""The few calls of the CUDA driver that it takes to load a cubin and launch it, alone or in a graph.

Triton's own launcher would compile C for each signature, which is slow and needs a C compiler where the program runs.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p, pointer
from functools import cache
from typing import Any

from ..ir.errors import StepwellError
from .build import Binary

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # a CUfunction_attribute

_PARAMETER_TYPES: dict[str, list[Any] | None] = {
    "cuInit": [c_uint],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuModuleLoadData": [POINTER(c_void_p), c_char_p],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuStreamCreate": [POINTER(c_void_p), c_uint],
    "cuStreamBeginCapture_v2": [c_void_p, c_int],
    "cuStreamEndCapture": [c_void_p, POINTER(c_void_p)],
    "cuGraphInstantiateWithFlags": [POINTER(c_void_p), c_void_p, c_uint64],
    "cuGraphDestroy": [c_void_p],
    "cuGraphExecDestroy": [c_void_p],
    # Declared types triple the cost of a call, so those who call these on every run wrap the arguments themselves.
    "cuCtxGetCurrent": None,
    "cuLaunchKernelEx": None,
    "cuGraphLaunch": None,
    "cuMemcpyDtoDAsync_v2": None,
}


class Driver:
    def __init__(self, library: Any) -> None:
        self.library = library
        for name, types in _PARAMETER_TYPES.items():
            function = getattr(library, name)
            function.restype = c_int
            if types is not None:
                function.argtypes = types
        self._contexts: dict[int, int] = {}
        self._functions: dict[tuple[int, Binary], int] = {}
        self.check(library.cuInit(0), "start CUDA")

    def check(self, status: int, action: str) -> None:
        if status:
            text = c_char_p()
            self.library.cuGetErrorString(status, pointer(text))
            raise StepwellError(f"cannot {action}: {(text.value or b'unknown error').decode()} (CUDA error {status})")

    def context_of(self, device_index: int) -> int:
        """The device's primary context, which is the one that PyTorch uses."""
        if device_index not in self._contexts:
            device, context, action = c_int(), c_void_p(), f"open cuda:{device_index}"
            self.check(self.library.cuDeviceGet(pointer(device), device_index), action)
            self.check(self.library.cuDevicePrimaryCtxRetain(pointer(context), device), action)
            self._contexts[device_index] = context.value or 0
        return self._contexts[device_index]

    @contextmanager
    def inside(self, context: int) -> Iterator[None]:
        self.check(self.library.cuCtxPushCurrent_v2(context), "enter the CUDA context")
        try:
            yield
        finally:
            self.library.cuCtxPopCurrent_v2(pointer(c_void_p()))

    def load(self, binary: Binary, context: int) -> int:
        """A binary's function in a context. It is never unloaded, since a CUDA graph may outlive its program."""
        if (context, binary) not in self._functions:
            library, module, function, action = self.library, c_void_p(), c_void_p(), f"load {binary.entry}"
            with self.inside(context):
                self.check(library.cuModuleLoadData(pointer(module), binary.cubin), action)
                self.check(library.cuModuleGetFunction(pointer(function), module, binary.entry.encode()), action)
                if binary.shared_bytes:  # a function may not pass 48 KB unless it asks
                    status = library.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.shared_bytes)
                    self.check(status, f"give {binary.entry} {binary.shared_bytes} bytes of shared memory")
            self._functions[context, binary] = function.value or 0
        return self._functions[context, binary]


@cache
def cuda_driver() -> Driver:
    try:
        return Driver(ctypes.CDLL("libcuda.so.1"))
    except OSError as error:
        raise StepwellError(f"cannot load the CUDA driver: {error}") from None
