"""Tensors seen as memory."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...ir.dtypes import DType
from ...ir.errors import StepwellError
from ...ir.layout import span

_GARBAGE_BYTE = 0x5B


def torch_dtype(dtype: DType) -> torch.dtype:
    if not hasattr(torch, dtype.torch_name):
        raise StepwellError(f"PyTorch {torch.__version__} has no dtype {dtype.torch_name}")
    return getattr(torch, dtype.torch_name)


def device_named(name: str) -> torch.device:
    try:
        return torch.device(name)
    except RuntimeError:
        raise StepwellError(f"PyTorch has no device '{name}'") from None


def poison(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    """Stands for unspecified values, and spoils whatever depends on them: NaN, a large integer, or true."""
    byte = 0xFF if dtype.is_floating_point or dtype.is_complex else 1 if dtype is torch.bool else _GARBAGE_BYTE
    elements = torch.empty(math.prod(shape), dtype=dtype, device=device)
    elements.view(torch.uint8).fill_(byte)
    return elements.view(tuple(shape))


def flat_memory(tensor: Tensor) -> Tensor:
    """All memory from a tensor's first element to its last."""
    return tensor.as_strided([span(tuple(tensor.shape), tensor.stride())], [1])


def without_repeats(tensor: Tensor) -> Tensor:
    """The tensor with its broadcast dimensions cut to one element, so that work on it is done once."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)]
