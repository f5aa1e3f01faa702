"""Launching a CuteDSL kernel on PyTorch's current stream. This runs on every call, so it is written for speed."""

from collections.abc import Callable, Sequence

import torch

from ... import torch_api
from ...ir.errors import StepwellError
from ..build import Binary, build
from ..report import ALIGNMENT, MAX_BLOCKS, Kernel
from . import toolchain
from .loading import load_object


class CuteLauncher:
    """One kernel on one device. Buffers go as plain addresses, which costs less than describing each tensor."""

    def __init__(self, kernel: Kernel, binary: Binary, device_index: int, arch: int) -> None:
        self._kernel, self._device_index, self._arch = kernel, device_index, arch
        if binary.toolchain != toolchain():  # an artifact from elsewhere
            binary = build(kernel, arch)
        self._aligned = load_object(binary.cubin)
        self._variants: dict[tuple[int, ...], Callable[..., None]] = {}

    def __call__(self, blocks: int, buffers: Sequence[torch.Tensor], sizes: Sequence[int] = ()) -> None:
        if blocks <= 0:
            return
        if blocks > MAX_BLOCKS:
            raise StepwellError(f"{self._kernel.name} needs {blocks} blocks, and CUDA allows {MAX_BLOCKS}")
        pointers, function, device = [buffer.data_ptr() for buffer in buffers], self._aligned, self._device_index
        for address in pointers:
            if address % ALIGNMENT:
                buffers = self._with_aligned_copies(buffers)
                pointers = [buffer.data_ptr() for buffer in buffers]
                function = self._variant_for(pointers)
                break
        try:
            if torch.cuda.current_device() == device:
                function(blocks, *pointers, *sizes, torch_api.current_stream(device))
            else:
                with torch.cuda.device(device):
                    function(blocks, *pointers, *sizes, torch_api.current_stream(device))
        except RuntimeError as error:
            raise StepwellError(f"cannot launch {self._kernel.name}: {error}") from error

    def _with_aligned_copies(self, buffers: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Of the inputs that the copy engine reads, which takes no other address."""
        needed = self._kernel.options.get("aligned", ())
        return [
            _copy_with_gaps(buffer) if position in needed and buffer.data_ptr() % ALIGNMENT else buffer
            for position, buffer in enumerate(buffers)
        ]

    def _variant_for(self, pointers: list[int]) -> Callable[..., None]:
        unaligned = tuple(position for position, address in enumerate(pointers) if address % ALIGNMENT)
        if unaligned not in self._variants:
            self._variants[unaligned] = load_object(build(self._kernel, self._arch, unaligned).cubin)
        return self._variants[unaligned]


def _copy_with_gaps(tensor: torch.Tensor) -> torch.Tensor:
    reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.as_strided([reach if tensor.numel() else 0], [1]).clone()
